// The runtime of a helper process. It is data here, and runs at layout::RUNTIME in the helper.
//
// "Host side" runs as an ordinary process. "Guest side" runs where translated code runs: in ring 3 of
// the VM on the kvm platform, and in the same thread as the host side on the process platform.
// Neither touches a vector register, so the guest's stay live from one command to the next.

.pushsection .rodata.hindsight_runtime, "a"
.p2align 12
.globl hindsight_runtime
.hidden hindsight_runtime
hindsight_runtime:
.Lbase:

// The offsets in an array of registers.
.set .Lrsp, 4 * 8
.set .Lrip, 16 * 8
.set .Lflags, 17 * 8
.set .Lfs, 18 * 8
.set .Lgs, 19 * 8

// Saves the general registers and the flags, and moves to the runtime's stack.
.macro hindsight_save area
    .set .Lat, 0
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
        mov [rip + .Lbase + \area + .Lat], \register
        .set .Lat, .Lat + 8
    .endr
    lea rsp, [rip + .Lbase + {stack_top}]
    pushfq
    pop qword ptr [rip + .Lbase + \area + .Lflags]
.endm

.macro hindsight_save_bases area
    rdfsbase rax
    mov [rip + .Lbase + \area + .Lfs], rax
    rdgsbase rax
    mov [rip + .Lbase + \area + .Lgs], rax
.endm

// Loads the segment bases, which seldom change and are slow to write.
.macro hindsight_load_bases area
    rdfsbase rax
    rdgsbase rdx
    xor rax, [rip + .Lbase + \area + .Lfs]
    xor rdx, [rip + .Lbase + \area + .Lgs]
    or rax, rdx
    jz 9f
    mov rax, [rip + .Lbase + \area + .Lfs]
    wrfsbase rax
    mov rax, [rip + .Lbase + \area + .Lgs]
    wrgsbase rax
9:
.endm

// Loads the general registers but rsp.
.macro hindsight_load area
    .set .Lat, 0
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
        .if .Lat != .Lrsp
            mov \register, [rip + .Lbase + \area + .Lat]
        .endif
        .set .Lat, .Lat + 8
    .endr
.endm

// Loads the flags and all general registers, and jumps to the address in `target`.
.macro hindsight_resume area, target
    lea rsp, [rip + .Lbase + \area + .Lflags]
    popfq
    hindsight_load \area
    mov rsp, [rip + .Lbase + \area + .Lrsp]
    jmp [rip + .Lbase + \target]
.endm

.macro hindsight_vector instruction, area
    mov eax, [rip + .Lbase + {xcr0}]
    mov edx, 0
    \instruction [rip + .Lbase + \area]
.endm

// Jumps to `taken` if the turn comes back within the spinning time.
.macro hindsight_spin taken
    rdtsc
    mov ecx, eax
8:  cmp dword ptr [rip + .Lbase + {turn}], {helpers_turn}
    je \taken
    pause
    rdtsc
    sub eax, ecx
    cmp eax, [rip + .Lbase + {spin}]
    jb 8b
.endm

// Takes up a command: makes the copies that wait, and jumps to `done` if that is the whole command.
.macro hindsight_begin done
    mov byte ptr [rip + .Lbase + {begun}], 1
    mov ebx, [rip + .Lbase + {copies}]
    test ebx, ebx
    jz 7f
    cld
    lea rax, [rip + .Lbase + {copy_list}]
6:  mov rdi, [rax]
    mov rsi, [rax + 8]
    mov rcx, [rax + 16]
    rep movsb
    add rax, {copy_len}
    dec ebx
    jnz 6b
    mov [rip + .Lbase + {copies}], ebx
7:  cmp dword ptr [rip + .Lbase + {command}], {do_copy}
    je \done
.endm

// The exchange is also the fence between giving up the turn and looking for a sleeper.
.macro hindsight_give_turn
    mov eax, {vmms_turn}
    xchg [rip + .Lbase + {turn}], eax
.endm

