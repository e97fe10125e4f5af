//! The `syscalls!` macro, and the decoding of registers into a handler's typed arguments.

use hindsight_vmm::{Pid, UserAddr};
use syscalls::Sysno;

use crate::error::SysResult;
use crate::syscall::class::Class;
use crate::syscall::host::Host;
use crate::task::Task;
use crate::user::UserPtr;

/// All that is declared about one system call.
pub struct Row {
    pub number: Sysno,
    pub arguments: usize,
    pub class: Class,
    pub host: Host,
    pub handler: fn(&mut Task, [u64; 6]) -> SysResult,
    /// How the call falls short of Linux's.
    pub partial: Option<&'static str>,
}

/// Declares the module's `CALLS`, from rows of the form
/// `name => handler, class(Waits), host(of(&[Fd])), partial("how");`. The [`Class`] is `Plain` unless one is
/// given, a call with no [`Host`] is always the handler's, and one that is complete has no `partial`.
macro_rules! syscalls {
    (@class) => { Plain };
    (@class $class:expr) => { $class };
    (@host) => { Host::NEVER };
    (@host $host:expr) => { $host };
    (@partial) => { None };
    (@partial $how:literal) => { Some($how) };
    ($($name:ident => $handler:path $(, class($class:expr))? $(, host($host:expr))? $(, partial($how:literal))?;)*) => {
        pub const CALLS: &[$crate::syscall::table::Row] = &[$(
            $crate::syscall::table::Row {
                number: ::syscalls::Sysno::$name,
                arguments: $crate::syscall::table::arguments_of(&$handler),
                class: {
                    #[allow(unused_imports)]
                    use $crate::syscall::class::{Class::*, Payload::*};
                    syscalls!(@class $($class)?)
                },
                host: {
                    use $crate::syscall::host::words::*;
                    syscalls!(@host $($host)?)
                },
                handler: |task, args| $crate::syscall::table::Handler::call(&$handler, task, args),
                partial: syscalls!(@partial $($how)?),
            },
        )*];
    };
}

/// A type that an argument register can be read as. As in Linux, surplus high bits are ignored.
pub trait Argument {
    fn decode(register: u64) -> Self;
}

macro_rules! integer_arguments {
    ($($integer:ty),*) => {$(
        impl Argument for $integer {
            fn decode(register: u64) -> Self {
                let bytes = register.to_le_bytes();
                Self::from_le_bytes(std::array::from_fn(|index| bytes[index]))
            }
        }
    )*};
}

integer_arguments!(u8, u16, u32, i32, u64, i64, usize);

impl Argument for UserAddr {
    fn decode(register: u64) -> Self {
        Self(register)
    }
}

impl Argument for Pid {
    fn decode(register: u64) -> Self {
        Self(i32::decode(register))
    }
}

impl<T> Argument for UserPtr<T> {
    fn decode(register: u64) -> Self {
        Self::new(UserAddr(register))
    }
}

/// A function of a task and up to six [`Argument`]s.
pub trait Handler<Arguments> {
    const ARGUMENTS: usize;

    fn call(&self, task: &mut Task, registers: [u64; 6]) -> SysResult;
}

pub const fn arguments_of<Arguments, H: Handler<Arguments>>(_: &H) -> usize {
    H::ARGUMENTS
}

macro_rules! handler {
    ($count:literal $(, $type:ident $register:ident)*) => {
        impl<H, $($type: Argument),*> Handler<($($type,)*)> for H
        where
            H: Fn(&mut Task, $($type),*) -> SysResult,
        {
            const ARGUMENTS: usize = $count;

            fn call(&self, task: &mut Task, [$($register,)* ..]: [u64; 6]) -> SysResult {
                self(task, $($type::decode($register)),*)
            }
        }
    };
}

handler!(0);
handler!(1, A a);
handler!(2, A a, B b);
handler!(3, A a, B b, C c);
handler!(4, A a, B b, C c, D d);
handler!(5, A a, B b, C c, D d, E e);
handler!(6, A a, B b, C c, D d, E e, F f);
