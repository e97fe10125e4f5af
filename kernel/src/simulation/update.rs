//! A preemption inside one instruction.
//!
//! `counter++` often compiles to one `add` to memory. Without a lock prefix, another processor can store between its load
//! and its store. To put back what it has loaded, just before it runs, has the same result.

use hindsight_vmm::{Access, PAGE_SIZE, RawSyscall, Registers, UserAddr};
use iced_x86::{Instruction, Mnemonic, OpKind};

use crate::error::{RunError, tolerate};
use crate::operands::{Operand, memory_operands, next_instruction};
use crate::task::Task;

/// An instruction that has loaded, and has yet to store.
pub struct Update {
    registers: Registers,
    address: UserAddr,
    loaded: Vec<u8>,
}

impl Update {
    /// `None` unless the thread's next instruction updates memory, and not atomically.
    pub fn begin(task: &mut Task) -> Result<Option<Self>, RunError> {
        let (instruction, registers) = (next_instruction(task)?, task.registers()?);
        if !always_stores(&instruction, &registers) || shares_its_processor(task) {
            return Ok(None);
        }
        let operand = memory_operands(&instruction, &registers, &registers).pop();
        let Some(Operand { bytes, .. }) =
            operand.filter(|it| it.is_written && !instruction.has_lock_prefix())
        else {
            return Ok(None);
        };
        let (address, len) = (UserAddr(bytes.start), bytes.end - bytes.start);
        if task.regions()?.accessible(address, len, Access::Write) < len {
            return Ok(None);
        }
        let loaded = tolerate(task.read_bytes(address, bytes.count()))?;
        Ok(loaded.map(|loaded| Self { registers, address, loaded }))
    }

    /// Whether another thread's call would interrupt its processor, which happens only between instructions.
    pub fn is_ended_by(&self, RawSyscall { number, args }: RawSyscall) -> bool {
        match number.cast_signed() {
            libc::SYS_mmap
            | libc::SYS_munmap
            | libc::SYS_mremap
            | libc::SYS_mprotect
            | libc::SYS_pkey_mprotect
            | libc::SYS_madvise => {
                let end = args[0].saturating_add(args[1]).saturating_add(PAGE_SIZE - 1)
                    & !(PAGE_SIZE - 1);
                args[0] < self.address.0 + self.loaded.len() as u64 && self.address.0 < end
            }
            libc::SYS_kill
            | libc::SYS_tkill
            | libc::SYS_tgkill
            | libc::SYS_rt_sigqueueinfo
            | libc::SYS_rt_tgsigqueueinfo
            | libc::SYS_pidfd_send_signal
            | libc::SYS_ptrace
            | libc::SYS_membarrier
            | libc::SYS_sched_setaffinity
            | libc::SYS_ftruncate
            | libc::SYS_fallocate => true,
            _ => false,
        }
    }

    /// Says whether it has put anything back. The instruction must then run before any other thread does.
    pub fn resume(self, task: &mut Task) -> Result<bool, RunError> {
        // A signal comes before the instruction, or after it.
        let is_due = task.registers()? == self.registers
            && tolerate(task.read_bytes(self.address, self.loaded.len()))?
                .is_some_and(|it| it != self.loaded);
        Ok(is_due && tolerate(task.write_bytes(self.address, &self.loaded))?.is_some())
    }
}

/// Whether it loads from its memory operand and then stores there, even if the value stays. `xchg` is atomic.
fn always_stores(instruction: &Instruction, registers: &Registers) -> bool {
    use Mnemonic::{Adc, Add, And, Btc, Btr, Bts, Cmpxchg, Dec, Inc, Neg, Not, Or};
    use Mnemonic::{Rol, Ror, Sal, Sar, Sbb, Shl, Shr, Sub, Xadd, Xor};
    let is_constant = instruction.op1_kind() == OpKind::Immediate8;
    match instruction.mnemonic() {
        Adc | Add | And | Cmpxchg | Dec | Inc | Neg | Not | Or | Sbb | Sub | Xadd | Xor => true,
        // A register can name a bit beyond the operand.
        Btc | Btr | Bts => is_constant,
        Rol | Ror | Sal | Sar | Shl | Shr => {
            let count = if is_constant { instruction.immediate8().into() } else { registers.rcx };
            count % 32 != 0
        }
        _ => false,
    }
}

/// Whether it and another thread are pinned to the same one.
fn shares_its_processor(task: &Task) -> bool {
    let own = &task.thread().sched_attr.affinity;
    own.iter().map(|byte| byte.count_ones()).sum::<u32>() == 1
        && task.kernel.processes.threads().filter(|it| it.sched_attr.affinity == *own).count() > 1
}