.macro hindsight_futex operation, value
    lea rdi, [rip + .Lbase + {turn}]
    mov esi, \operation
    mov edx, \value
    xor r10d, r10d
    mov eax, {sys_futex}
    syscall
.endm

// Maps part of the shared memory, whose descriptor is 0.
.macro hindsight_map start, len, protection, failed
    lea rdi, [rip + .Lbase + \start]
    mov esi, \len
    mov edx, \protection
    mov r10d, {shared_fixed}
    xor r8d, r8d
    mov r9d, \start - {data}
    mov eax, {sys_mmap}
    syscall
    cmp rax, rdi
    jne \failed
.endm

// Makes room for a routine that returns to translated code: saves the flags, rax, rcx and rdx.
.macro hindsight_borrow
    mov [rip + .Lbase + {saved}], rax
    mov [rip + .Lbase + {saved} + 8], rcx
    mov [rip + .Lbase + {saved} + 16], rdx
    lahf
    seto al
    mov [rip + .Lbase + {saved} + 24], eax
    mov rax, [rip + .Lbase + {saved}]
.endm

// Gives back all that but rcx.
.macro hindsight_give_back
    mov eax, [rip + .Lbase + {saved} + 24]
    add al, 0x7f
    sahf
    mov rax, [rip + .Lbase + {saved}]
    mov rdx, [rip + .Lbase + {saved} + 16]
.endm

// Exchanges a register with a word of memory. `xchg` would take a lock.
.macro hindsight_replace register, address:vararg
    xor \register, [\address]
    xor [\address], \register
    xor \register, [\address]
.endm

// Searches the directory for the guest address that is sought, among the units that this space may run.
// If it is not there, its slot leads to `miss`, with a tag that no address in that slot has.
.macro hindsight_unlisted mode, table, miss
    hindsight_borrow
    mov rax, [rip + .Lbase + {sought}]
    mov rcx, rax
    sar rcx, 47
    inc rcx
    cmp rcx, 1
    ja .Lnot_canonical
    imul ecx, eax, {directory_multiplier}
    shr ecx, 16
    lea rdx, [rip + .Lbase + {cache}]
    mov ecx, [rdx + 4 * rcx + {directory_heads}]
1:  jrcxz 3f
    cmp rax, [rdx + rcx]
    jne 2f
    cmp byte ptr [rdx + rcx + 18], \mode
    jne 2f
    movzx eax, word ptr [rdx + rcx + 16]
    cmp byte ptr [rdx + rax + {members}], 0
    mov rax, [rip + .Lbase + {sought}]
    jne 4f
2:  mov ecx, [rdx + rcx + 8]
    jmp 1b
3:  lea rcx, [rip + \miss]
    inc rax
    jmp 5f
4:  mov ecx, [rdx + rcx + 12]
    add rcx, rdx
5:  neg rax
    movzx edx, word ptr [rip + .Lbase + {sought}]
    lea rdx, [8 * rdx + \table]
    add rdx, [rip + .Lruntime_address]
    .if \mode == {normal}
        add [rip + .Lbase + {table_sum}], rcx
        add [rip + .Lbase + {table_sum}], rax
        hindsight_replace rcx, rdx
        hindsight_replace rax, rdx + {table_len}
        add rax, rcx
        sub [rip + .Lbase + {table_sum}], rax
    .else
        mov [rdx], rcx
        mov [rdx + {table_len}], rax
    .endif
    jmp .Lreturn
.endm

// The translator's routines, then the VMM's entry points.
.macro hindsight_entries targets:vararg
    .irp target, \targets
        jmp \target
        .balign {spacing}, 0xcc
    .endr
.endm
hindsight_entries .Lexit, .Lmiss, .Lbody_miss, .Lunlisted, .Lbody_unlisted
hindsight_entries .Lrefill, .Lsave_vector
hindsight_entries .Lwatch, .Lbegin_assertion, .Lbegin_check, .Lrewind, .Lrewind_happened
hindsight_entries .Lstart, .Ldispatch, .Lsignal

// ---- Faults. Every kind is turned into a jump to .Lfault, with the faulting address saved.

// Ring 0 of the VM.
.set .Lvector, 0
.rept 32
    .org .Lbase + {exceptions} + 16 * .Lvector, 0xcc
    .if ((0x60227d00 >> .Lvector) & 1) == 0
        push rax // in place of an error code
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
    lea rax, [rip + .Lfault]
    xchg rax, [rsp + 16]
    mov [rip + .Lbase + {registers} + .Lrip], rax
    pop rax
    add rsp, 8
    iretq

// The process platform, on the signal stack.
.Lsignal:
    mov [rip + .Lbase + {signal_frame}], rsp
    cmp dword ptr [rsi + {si_code}], 0
    jle 1f // somebody sent it
    mov rax, [rdx + {uc_trapno}]
    mov [rip + .Lbase + {fault_vector}], rax
    mov rax, [rdx + {uc_cr2}]
    mov [rip + .Lbase + {fault_address}], rax
    lea rax, [rip + .Lfault]
    xchg rax, [rdx + {uc_rip}]
    mov [rip + .Lbase + {registers} + .Lrip], rax
1:  pop rax
    mov eax, {sys_rt_sigreturn}
    syscall

// ---- Host side.

.Lstart:
    xor r9d, r9d
// Takes the shared memory whose descriptor is in r9. The helper is to die with the VMM, and closes
// what it inherited: a pipe that it kept open would never reach its end.
.Lattach:
    mov edi, {set_death_signal}
    mov esi, {sigkill}
    mov eax, {sys_prctl}
    syscall
    mov edi, r9d
    xor esi, esi
    mov eax, {sys_dup2}
    syscall
    mov edi, 2
    mov esi, -1
    xor edx, edx
    mov eax, {sys_close_range}
    syscall
    lea rdi, [rip + .Lbase + {data}]
    mov esi, {data_len}
    mov eax, {sys_munmap}
    syscall
    hindsight_map {data}, {read_only_len}, {read_only}, 1f
    hindsight_map {writable}, {writable_len}, {read_write}, 1f
    // The VMM may have died before the signal was asked for.
    mov eax, {sys_getppid}
    syscall
    cmp rax, [rip + .Lbase + {parent}]
    je .Lserve
1:  mov edi, 1
    mov eax, {sys_exit_group}
    syscall

.Lanswer:
    hindsight_give_turn
// Wakes the VMM if need be, and makes system calls for it until it wants the guest side.
.Lserve:
    cmp dword ptr [rip + .Lbase + {vmm_asleep}], 0
    je 1f
    hindsight_futex {futex_wake}, 1
1:  hindsight_spin 3f
    mov eax, 1
    xchg [rip + .Lbase + {helper_asleep}], eax
2:  hindsight_futex {futex_wait}, {vmms_turn}
    cmp dword ptr [rip + .Lbase + {turn}], {helpers_turn}
    jne 2b
    mov dword ptr [rip + .Lbase + {helper_asleep}], 0
3:  hindsight_begin .Lanswer
    cmp dword ptr [rip + .Lbase + {command}], {do_syscall}
    jne .Lenter_guest_side
    .set .Lat, 0
    .irp register, rax, rdi, rsi, rdx, r10, r8, r9
        mov \register, [rip + .Lbase + {syscall} + .Lat]
        .set .Lat, .Lat + 8
    .endr
    mov rbx, rax
    syscall
    // A forked helper gets memory of its own, named by the argument that clone does not use.
    xor rbx, {sys_clone}
    or rbx, rax
    jz .Lattach
    mov [rip + .Lbase + {syscall}], rax
    jmp .Lanswer

.Lenter_guest_side:
    mov rdi, [rip + .Lbase + {vcpu}]
    test rdi, rdi
    jz .Ldispatch
    mov qword ptr [rip + .Lbase + {kvm_valid_regs}], {kvm_sync_regs}
    mov esi, {kvm_run_ioctl}
    xor edx, edx
    mov eax, {sys_ioctl}
    syscall
    cmp rax, -{eintr}
    je .Lenter_guest_side
    mov edi, {refused_access}
    cmp rax, -{efault}
    je 2f
    mov ecx, [rip + .Lbase + {kvm_exit_reason}]
    test rax, rax
    jnz 1f
    cmp ecx, {kvm_exit_io}
    je .Lserve
    // KVM emulates an instruction of the guest's only if the processor has refused it.
    mov edi, {general_protection}
    cmp ecx, {kvm_exit_internal_error}
    jne 1f
    cmp dword ptr [rip + .Lbase + {kvm_suberror}], {kvm_emulation_failed}
    je 2f
1:  mov [rip + .Lbase + {fault_address}], rax
    mov [rip + .Lbase + {fault_vector}], rcx
    mov dword ptr [rip + .Lbase + {exit}], {kvm_failed}
    jmp .Lanswer
// Sends the guest to .Lfault, with the vector in rdi.
2:  mov rdx, [rip + .Lbase + {kvm_rip}]
    lea rsi, [rip + .Lfault]
    cmp rdx, rsi
    je 1b
    mov [rip + .Lbase + {registers} + .Lrip], rdx
    mov [rip + .Lbase + {kvm_rip}], rsi
    mov qword ptr [rip + .Lbase + {kvm_dirty_regs}], {kvm_sync_regs}
    mov [rip + .Lbase + {fault_vector}], rdi
    jmp .Lenter_guest_side

// ---- Guest side.

.Lfault:
    mov dword ptr [rip + .Lbase + {exit}], {faulted}
    jmp .Lexit
.Lbody_miss_sought:
    mov [rip + .Lbase + {spilled_rax}], rax
    mov rax, [rip + .Lbase + {sought}]
.Lbody_miss:
    mov dword ptr [rip + .Lbase + {exit}], {missed_in_body}
    jmp 1f
.Lmiss_sought:
    mov [rip + .Lbase + {spilled_rax}], rax
    mov rax, [rip + .Lbase + {sought}]
.Lmiss:
    mov dword ptr [rip + .Lbase + {exit}], {missed}
1:  mov [rip + .Lbase + {registers} + .Lrip], rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    mov rcx, [rip + .Lbase + {spilled_rcx}]
.Lexit:
    hindsight_save {registers}
    hindsight_save_bases {registers}
.Lreply:
    hindsight_give_turn
    cmp qword ptr [rip + .Lbase + {vcpu}], 0
    je .Lserve
    cmp dword ptr [rip + .Lbase + {vmm_asleep}], 0
    jne 2f
    hindsight_spin 1f
    jmp 2f
1:  cmp dword ptr [rip + .Lbase + {command}], {do_syscall}
    jne .Ldispatch
2:  out {doorbell}, al
.Ldispatch:
    hindsight_begin .Lreply
    cmp dword ptr [rip + .Lbase + {command}], {do_run}
    je 1f
    cmp dword ptr [rip + .Lbase + {command}], {do_load_vector}
    je 4f
    hindsight_vector xsave64, {reply}
    jmp .Lreply
4:  hindsight_vector xrstor64, {vector}
    jmp .Lreply
1:  cmp qword ptr [rip + .Lbase + {load_vector}], 0
    je 2f
    hindsight_vector xrstor64, {vector}
2:  hindsight_load_bases {registers}
    cmp qword ptr [rip + .Lbase + {serialize}], 0
    jne 3f
    hindsight_resume {registers}, ({registers}+.Lrip)
    // The VMM has written code from another core, and iretq is the serialising instruction that
    // ring 3 has (Intel's manual, volume 3, "Handling Self- and Cross-Modifying Code").
3:  lea rsp, [rip + .Lbase + {stack_top}]
    mov eax, ss
    push rax
    push qword ptr [rip + .Lbase + {registers} + .Lrsp]
    push qword ptr [rip + .Lbase + {registers} + .Lflags]
    mov eax, cs
    push rax
    push qword ptr [rip + .Lbase + {registers} + .Lrip]
    hindsight_load {registers}
    iretq

.Lunlisted:
    hindsight_unlisted {normal}, {normal_table}, .Lmiss_sought
.Lbody_unlisted:
    hindsight_unlisted {body}, {body_table}, .Lbody_miss_sought
.Lnot_canonical:
    add qword ptr [rip + .Lbase + {saved} + 8], 5
.Lreturn:
    hindsight_give_back
    jmp [rip + .Lbase + {saved} + 8]
.Lruntime_address:
    .quad {runtime}

// The counter gets a quarter of the ticks that none holds. If there are none, all give theirs up first.
// A run whose time is up ends as if no tick were left.
.Lrefill:
    hindsight_borrow
    mov ecx, [rip + .Lbase + {exit}]
    lea rdx, [rip + .Lbase + {cache}]
    add rcx, rdx
    mov [rip + .Lbase + {saved} + 32], rcx
    movzx ecx, byte ptr [rcx + 5]
    lea rdx, [rip + .Lbase + {counters}]
    lea rcx, [rdx + 4 * rcx]
    mov dword ptr [rcx], 1
    cmp qword ptr [rip + .Lbase + {time_limit}], 0
    je 5f
    rdtsc
    shl rdx, 32
    or rax, rdx
    mov rdx, [rip + .Lbase + {deadline}]
    test rdx, rdx
    jnz 4f
    mov rdx, [rip + .Lbase + {time_limit}]
    add rdx, rax
    mov [rip + .Lbase + {deadline}], rdx
4:  cmp rax, rdx
    seta byte ptr [rip + .Lbase + {is_late}]
    ja 6f
5:  mov rax, [rip + .Lbase + {ticks}]
    cmp rax, [rip + .Lbase + {budget}]
    ja 6f // after a wild store
    test rax, rax
    jnz 1f
    .set .Lat, 0
    .rept {counter_count}
        mov edx, [rip + .Lbase + {counters} + .Lat]
        mov dword ptr [rip + .Lbase + {counters} + .Lat], 1
        lea rax, [rax + rdx - 1]
        .set .Lat, .Lat + 4
    .endr
    test rax, rax
    jnz 1f
6:  add qword ptr [rip + .Lbase + {saved} + 32], 6
    jmp 3f
1:  mov rdx, rax
    shr rdx, 2
    cmp rdx, [rip + .Lbase + {most_share}]
    cmova rdx, [rip + .Lbase + {most_share}]
    inc edx
    add [rcx], edx
    sub rax, rdx
    mov [rip + .Lbase + {ticks}], rax
3:  hindsight_give_back
    mov rcx, [rip + .Lbase + {saved} + 8]
    jmp [rip + .Lbase + {saved} + 32]

// None of this changes a flag.
.Lsave_vector:
    mov [rip + .Lbase + {saved}], rax
    mov [rip + .Lbase + {saved} + 16], rdx
    hindsight_save_bases {site_registers}
    hindsight_vector xsave64, {site_vector}
    mov [rip + .Lbase + {unsaved}], rdx
    mov rax, [rip + .Lbase + {saved}]
    mov rdx, [rip + .Lbase + {saved} + 16]
    jmp rcx

.Lwatch:
    hindsight_borrow
    mov rdx, [rip + .Lbase + {watched_len}]
    add rdx, rax
    lea rcx, [rip + .Lbase + {watched} - 16]
1:  add rcx, 16
    cmp qword ptr [rcx + 8], 0
    je .Lreturn
    cmp rax, [rcx + 8]
    jae 1b
    cmp rdx, [rcx]
    jbe 1b
    add qword ptr [rip + .Lbase + {saved} + 8], 5
    jmp .Lreturn

.Lbegin_check:
    mov [rip + .Lbase + {site_link}], rax
    mov rax, rcx
    mov rcx, [rip + .Lbase + {checks}]
    jmp 3f
.Lbegin_assertion:
    mov [rip + .Lbase + {site_link}], rax
    mov rax, rcx
    mov rcx, [rip + .Lbase + {evaluates}]
3:  jrcxz 1f
    jmp 2f
1:  mov rcx, [rip + .Lbase + {site_link}]
    lea rcx, [rcx + 5]
    mov [rip + .Lbase + {site_link}], rcx
    mov rcx, rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    jmp [rip + .Lbase + {site_link}]
2:  mov rcx, rax
    mov rax, [rip + .Lbase + {spilled_rax}]
    hindsight_save {site_registers}
    mov qword ptr [rip + .Lbase + {unsaved}], 1
    lea rax, [rip + .Lbase + {undo_log}]
    mov [rip + .Lbase + {undo_cursor}], rax
    mov rax, [rip + .Lbase + {full_fuel}]
    mov [rip + .Lbase + {fuel}], rax
    mov rsp, [rip + .Lbase + {site_registers} + .Lrsp]
    lea rax, [rsp - 1]
    not rax
    mov [rip + .Lbase + {negated_site_rsp}], rax
    mov rax, [rip + .Lbase + {site_registers}]
    jmp [rip + .Lbase + {site_link}]

// The body is over, so its registers are free.
.Lrewind_happened:
    mov r8d, 1
    jmp 1f
.Lrewind:
    xor r8d, r8d
1:  cmp qword ptr [rip + .Lbase + {vmm_rewinds}], 0
    jne .Lexit
    mov r9, [rip + .Lbase + {full_fuel}]
    sub r9, [rip + .Lbase + {fuel}]
    sub [rip + .Lbase + {allowance}], r9
    jb .Lexit
    // While sites are off, a check runs only to keep its model, and is not counted.
    cmp qword ptr [rip + .Lbase + {evaluates}], 0
    je 4f
    mov rdx, [rip + .Lbase + {site}]
    imul eax, edx, {directory_multiplier}
    shr eax, 16
    lea rbx, [rip + .Lbase + {tallies}]
    mov ecx, {tallies_len} / {tally_len}
2:  and eax, {tallies_len} - {tally_len}
    cmp rdx, [rbx + rax]
    je 3f
    cmp qword ptr [rbx + rax], 0
    lea eax, [rax + {tally_len}]
    loopne 2b
    jmp .Lexit
3:  inc qword ptr [rbx + rax + 8]
    add [rbx + rax + 16], r8
    add [rbx + rax + 24], r9
4:  mov rsi, [rip + .Lbase + {undo_cursor}]
    lea rbx, [rip + .Lbase + {undo_log}]
2:  cmp rsi, rbx
    jbe 6f
    sub rsi, {undo_entry_len}
    mov edi, [rsi]
    mov eax, [rsi + 3]
    shr eax, 8
    shl rax, 32
    or rdi, rax
    mov rax, rdi
    shr rax, 30
    cmp eax, {check_zone}
    je 2b
    cmp eax, {own_zone}
    jne 3f
    lea rax, [rip + .Lbase + {negated_site_rsp}]
    cmp rdi, rax
    je 3f
    lea rax, [rip + .Lbase + {fuel}]
    cmp rdi, rax
    jne .Lexit // after a wild store; the gate of the checks writes those two
3:  mov rax, [rsi + 8]
    movzx ecx, byte ptr [rsi + 7]
    cmp ecx, 4
    ja 5f
    je 4f
    cmp ecx, 2
    je 3f
    mov [rdi], al
    jmp 2b
3:  mov [rdi], ax
    jmp 2b
4:  mov [rdi], eax
    jmp 2b
5:  mov [rdi], rax
    jmp 2b
6:  cmp qword ptr [rip + .Lbase + {unsaved}], 0
    jne 7f
    hindsight_vector xrstor64, {site_vector}
    hindsight_load_bases {site_registers}
7:  add qword ptr [rip + .Lbase + {site_link}], 5
    hindsight_resume {site_registers}, {site_link}

.org .Lbase + {code_len}, 0xcc
.popsection
