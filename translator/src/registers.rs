//! The integer registers of a guest thread.

use iced_x86::Register;

/// Bits of `rflags`.
pub mod flags {
    pub const CARRY: u64 = 1;
    pub const ZERO: u64 = 1 << 6;
    pub const TRAP: u64 = 1 << 8;
    pub const DIRECTION: u64 = 1 << 10;
    /// CF, PF, AF, ZF, SF and OF.
    pub const ARITHMETIC: u64 = 0x8d5;
    /// Bit 1 and IF, which user code always sees set.
    pub const FIXED: u64 = 0x202;
    /// The flags that live in the processor while the guest runs.
    pub const REAL: u64 = ARITHMETIC | DIRECTION;
    /// TF, NT, AC and ID. The guest can set them, but they would upset our own code in the processor.
    pub const VIRTUAL: u64 = TRAP | 1 << 14 | 1 << 18 | 1 << 21;

    /// What `rflags` holds after user code has tried to set it to `value`.
    pub fn settable(value: u64) -> u64 {
        value & (REAL | VIRTUAL) | FIXED
    }
}

macro_rules! registers {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Registers {
            $(pub $name: u64,)*
        }

        impl Registers {
            /// The general registers in the order of their encoding, then `rip`, `rflags`, `fs_base`
            /// and `gs_base`.
            pub fn to_array(&self) -> [u64; 20] {
                [$(self.$name),*]
            }

            pub fn from_array([$($name),*]: [u64; 20]) -> Self {
                Self { $($name),* }
            }
        }
    };
}

registers!(rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15 rip rflags fs_base gs_base);

impl Registers {
    pub fn initial() -> Self {
        Self { rflags: flags::FIXED, ..Self::default() }
    }

    /// Sets the register at `index` of [`Self::to_array`].
    pub fn set_index(&mut self, index: usize, value: u64) {
        let mut all = self.to_array();
        all[index] = value;
        *self = Self::from_array(all);
    }

    /// Leaves `rip`, `rcx` and `r11` as a `syscall` instruction that ends at `next` does.
    pub fn pass_syscall(&mut self, next: u64) {
        (self.rip, self.rcx, self.r11) = (next, next, self.rflags);
    }

    /// The value of a general register, or the base of a segment.
    pub(crate) fn get(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.fs_base),
            Register::GS => Some(self.gs_base),
            Register::CS | Register::DS | Register::ES | Register::SS => Some(0),
            _ if register.is_gpr() => {
                let full = self.to_array()[register.full_register().number()];
                Some(full & low_bytes(register.size()))
            }
            _ => None,
        }
    }

    /// Writes a general register of 16, 32 or 64 bits as an instruction would.
    pub(crate) fn set(&mut self, register: Register, value: u64) {
        let index = register.full_register().number();
        let kept = if register.size() == 2 { self.to_array()[index] & !0xffff } else { 0 };
        self.set_index(index, kept | value & low_bytes(register.size()));
    }
}

/// A mask of the lowest `count` bytes, from 1 to 8.
pub(crate) fn low_bytes(count: usize) -> u64 {
    u64::MAX >> (64 - 8 * count)
}
