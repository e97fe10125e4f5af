// Every way into and out of the runtime's Rust code. assembly.rs defines the names in braces.

.set .Lrsp, 4 * 8 // its offset among the general registers

// Saves the general registers and the flags in a SavedRegisters, and moves to the stack for leaving the cache.
.macro save_registers area
    .set .Lat, 0
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
        mov [rip + .Lbase + \area + .Lat], \register
        .set .Lat, .Lat + 8
    .endr
    mov rsp, [rip + .Lbase + {exit_stack}]
    pushfq
    pop qword ptr [rip + .Lbase + \area + {saved_rflags}]
.endm

.macro load_all_but_rsp area
    .set .Lat, 0
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
        .if .Lat != .Lrsp
            mov \register, [rip + .Lbase + \area + .Lat]
        .endif
        .set .Lat, .Lat + 8
    .endr
.endm

// Sets DF, which must be clear, and the arithmetic flags from eax. It is much quicker than popfq.
.macro load_flags_from_eax
    rol ax, 8
    test al, 4
    jz 9f
    std
9:  and al, 8
    add al, 0x78 // overflows if OF is to be set
    sahf
.endm

.macro resume area
    mov eax, [rip + .Lbase + \area + {saved_rflags}]
    load_flags_from_eax
    load_all_but_rsp \area
    mov rsp, [rip + .Lbase + \area + .Lrsp]
    jmp [rip + .Lbase + \area + {saved_rip}]
.endm

// Calls function(rcx, rax), and goes to the address that it returns with all registers as they were.
.macro call_and_return function
    mov [rip + .Lbase + {caller_rsp}], rsp
    lea rsp, [rip + .Lbase + {guest_stack}]
    push rax
    pushfq
    .irp register, rcx, rdx, rsi, rdi, r8, r9, r10, r11
        push \register
    .endr
    cld
    mov rdi, rcx
    mov rsi, rax
    call \function
    mov [rip + .Lbase + {return_address}], rax
    .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
        pop \register
    .endr
    load_flags_from_eax
    pop rax
    mov rsp, [rip + .Lbase + {caller_rsp}]
    jmp [rip + .Lbase + {return_address}]
.endm

.macro public label
    .globl \label
    .hidden \label
\label:
.endm

// ---- Faults. Each kind becomes a jump to hindsight_fault, with the faulting rip saved.

// Ring 0 of the VM. PVM emulates it, slowly, and knows few instructions.
.set .Lhas_error_code, 0x60227d00 // a bit for each vector
.set .Lvector, 0
.rept {exceptions}
    .org {first_handler} + {handler_spacing} * .Lvector, 0xcc
    .if ((.Lhas_error_code >> .Lvector) & 1) == 0
        push rax
    .endif
    .byte 0x6a, .Lvector // push
    jmp .Lexception
    .set .Lvector, .Lvector + 1
.endr
.Lexception:
    xchg rax, [rsp]
    mov [rip + .Lbase + {fault_vector}], rax
    mov rax, cr2
    mov [rip + .Lbase + {fault_address}], rax
    lea rax, [rip + hindsight_fault]
    xchg rax, [rsp + 16]
    mov [rip + .Lbase + {registers} + {saved_rip}], rax
    pop rax
    add rsp, 8
    iretq

// The process platform. This may have interrupted Rust code, so it leaves both stacks alone.
.Lsignal:
    mov [rip + .Lbase + {signal_frame}], rsp
    cmp dword ptr [rsi + {signal_code}], 0
    jle .Lforward_signal // somebody sent it
    cmp qword ptr [rip + .Lbase + {direct_since}], 0
    jne .Lforward_signal
    mov rax, [rdx + {context_vector}]
    mov [rip + .Lbase + {fault_vector}], rax
    mov rax, [rdx + {context_cr2}]
    mov [rip + .Lbase + {fault_address}], rax
    lea rax, [rip + hindsight_fault]
    xchg rax, [rdx + {context_rip}]
    mov [rip + .Lbase + {registers} + {saved_rip}], rax
    pop rax
1:  mov eax, {sys_rt_sigreturn}
    syscall
.Lforward_signal:
    pop rax
    call {forward}
    jmp 1b

// r11 points to a flag, and rcx is zero.
public hindsight_interruptible
    cmp dword ptr [r11], 0
    jne 1f
    syscall
public hindsight_interruptible_end
    ret
1:  mov rax, {not_begun}
    ret

// ---- The start of a helper.

.globl hindsight_start
hindsight_start:
    mov rbx, rsp
    mov rsi, [rsp + 16] // the first argument: a descriptor, in decimal
    xor r9d, r9d
1:  lodsb
    movzx eax, al
    sub eax, '0'
    jb .Lattach
    imul r9d, r9d, 10
    add r9d, eax
    jmp 1b

public hindsight_cloned
    xor ebx, ebx
    test rsi, rsi
    jz .Lattach
    mov rdi, rsp
    call {begin_task}

