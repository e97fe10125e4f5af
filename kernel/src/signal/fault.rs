//! Turning processor exceptions into signals, as Linux's `arch/x86/kernel/traps.c` does.

use hindsight_vmm::{Access, Fault, PageFaultKind, USER_RANGE, UserAddr};

use super::{SigInfo, Signal};
use crate::entry::Gate;
use crate::error::{RunError, tolerate};
use crate::task::Task;
use crate::{syscall, vsyscall};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;
const ILL_ILLOPN: i32 = 2;
const FPE_INTDIV: i32 = 1;
const FPE_FLTDIV: i32 = 3;
const FPE_FLTOVF: i32 = 4;
const FPE_FLTUND: i32 = 5;
const FPE_FLTRES: i32 = 6;
const FPE_FLTINV: i32 = 7;

/// Exception vectors.
#[derive(Clone, Copy)]
enum Vector {
    Divide = 0,
    Debug = 1,
    Breakpoint = 3,
    Overflow = 4,
    InvalidOpcode = 6,
    StackSegment = 12,
    GeneralProtection = 13,
    Page = 14,
    X87 = 16,
    Simd = 19,
}

impl Task<'_> {
    /// `was_armed` says that the trap flag was set for a tracer.
    pub fn fault(&mut self, fault: Fault, was_armed: bool) -> Result<(), RunError> {
        let rip = self.registers()?.rip;
        let at_rip = |signal, code| SigInfo::from_fault(signal, code, rip);
        match fault {
            Fault::Page { addr, access, kind } => self.page_fault(addr, access, kind)?,
            Fault::Interrupt { vector, next } => self.interrupt(vector, next)?,
            Fault::Debug { next } => {
                let code = if next.0 == rip {
                    self.judge_step(was_armed)?
                } else {
                    Some(libc::TRAP_BRKPT)
                };
                self.edit_registers(|registers| registers.rip = next.0)?;
                code.into_iter().for_each(|code| {
                    self.raise_trap(
                        Vector::Debug,
                        0,
                        SigInfo::from_fault(Signal::SIGTRAP, code, next.0),
                    )
                });
            }
            Fault::InvalidOpcode { missing } => {
                if let Some(feature) = missing {
                    self.notice(format!(
                        "the program got SIGILL for using {feature}, which the virtual CPU lacks; \
                         try --cpu host"
                    ));
                }
                self.raise_trap(Vector::InvalidOpcode, 0, at_rip(Signal::SIGILL, ILL_ILLOPN));
            }
            Fault::Divide => self.raise_trap(Vector::Divide, 0, at_rip(Signal::SIGFPE, FPE_INTDIV)),
            Fault::StackSegment => {
                self.raise_trap(Vector::StackSegment, 0, SigInfo::from_kernel(Signal::SIGBUS));
            }
            Fault::GeneralProtection => {
                self.raise_trap(
                    Vector::GeneralProtection,
                    0,
                    SigInfo::from_kernel(Signal::SIGSEGV),
                );
            }
            Fault::X87 => {
                let image = self.kernel.machine.vector_state(self.id)?;
                let (control, status) = (image[0], image[2]);
                self.raise_trap(
                    Vector::X87,
                    0,
                    at_rip(Signal::SIGFPE, float_code(status & !control)),
                );
            }
            Fault::Simd => {
                let image = self.kernel.machine.vector_state(self.id)?;
                let mxcsr = u16::from_le_bytes([image[24], image[25]]);
                let [unmasked, _] = (mxcsr & !(mxcsr >> 7)).to_le_bytes();
                self.raise_trap(Vector::Simd, 0, at_rip(Signal::SIGFPE, float_code(unmasked)));
            }
        }
        Ok(())
    }

    fn raise_trap(&mut self, vector: Vector, error_code: u64, info: SigInfo) {
        let trap = &mut self.thread_mut().signals.trap;
        (trap.number, trap.error_code) = (vector as u64, error_code);
        self.force(info);
    }

    fn page_fault(
        &mut self,
        addr: UserAddr,
        access: Access,
        kind: PageFaultKind,
    ) -> Result<(), RunError> {
        const PRESENT: u64 = 1;
        const WRITE: u64 = 2;
        const USER: u64 = 4;
        const FETCH: u64 = 16;
        if access == Access::Execute && tolerate(vsyscall::emulate(self, addr))?.is_some() {
            return Ok(());
        }
        let (signal, code) = match kind {
            PageFaultKind::Unmapped => (Signal::SIGSEGV, SEGV_MAPERR),
            PageFaultKind::Protection => (Signal::SIGSEGV, SEGV_ACCERR),
            PageFaultKind::PastEnd => (Signal::SIGBUS, libc::BUS_ADRERR),
        };
        let readable = self.regions()?.accessible(addr, 1, Access::Read) != 0;
        let present = kind == PageFaultKind::Protection && readable || addr >= USER_RANGE.end;
        let operation = match access {
            Access::Read => 0,
            Access::Write => WRITE,
            Access::Execute => FETCH,
        };
        self.thread_mut().signals.trap.cr2 = addr.0;
        let error_code = USER | operation | if present { PRESENT } else { 0 };
        self.raise_trap(Vector::Page, error_code, SigInfo::from_fault(signal, code, addr.0));
        Ok(())
    }

    fn interrupt(&mut self, vector: u8, next: UserAddr) -> Result<(), RunError> {
        let segv = SigInfo::from_kernel(Signal::SIGSEGV);
        match vector {
            3 => self.raise_trap(Vector::Breakpoint, 0, SigInfo::from_kernel(Signal::SIGTRAP)),
            4 => self.raise_trap(Vector::Overflow, 0, segv),
            0x80 => {
                self.edit_registers(|registers| registers.rip = next.0)?;
                let registers = self.registers()?;
                let call = Gate::Legacy.call(registers.rax & 0xffff_ffff, &registers);
                return self.enter_call(Gate::Legacy, call, syscall::legacy::dispatch);
            }
            _ => {
                // The error code names the gate that user code may not use.
                self.raise_trap(Vector::GeneralProtection, u64::from(vector) << 3 | 2, segv);
                return Ok(());
            }
        }
        Ok(self.edit_registers(|registers| registers.rip = next.0)?)
    }
}

/// The `si_code` for unmasked exception flags, which x87 and SSE lay out alike.
fn float_code(exceptions: u8) -> i32 {
    [(0x01, FPE_FLTINV), (0x04, FPE_FLTDIV), (0x08, FPE_FLTOVF), (0x12, FPE_FLTUND)]
        .into_iter()
        .find_map(|(flags, code)| (exceptions & flags != 0).then_some(code))
        .unwrap_or(FPE_FLTRES)
}
