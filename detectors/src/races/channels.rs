//! The order that system calls give: what is written to a descriptor comes before what reads it.
//!
//! Each pipe, socket pair and eventfd is a **channel**. All other sockets are one, as are all files that are opened by
//! name, and so are signals, System V objects and locks on files. To confuse two channels can only hide a race.

use std::cell::RefCell;
use std::rc::Rc;

use hindsight_abi::call::{Arg, Outcome, Shape, Wait, int, is_error};
use hindsight_vmm::{Pid, UserAddr};
use rustc_hash::FxHashMap;

use super::clock::{Clock, Slot};
use super::{Accessing, Races};

type Channel = Rc<RefCell<Clock>>;

#[derive(Default)]
pub struct Channels {
    tables: FxHashMap<Pid, FxHashMap<i32, Channel>>,
    files: Channel,
    sockets: Channel,
    /// The standard output and error of the first process, which no guest reads.
    console: Channel,
    /// Signals, System V objects and locks.
    other: Clock,
    /// What has been written to any channel, and to descriptors that came from outside or in a message.
    any: Clock,
    unknown: Clock,
}

/// A system call, and its shape if it has one.
#[derive(Clone, Copy)]
pub struct Syscall {
    pub number: i64,
    pub args: [u64; 6],
    pub shape: Option<Shape>,
}

impl Syscall {
    fn has(&self, kinds: &[Arg]) -> bool {
        self.shape.is_some_and(|shape| shape.args.iter().any(|arg| kinds.contains(arg)))
    }

    /// The descriptor that it writes to, or closes.
    fn sink(&self) -> Option<i32> {
        let is_sending = self.has(&[Arg::Sent, Arg::Gather, Arg::SentMessage, Arg::SentMessages]);
        match self.number {
            libc::SYS_splice | libc::SYS_copy_file_range => Some(int(self.args[2])),
            libc::SYS_close
            | libc::SYS_shutdown
            | libc::SYS_connect
            | libc::SYS_sendfile
            | libc::SYS_epoll_ctl => Some(int(self.args[0])),
            _ => is_sending.then(|| int(self.args[0])),
        }
    }

    fn is_receiving(&self) -> bool {
        self.has(&[Arg::Received, Arg::Scatter, Arg::ReceivedMessage, Arg::ReceivedMessages])
            || matches!(self.number, libc::SYS_accept | libc::SYS_accept4 | libc::SYS_splice)
    }

    /// Whether it sends and whether it receives on the channel of signals, System V objects and locks.
    fn other(&self) -> (bool, bool) {
        let is_lock = [libc::F_SETLK, libc::F_SETLKW, libc::F_OFD_SETLK, libc::F_OFD_SETLKW]
            .contains(&int(self.args[1]));
        match self.number {
            libc::SYS_semop | libc::SYS_semtimedop | libc::SYS_semctl | libc::SYS_flock => {
                (true, true)
            }
            libc::SYS_fcntl => (is_lock, is_lock),
            libc::SYS_kill
            | libc::SYS_tkill
            | libc::SYS_tgkill
            | libc::SYS_rt_sigqueueinfo
            | libc::SYS_rt_tgsigqueueinfo
            | libc::SYS_timer_settime
            | libc::SYS_msgsnd
            | libc::SYS_mq_timedsend => (true, false),
            libc::SYS_rt_sigtimedwait | libc::SYS_msgrcv | libc::SYS_mq_timedreceive => {
                (false, true)
            }
            _ => (false, false),
        }
    }
}

impl Races {
    /// The first process is its own parent.
    pub fn start_process(&mut self, pid: Pid, parent: Pid) {
        let Channels { tables, console, .. } = &mut self.channels;
        let first = || {
            [(0, Channel::default()), (1, console.clone()), (2, console.clone())]
                .into_iter()
                .collect()
        };
        let table =
            if pid == parent { first() } else { tables.get(&parent).cloned().unwrap_or_default() };
        tables.insert(pid, table);
    }

    /// Its end closes its descriptors, and signals its parent.
    pub fn end_process(&mut self, pid: Pid) {
        let (mut clock, channels) = (Clock::default(), &mut self.channels);
        for slot in 0..self.threads.all.len() {
            if self.threads.all[slot].pid == pid {
                self.threads.release(slot, self.threads.all[slot].latest, &mut clock);
            }
        }
        channels
            .tables
            .remove(&pid)
            .iter()
            .flatten()
            .for_each(|(_, channel)| channel.borrow_mut().join(&clock));
        channels.other.join(&clock);
        channels.any.join(&clock);
    }