// Maps the part of the shared memory that has the stacks. Its descriptor is in r9.
.Lattach:
    lea rdi, [rip + .Lbase + {data}]
    mov esi, {data_len}
    mov eax, {sys_munmap}
    syscall
    lea rdi, [rip + .Lbase + {writable}]
    mov esi, {writable_len}
    mov edx, {read_write}
    mov r10d, {shared_fixed}
    mov r8d, r9d
    mov r9d, {writable_offset}
    mov eax, {sys_mmap}
    syscall
    cmp rax, rdi
    jne hindsight_die
    lea rsp, [rip + .Lbase + {host_stack}]
    mov edi, r8d
    mov rsi, rbx
    call {attach}

public hindsight_execute
    mov rsp, [rip + .Lbase + {own_stack}]
    call {execute}
public hindsight_die
    mov edi, 1
    mov eax, {sys_exit_group}
    syscall

public hindsight_leave_vm
    out {doorbell}, al
.Lserve_in_vm:
    lea rsp, [rip + .Lbase + {guest_stack}]
    call {serve_in_vm}

// ---- Leaving and entering the cache.

public hindsight_fault
    mov [rip + .Lbase + {registers}], rax
    mov eax, [rip + .Lbase + {exit}]
    mov [rip + .Lbase + {exit_before_fault}], eax
    mov rax, [rip + .Lbase + {registers}]
    mov dword ptr [rip + .Lbase + {exit}], {faulted}
    jmp hindsight_exit
public hindsight_sought_missed_in_body
    mov [rip + .Lbase + {spilled_rax}], rax
    mov rax, [rip + .Lbase + {sought}]
.Lbody_miss:
    mov dword ptr [rip + .Lbase + {exit}], {missed_in_body}
    jmp 1f
public hindsight_sought_missed
    mov [rip + .Lbase + {spilled_rax}], rax
    mov rax, [rip + .Lbase + {sought}]
.Lmiss:
    mov dword ptr [rip + .Lbase + {exit}], {missed}
1:  mov [rip + .Lbase + {registers} + {saved_rip}], rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    mov rcx, [rip + .Lbase + {spilled_rcx}]
public hindsight_exit
    save_registers {registers}
    cld
    call {left_cache}

public hindsight_trap
    save_registers {registers}
    cld
    call {trapped}

.Lshortcut:
    save_registers {registers}
    cld
    push rax // A call that never returns would make the guest's next returns mispredict.
    jmp {shortcut}

.Lsyscall:
    save_registers {registers}
    cld
    call {syscall}

public hindsight_resume
    resume {registers}

// iretq is the serialising instruction that ring 3 has (Intel's manual, volume 3, "Handling Self- and
// Cross-Modifying Code").
public hindsight_resume_serializing
    mov eax, ss
    push rax
    push qword ptr [rip + .Lbase + {registers} + .Lrsp]
    push qword ptr [rip + .Lbase + {registers} + {saved_rflags}]
    mov eax, cs
    push rax
    push qword ptr [rip + .Lbase + {registers} + {saved_rip}]
    load_all_but_rsp {registers}
    iretq

// ---- Routines that return to translated code.

.Lunlisted:
    call_and_return {unlisted}
.Lbody_unlisted:
    call_and_return {body_unlisted}
.Lrefill:
    call_and_return {refill}
.Lsave_vector:
    call_and_return {save_site_vector}
.Lwatch:
    call_and_return {watch}

// ---- Assertions. The beginning of one changes no flag.

.Lbegin_check:
    mov [rip + .Lbase + {site_registers} + {saved_rip}], rax
    mov rax, rcx
    mov rcx, [rip + .Lbase + {evaluates_checks}]
    jmp 1f
.Lbegin_assertion:
    mov [rip + .Lbase + {site_registers} + {saved_rip}], rax
    mov rax, rcx
    mov rcx, [rip + .Lbase + {evaluates_sites}]
1:  jrcxz 2f
    jmp 3f
2:  mov rcx, [rip + .Lbase + {site_registers} + {saved_rip}]
    lea rcx, [rcx + {unusual}]
    mov [rip + .Lbase + {return_address}], rcx
    mov rcx, rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    jmp [rip + .Lbase + {return_address}]
3:  mov rcx, rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    save_registers {site_registers}
    mov qword ptr [rip + .Lbase + {unsaved}], 1
    lea rax, [rip + .Lbase + {undo_log}]
    mov [rip + .Lbase + {undo_cursor}], rax
    mov rax, [rip + .Lbase + {full_fuel}]
    mov [rip + .Lbase + {fuel}], rax
    mov rsp, [rip + .Lbase + {site_registers} + .Lrsp]
    lea rax, [rsp - 1]
    not rax
    mov [rip + .Lbase + {negated_site_rsp}], rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    jmp [rip + .Lbase + {site_registers} + {saved_rip}]

.Lanchor:
    mov [rip + .Lbase + {site_registers} + {saved_rip}], rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    save_registers {site_registers}
    lea rsp, [rip + .Lbase + {rewind_stack}]
    cld
    call {anchor}

.Lrewind_happened:
    mov edi, 1
    jmp 1f
.Lrewind:
    xor edi, edi
1:  lea rsp, [rip + .Lbase + {rewind_stack}]
    cld
    call {rewind}

public hindsight_resume_at_site
    resume {site_registers}

// ---- What compiled code calls to copy and to clear.

public memcpy
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret

public memset
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret
