//! From one machine frame to its caller, and what to try when no table describes the frame.

use gimli::{Register, X86_64};

use crate::cfi::{CallFrames, Unwound};

/// The DWARF number of each register, in the order of the x86 encoding.
pub(crate) const ENCODING_ORDER: [u16; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
/// The same in the order of `struct sigcontext`, where `rip` follows them.
const SIGCONTEXT_ORDER: [u16; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];
/// The offset of `uc_mcontext` in `ucontext_t`.
const SIGCONTEXT_OFFSET: u64 = 40;

/// `rt_sigreturn`, with its number loaded into `rax` or into `eax`.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];
/// Code before which the return address is on top of the stack: `ret`; `syscall` and `ret`; and
/// the prologue `push rbp`, with or without `endbr64`.
const FRAMELESS: [&[u8]; 4] =
    [b"\xc3", b"\x0f\x05\xc3", b"\x55\x48\x89\xe5", b"\xf3\x0f\x1e\xfa\x55"];

/// The program's memory.
pub(crate) struct Memory<'a>(pub &'a mut dyn FnMut(u64, &mut [u8]) -> bool);

impl Memory<'_> {
    pub fn number(&mut self, address: u64, len: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.0)(address, bytes.get_mut(..len)?).then(|| u64::from_le_bytes(bytes))
    }

    pub fn word(&mut self, address: u64) -> Option<u64> {
        self.number(address, 8)
    }

    fn is_readable(&mut self, address: u64) -> bool {
        self.number(address, 1).is_some()
    }

    fn holds(&mut self, address: u64, expected: &[u8]) -> bool {
        let mut bytes = vec![0; expected.len()];
        (self.0)(address, &mut bytes) && bytes == expected
    }
}

/// The registers of one frame, as far as they are known.
#[derive(Clone, Debug)]
pub(crate) struct Activation {
    pub pc: u64,
    /// The frame stopped before `pc`, rather than in a call that returns there.
    pub interrupted: bool,
    /// By DWARF number.
    pub gprs: [Option<u64>; 16],
}

impl Activation {
    pub fn innermost(gprs: [u64; 16], rip: u64) -> Self {
        let mut frame = Self { pc: rip, interrupted: true, gprs: [None; 16] };
        for (number, value) in ENCODING_ORDER.into_iter().zip(gprs) {
            frame.set(Register(number), Some(value));
        }
        frame
    }

    /// A frame that is waiting for a call to return.
    pub fn at(pc: u64, rsp: u64) -> Self {
        let mut frame = Self { pc, interrupted: false, gprs: [None; 16] };
        frame.set(X86_64::RSP, Some(rsp));
        frame
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        match register {
            X86_64::RA => Some(self.pc),
            Register(number) => *self.gprs.get(usize::from(number))?,
        }
    }

    pub fn set(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.gprs.get_mut(usize::from(register.0)) {
            *slot = value;
        }
    }

    /// An address inside the current instruction. After a call that never returns, `pc` may
    /// already belong to the next function.
    pub fn instruction(&self) -> u64 {
        if self.interrupted { self.pc } else { self.pc.wrapping_sub(1) }
    }

    /// Whether this is the code to which signal handlers return. Not every libc describes it.
    pub fn returns_from_signal(&self, memory: &mut Memory) -> bool {
        SIGNAL_RETURNS.iter().any(|code| memory.holds(self.pc, code))
    }

    /// The frame that the kernel saved under a signal handler. It may be on another stack.
    pub fn interrupted_by_signal(&self, memory: &mut Memory) -> Option<Self> {
        let context = self.get(X86_64::RSP)?.checked_add(SIGCONTEXT_OFFSET)?;
        let mut saved = |index: u64| memory.word(context.checked_add(8 * index)?);
        let mut frame = Self { pc: saved(16)?, interrupted: true, gprs: [None; 16] };
        for (index, number) in (0..).zip(SIGCONTEXT_ORDER) {
            frame.set(Register(number), saved(index));
        }
        Some(frame)
    }

    /// `cfi` is the table of the file that holds the code, and the code's address in that file.
    pub fn caller(&self, cfi: Option<(&CallFrames, u64)>, memory: &mut Memory) -> Option<Self> {
        let caller = match cfi.and_then(|(cfi, address)| cfi.unwind(address, self, memory)) {
            Some(Unwound::Caller(caller)) => *caller,
            Some(Unwound::Outermost) => return None,
            None if let Some(caller) = cfi.and_then(|_| crate::epilogue::caller(self, memory)) => {
                caller
            }
            None => self.guess_caller(memory).filter(|caller| memory.is_readable(caller.pc))?,
        };
        let moved = (caller.pc, caller.get(X86_64::RSP)) != (self.pc, self.get(X86_64::RSP));
        (caller.pc != 0 && moved).then_some(caller)
    }

    fn guess_caller(&self, memory: &mut Memory) -> Option<Self> {
        let rsp = self.get(X86_64::RSP)?;
        // A call through a bad pointer faults at its target, with only the return address pushed.
        let frameless = self.interrupted
            && (!memory.is_readable(self.pc)
                || FRAMELESS.iter().any(|code| memory.holds(self.pc, code)));
        if frameless {
            let mut caller = Self { pc: memory.word(rsp)?, interrupted: false, gprs: self.gprs };
            caller.set(X86_64::RSP, rsp.checked_add(8));
            return Some(caller);
        }
        // Each frame must lie above the last, which also ends a chain that loops.
        let rbp = self.get(X86_64::RBP).filter(|&rbp| rbp >= rsp && rbp % 8 == 0)?;
        let mut caller = Self::at(memory.word(rbp.checked_add(8)?)?, rbp.checked_add(16)?);
        caller.set(X86_64::RBP, memory.word(rbp));
        Some(caller)
    }
}
