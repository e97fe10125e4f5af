//! The guest program behind `--kernel`. It runs twice.
//!
//! As the **launcher** it is the recording's first process. It boots User-Mode Linux with a copy of
//! itself as **init**, which runs the user's program. A [channel] between the two carries that program's
//! streams, signals and status, so that to everything else the launcher looks like the program.
//!
//! Its arguments are the kernel's file, the kernel's further arguments, `--`, the program's file, and the
//! program's arguments. It has no C library, as init starts before there is a file system.

#![no_std]
#![no_main]
#![allow(unsafe_code)] // assembly, system calls, and the strings that a process starts with

mod channel;
mod filter;
mod init;
mod initramfs;
mod launcher;
mod linux;
mod root;
mod strings;
mod verdicts;

use core::arch::global_asm;

use linux::{Failure, Fd};
use strings::Strings;

global_asm!(include_str!("entry.s"), start = sym start);

/// The status with which Hindsight says that it has failed itself.
const FAILED: u8 = 125;

unsafe extern "C" fn start(stack: *const usize) -> ! {
    // SAFETY: Linux has put a count there, and then two lists of strings.
    let (arguments, environment) = unsafe {
        (Strings::at(stack.add(1).cast()), Strings::at(stack.add(2 + stack.read()).cast()))
    };
    let Err(failure) = match arguments.iter().next() == Some(initramfs::INIT) {
        true => init::run(),
        false => launcher::run(arguments, environment),
    };
    give_up(failure, FAILED)
}

fn give_up(failure: Failure, status: u8) -> ! {
    let _ = Fd::STDERR.write_all(failure.line().as_bytes());
    linux::exit(status)
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: it only raises an exception.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
