.globl _start, memcpy, memset, strlen, memcmp, bcmp

_start:
    mov rdi, rsp
    call {start}

# The compiler expects the rest of a C library.
memcpy:
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret

memset:
    mov rcx, rdx
    mov rdx, rdi
    mov eax, esi
    rep stosb
    mov rax, rdx
    ret

strlen:
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret

memcmp:
bcmp:
    xor eax, eax
    mov rcx, rdx
    repe cmpsb
    seta al
    sbb eax, 0
    ret
