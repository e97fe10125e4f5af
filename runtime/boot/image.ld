/* A static executable whose one segment includes its headers, so that its memory is a copy of its file.
 * That memory is not writable, so there is no place for a mutable static. */
ENTRY(_start)
PHDRS {
    code PT_LOAD FILEHDR PHDRS FLAGS(5);
    stack PT_GNU_STACK FLAGS(6);
}
SECTIONS {
    . = image_start + SIZEOF_HEADERS;
    .text : { *(.text .text.* .rodata .rodata.* .data.rel.ro .data.rel.ro.* .got) image_end = .; } :code
    /DISCARD/ : { *(.data .data.* .bss .bss.* .eh_frame .eh_frame_hdr .note.* .comment) }
}