    pub fn take_signal(&mut self, slot: Slot) {
        self.threads.acquire(slot, &self.channels.other);
    }

    pub fn enter_syscall(&mut self, slot: Slot, call: &Syscall, record: u64) {
        let (threads, Channels { tables, console, other, any, unknown, .. }) =
            (&mut self.threads, &mut self.channels);
        if call.other().0 {
            threads.release(slot, record, other);
        }
        let Some(descriptor) = call.sink() else { return };
        let table = tables.entry(threads.all[slot].pid).or_default();
        match table.get(&descriptor) {
            Some(channel) if Rc::ptr_eq(channel, console) => {}
            Some(channel) => [&mut channel.borrow_mut(), any]
                .into_iter()
                .for_each(|it| threads.release(slot, record, it)),
            None => [unknown, any].into_iter().for_each(|it| threads.release(slot, record, it)),
        }
        if call.number == libc::SYS_close {
            table.remove(&descriptor);
        }
    }

    pub fn leave_syscall(&mut self, by: &Accessing<'_>, call: &Syscall, result: u64) {
        if is_error(result) {
            return;
        }
        let (slot, descriptor) = (by.slot, int(call.args[0]));
        match call.number {
            libc::SYS_wait4 | libc::SYS_vfork | libc::SYS_clone | libc::SYS_clone3
                if result != 0 =>
            {
                let (pid, own) = (Pid(int(result)), self.threads.all[slot].pid);
                // A child of `vfork` has ended or has a new program by now. The C library forks by `clone`.
                let is_vfork = call.number == libc::SYS_vfork
                    || call.number == libc::SYS_clone3
                    || call.number == libc::SYS_clone && int(call.args[0]) & libc::CLONE_VFORK != 0;
                self.threads.acquire_all(slot, |it| {
                    it.pid == pid
                        && pid != own
                        && (is_vfork || call.number == libc::SYS_wait4 && it.has_ended)
                });
            }
            libc::SYS_waitid => {
                let own = self.threads.all[slot].pid;
                self.threads.acquire_all(slot, |it| it.has_ended && it.pid != own);
            }
            _ => {}
        }
        let (threads, Channels { tables, files, sockets, other, any, unknown, .. }) =
            (&mut self.threads, &mut self.channels);
        let table = tables.entry(threads.all[slot].pid).or_default();
        if call.other().1 {
            threads.acquire(slot, other);
        }
        match table.get(&descriptor) {
            Some(channel) if call.is_receiving() => {
                [&channel.borrow(), &*unknown].iter().for_each(|it| threads.acquire(slot, it))
            }
            // It may be a signalfd.
            None if call.is_receiving() => {
                [any, other].into_iter().for_each(|it| threads.acquire(slot, it))
            }
            _ if call.shape.is_some_and(|shape| shape.wait == Wait::Poll) && result != 0 => {
                threads.acquire(slot, any)
            }
            _ => {}
        }

        let is_copy = [libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&int(call.args[1]));
        let made = match call.number {
            libc::SYS_pipe | libc::SYS_pipe2 | libc::SYS_socketpair => {
                let (at, mut pair) = (
                    call.args[if call.number == libc::SYS_socketpair { 3 } else { 0 }],
                    [[0; 4]; 2],
                );
                let channel = Channel::default();
                if by.replay.read(by.space, UserAddr(at), pair.as_flattened_mut()).is_ok() {
                    table.extend(pair.map(|end| (i32::from_le_bytes(end), channel.clone())));
                }
                return;
            }
            libc::SYS_dup | libc::SYS_dup2 | libc::SYS_dup3 => table.get(&descriptor).cloned(),
            libc::SYS_fcntl if is_copy => table.get(&descriptor).cloned(),
            libc::SYS_eventfd | libc::SYS_eventfd2 => Some(Channel::default()),
            libc::SYS_socket | libc::SYS_accept | libc::SYS_accept4 => Some(sockets.clone()),
            libc::SYS_open | libc::SYS_openat | libc::SYS_creat => Some(files.clone()),
            _ if call.shape.is_some_and(|shape| shape.outcome != Outcome::Value) => None,
            _ => return,
        };
        match made {
            Some(channel) => table.insert(int(result), channel),
            None => table.remove(&int(result)),
        };
    }
}
