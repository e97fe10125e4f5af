/* A static executable with one segment, which is loaded at image_start and begins with the table of
 * entry points. Its memory is not writable, so there is no place for a mutable static. */
ENTRY(hindsight_start)
PHDRS {
    code PT_LOAD FLAGS(5);
    stack PT_GNU_STACK FLAGS(6);
}
SECTIONS {
    . = image_start;
    .text : {
        KEEP(*(.text.entry_points))
        *(.text .text.* .rodata .rodata.* .data.rel.ro .data.rel.ro.* .got)
    } :code
    /DISCARD/ : { *(.data .data.* .bss .bss.* .eh_frame .eh_frame_hdr .note.* .comment) }
}
