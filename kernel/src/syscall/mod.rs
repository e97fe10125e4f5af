//! The system calls. Each family declares its own rows, and everything else derives from them.
//!
//! To add a call, write a handler that takes a [`Task`] and typed arguments, and give it a row in the
//! `syscalls!` table of its file. A new file also goes into `FAMILIES`. The handler learns of the outside
//! through `task.world()` and changes the guest through `task`, so replay needs nothing more. Then run
//! `UPDATE_DOCS=1 cargo test --test main compatibility::`.
//!
//! Fault injection goes by the row's [`Class`], so a call that reads, writes, waits or reads a clock needs one.
//! A call on files, sockets or anything else that Linux holds for a real process needs a shape too: see
//! [`host`]. Its handler then serves simulations, and asks `task.model()`, which `model-world/` implements.

#[macro_use]
pub mod table;

mod advice;
pub mod class;
mod clone;
mod credentials;
mod exec;
pub mod fs;
mod futex;
pub mod host;
mod identity;
mod io;
mod ipc;
mod keys;
mod kill;
pub mod legacy;
mod limits;
mod mm;
mod mount;
mod mremap;
mod net;
mod paging;
mod peer;
mod poll;
mod prctl;
pub mod ptrace;
mod sandbox;
mod sched;
mod signal;
mod system;
mod thread;
pub mod time;
mod timer;
mod wait;

use std::sync::LazyLock;

use hindsight_vmm::RawSyscall;
use syscalls::Sysno;

use self::table::Row;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::syscall::class::Class;
use crate::task::Task;

const FAMILIES: &[&[Row]] = &[
    advice::CALLS,
    clone::CALLS,
    credentials::CALLS,
    exec::CALLS,
    futex::CALLS,
    identity::CALLS,
    keys::CALLS,
    kill::CALLS,
    limits::CALLS,
    mm::CALLS,
    mount::CALLS,
    mremap::CALLS,
    paging::CALLS,
    peer::CALLS,
    prctl::CALLS,
    ptrace::CALLS,
    sandbox::CALLS,
    sched::CALLS,
    signal::CALLS,
    system::CALLS,
    thread::CALLS,
    time::CALLS,
    timer::CALLS,
    wait::CALLS,
    fs::attribute::CALLS,
    fs::directory::CALLS,
    fs::entry::CALLS,
    fs::metadata::CALLS,
    fs::open::CALLS,
    fs::resolve::CALLS,
    fs::status::CALLS,
    io::asynchronous::CALLS,
    io::control::CALLS,
    io::descriptor::CALLS,
    io::device::CALLS,
    io::lock::CALLS,
    io::read::CALLS,
    io::special::CALLS,
    io::sync::CALLS,
    io::transfer::CALLS,
    io::write::CALLS,
    ipc::messages::CALLS,
    ipc::named_queues::CALLS,
    ipc::segments::CALLS,
    ipc::semaphores::CALLS,
    net::connection::CALLS,
    net::option::CALLS,
    net::receive::CALLS,
    net::send::CALLS,
    poll::epoll::CALLS,
    poll::list::CALLS,
    poll::select::CALLS,
];

fn row(number: u64) -> Option<&'static Row> {
    static BY_NUMBER: LazyLock<Vec<Option<&Row>>> = LazyLock::new(|| {
        let mut rows = vec![None; Sysno::last() as usize + 1];
        for row in FAMILIES.iter().copied().flatten() {
            rows[row.number as usize] = Some(row);
        }
        rows
    });
    *BY_NUMBER.get(usize::try_from(number).ok()?)?
}

/// What `hindsight dump` needs to print a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyscallInfo {
    pub name: &'static str,
    pub arguments: usize,
    /// How the call falls short of Linux's, if it does.
    pub partial: Option<&'static str>,
}

/// Describes any system call that Linux has. One that Hindsight lacks shows all six registers.
pub fn describe_syscall(number: u64) -> Option<SyscallInfo> {
    let name = Sysno::new(usize::try_from(number).ok()?)?.name();
    Some(match row(number) {
        Some(row) => SyscallInfo { name, arguments: row.arguments, partial: row.partial },
        None => SyscallInfo { name, arguments: 6, partial: Some("absent") },
    })
}

/// What the arguments of a call mean, if its row says.
pub fn syscall_shape(number: u64, args: [u64; 6]) -> Option<hindsight_abi::call::Shape> {
    host::shape_of(RawSyscall { number, args })
}

/// A call that Hindsight lacks is [`Class::Plain`].
pub fn class_of(number: u64) -> Class {
    row(number).map_or(Class::Plain, |row| row.class)
}

pub fn dispatch(task: &mut Task, call: RawSyscall) -> SysResult {
    if task.is_real() { host::dispatch(task, call) } else { emulate(task, call) }
}

/// Answers the call with its row's handler.
fn emulate(task: &mut Task, call: RawSyscall) -> SysResult {
    if let Some(row) = row(call.number) {
        return (row.handler)(task, call.args);
    }
    let name = describe_syscall(call.number)
        .map_or_else(|| call.number.to_string(), |info| info.name.to_owned());
    task.notice(format!("system call {name} is not supported, and fails with ENOSYS"));
    Err(Errno::ENOSYS.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_call_is_declared_twice() {
        let mut seen = std::collections::BTreeSet::new();
        for row in FAMILIES.iter().copied().flatten() {
            assert!(seen.insert(row.number.name()), "{} has two rows", row.number.name());
        }
    }

    #[test]
    fn argument_counts_come_from_the_handlers() {
        let described = |number: Sysno| describe_syscall(number as u64).map(|info| info.arguments);
        assert_eq!(described(Sysno::getpid), Some(0));
        assert_eq!(described(Sysno::mmap), Some(6));
        assert_eq!(described(Sysno::kill), Some(2));
        assert_eq!(describe_syscall(u64::MAX), None);
    }
}
