// The gate's entry points. lib.rs defines the names in braces.

.pushsection .text.entry_points, "ax"
.globl hindsight_start
hindsight_start:
.Lgate:
.org {enter_at}, 0xcc; jmp .Lenter
.org {after_int_at}, 0xcc; jmp .Lafter_int
.org {after_byte_at}, 0xcc; jmp .Lafter_byte
.org {malloc_at}, 0xcc; jmp {malloc}
.org {calloc_at}, 0xcc; jmp {calloc}
.org {realloc_at}, 0xcc; jmp {realloc}
.org {free_at}, 0xcc; jmp {free}
.org {strdup_at}, 0xcc; jmp {strdup}

.Lenter:
    mov [rsp], r10
    // The return to r10 is no escape from the body.
    sub qword ptr [rip + .Lgate + {negated_site_rsp}], 8
    cmp qword ptr [rip + .Lgate + {is_pending}], 0
    jne 1f
    jmp r11
1:  .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r11
        push \register
    .endr
    // Which evaluation comes first depends on the seeks before it, so its cost leaves this out.
    push qword ptr [rip + .Lgate + {fuel}]
    sub rsp, 128
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7
        movups [rsp + 16 * \number], xmm\number
    .endr
    call {initialize}
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7
        movups xmm\number, [rsp + 16 * \number]
    .endr
    add rsp, 128
    pop qword ptr [rip + .Lgate + {fuel}]
    .irp register, r11, r9, r8, rdi, rsi, rdx, rcx, rax
        pop \register
    .endr
    jmp r11

// The hypercalls are those of docs/assertions.md.
.Lafter_byte:
    movzx eax, al
.Lafter_int:
    xor esi, esi
    test eax, eax
    jz 1f
    .byte 0x4f, 0x0f, 0x1f, 0x84, 0xa6, 0, 0, 0, 0 // it held
1:  .byte 0x4f, 0x0f, 0x1f, 0x84, 0xa6, 1, 0, 0, 0 // it is false
    ud2
.popsection
