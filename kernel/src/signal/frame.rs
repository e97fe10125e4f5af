//! The frame that a handler finds on its stack, laid out as by Linux's `arch/x86/kernel/signal_64.c`.

use std::mem::offset_of;

use hindsight_vmm::{Registers, UserAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Action, AltStack, SigInfo, SigSet, Signal};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

const RED_ZONE: u64 = 128;
const TRAP_FLAG: u64 = 1 << 8;
const DIRECTION_FLAG: u64 = 1 << 10;
/// The vector of `int 4`, which gives `SIGSEGV` after the instruction.
const OVERFLOW: u64 = 4;
const RESUME_FLAG: u64 = 1 << 16;
/// The flags that a handler can change in its context.
const RESTORED_FLAGS: u64 = 0x4_0dd5;
/// `cs`, `gs`, `fs` and `ss`.
const SELECTORS: [u16; 4] = [0x33, 0, 0, 0x2b];
/// `UC_FP_XSTATE | UC_SIGCONTEXT_SS | UC_STRICT_RESTORE_SS`.
const CONTEXT_FLAGS: u64 = 7;

const FXSAVE_SIZE: usize = 512;
const SOFTWARE_BYTES_OFFSET: usize = 464;
/// The x87 and SSE bits of `XSTATE_BV`, which follows the FXSAVE area.
const LEGACY_FEATURES: u8 = 3;
const MAGIC1: u32 = 0x4650_5853;
const MAGIC2: u32 = 0x4650_5845;

/// `struct _fpx_sw_bytes`, which tells that an XSAVE image follows the FXSAVE area.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SoftwareBytes {
    magic1: u32,
    extended_size: u32,
    features: u64,
    xsave_size: u32,
    padding: [u32; 7],
}

/// `struct ucontext`, with its `struct sigcontext` inline.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Context {
    flags: u64,
    link: u64,
    stack: AltStack,
    /// In the order of [`saved`].
    registers: [u64; 17],
    rflags: u64,
    selectors: [u16; 4],
    error_code: u64,
    trap_number: u64,
    old_mask: SigSet,
    cr2: u64,
    vector_state: u64,
    reserved: [u64; 8],
    mask: SigSet,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    return_address: u64,
    context: Context,
    info: SigInfo,
}

fn saved(registers: &mut Registers) -> [&mut u64; 17] {
    let Registers {
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rdi,
        rsi,
        rbp,
        rbx,
        rdx,
        rax,
        rcx,
        rsp,
        rip,
        ..
    } = registers;
    [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip]
}

impl Task<'_> {
    /// Saves the thread's state on its stack, and points it at the handler.
    pub(super) fn push_frame(
        &mut self,
        signal: Signal,
        info: &SigInfo,
        action: &Action,
    ) -> SysResult<()> {
        if !action.has(Action::SA_RESTORER) {
            return Err(Errno::EFAULT.into());
        }
        let mut registers = self.registers()?;
        let image = self.vector_image()?;
        let signals = &self.thread().signals;
        let (stack, trap) = (signals.stack, signals.trap);
        let mask = signals.lasting_mask();

        let below = registers.rsp.wrapping_sub(RED_ZONE);
        let switched = stack.entry(below).filter(|_| action.has(libc::SA_ONSTACK));
        let image_at = switched.unwrap_or(below).wrapping_sub(image.len() as u64) & !63;
        let frame_at = (image_at.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
        if (switched.is_some() || stack.is_in_use(registers.rsp)) && !stack.holds(frame_at) {
            return Err(Errno::EFAULT.into());
        }

        let context = Context {
            flags: CONTEXT_FLAGS,
            link: 0,
            stack,
            registers: saved(&mut registers).map(|register| *register),
            rflags: registers.rflags
                | if is_fault(signal, info) && trap.number != OVERFLOW { RESUME_FLAG } else { 0 },
            selectors: SELECTORS,
            error_code: trap.error_code,
            trap_number: trap.number,
            old_mask: mask,
            cr2: trap.cr2,
            vector_state: image_at,
            reserved: [0; 8],
            mask,
        };
        let frame = Frame { return_address: action.restorer, context, info: *info };
        self.write_bytes(UserAddr(image_at), &image)?;
        self.write(UserPtr::new(UserAddr(frame_at)), &frame)?;

        if stack.disarms() {
            self.thread_mut().signals.stack = AltStack::default();
        }
        registers.rdi = signal.number().into();
        registers.rsi = frame_at + offset_of!(Frame, info) as u64;
        registers.rdx = frame_at + offset_of!(Frame, context) as u64;
        (registers.rax, registers.rsp, registers.rip) = (0, frame_at, action.handler);
        registers.rflags &= !(TRAP_FLAG | DIRECTION_FLAG | RESUME_FLAG);
        self.kernel.machine.set_registers(self.id, &registers)?;
        self.kernel.machine.set_vector_state(self.id, &[])?;
        Ok(())
    }

    /// Goes back to the state in the frame whose handler has just returned.
    pub fn pop_frame(&mut self) -> SysResult<()> {
        let mut registers = self.registers()?;
        let rsp = registers.rsp;
        let context: Context = self.read(UserPtr::new(UserAddr(rsp)))?;
        self.set_mask(context.mask);
        for (register, value) in saved(&mut registers).into_iter().zip(context.registers) {
            *register = value;
        }
        registers.rflags = registers.rflags & !RESTORED_FLAGS | context.rflags & RESTORED_FLAGS;
        self.kernel.machine.set_registers(self.id, &registers)?;

        let image = self.read_vector_image(UserAddr(context.vector_state))?;
        if !self.kernel.machine.set_vector_state(self.id, &image)? {
            return Err(Errno::EFAULT.into());
        }
        let signals = &mut self.thread_mut().signals;
        // Linux too ignores a stack that cannot be restored.
        let _ = signals.stack.replace(context.stack, rsp);
        signals.just_returned = true;
        Ok(())
    }

    fn vector_image(&mut self) -> SysResult<Vec<u8>> {
        let mut image = self.kernel.machine.vector_state(self.id)?;
        let xsave_size = u32::try_from(image.len()).expect("an XSAVE image is a few kilobytes");
        let software = SoftwareBytes {
            magic1: MAGIC1,
            extended_size: xsave_size + 4,
            features: self.kernel.machine.cpu().xcr0(),
            xsave_size,
            padding: [0; 7],
        };
        image[SOFTWARE_BYTES_OFFSET..FXSAVE_SIZE].copy_from_slice(software.as_bytes());
        // So that a handler's edits to the legacy registers take effect.
        image[FXSAVE_SIZE] |= LEGACY_FEATURES;
        image.extend(MAGIC2.to_le_bytes());
        Ok(image)
    }

    /// The whole image if its markers are intact, and otherwise only its FXSAVE area.
    fn read_vector_image(&mut self, at: UserAddr) -> SysResult<Vec<u8>> {
        if at.0 == 0 {
            return Ok(Vec::new());
        }
        let legacy = self.read_bytes(at, FXSAVE_SIZE)?;
        let size = self.kernel.machine.cpu().xsave_size();
        if SoftwareBytes::read_from_suffix(&legacy).is_ok_and(|(_, software)| {
            software.magic1 == MAGIC1 && software.xsave_size as usize == size
        }) {
            let mut image = self.read_bytes(at, size + 4)?;
            if image.split_off(size) == MAGIC2.to_le_bytes() {
                return Ok(image);
            }
        }
        Ok(legacy)
    }
}

/// Whether an instruction raised the signal and can be retried, which the processor marks in the
/// flags that it saves.
fn is_fault(signal: Signal, info: &SigInfo) -> bool {
    info.code > 0
        && matches!(signal, Signal::SIGSEGV | Signal::SIGBUS | Signal::SIGILL | Signal::SIGFPE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frame_has_linuxs_layout() {
        assert_eq!(size_of::<Frame>(), 440);
        assert_eq!(offset_of!(Context, registers), offset_of!(libc::ucontext_t, uc_mcontext));
        assert_eq!(offset_of!(Context, mask), offset_of!(libc::ucontext_t, uc_sigmask));
        assert_eq!(SOFTWARE_BYTES_OFFSET + size_of::<SoftwareBytes>(), FXSAVE_SIZE);
    }
}
