//! One call of the host's, from its arguments to its result.
//!
//! The host's process handles every signal, so any that it gets cuts its call short: even one that the guest
//! ignores, and ours. Unless the guest has a handler to run, the call then goes on where it was.

use std::time::Duration;

use hindsight_abi::call::{Arg, Blocking, NOT_BEGUN, Output, Plan, RESTARTABLE, Shape, Wait};
use hindsight_abi::call::{Outcome, int, is_doubtful_open, is_error, plan};
use hindsight_abi::fast_path::FileKind;
use hindsight_vmm::{BegunCall, CallEnd, RawSyscall, UserAddr};
use syscalls::Sysno;
use zerocopy::IntoBytes;

use super::paths::{self, Paths};
use super::planner::Planner;
use super::{descriptors, outputs};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::scheduler::Wake;
use crate::syscall::emulate;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;
use crate::wait;

/// A descriptor that is never open.
const NOT_OPEN: u64 = i32::MAX as u64;

type Then = Box<dyn FnOnce(&mut Task, u64) -> SysResult>;

pub struct HostCall {
    pub(super) call: RawSyscall,
    pub(super) shape: Shape,
    pub(super) paths: Paths,
    /// When the guest made it, on the monotonic clock.
    started: Duration,
    /// The bytes that earlier attempts have moved.
    done: u64,
    /// When its socket's timeout ends it. Linux would count that afresh for each attempt.
    deadline: Option<Duration>,
    then: Option<Then>,
}

/// What the host has been given.
struct Attempt {
    plan: Plan,
    outputs: Vec<Output>,
    /// Its buffers are shorter than the guest's.
    is_capped: bool,
    is_fast: bool,
}

fn answer(result: u64) -> SysResult {
    Errno::of_result(result).map_or(Ok(result), |errno| Err(errno.into()))
}

impl HostCall {
    pub fn new(task: &Task, call: RawSyscall, shape: Shape) -> Self {
        Self {
            call,
            shape,
            paths: Paths::default(),
            started: task.kernel.now(),
            done: 0,
            deadline: None,
            then: None,
        }
    }

    /// If the call succeeds, this gets its result once its outputs are in guest memory.
    pub fn then(self, then: impl FnOnce(&mut Task, u64) -> SysResult + 'static) -> Self {
        Self { then: Some(Box::new(then)), ..self }
    }

    /// The host makes it even if a path leads to what the kernel makes up, on its own entry of that name.
    pub fn past_the_model(mut self) -> Self {
        self.paths.is_past_model = true;
        self
    }

    /// The host finds these bytes, and a NUL, in place of an argument.
    pub fn with_bytes(mut self, index: usize, bytes: Vec<u8>) -> Self {
        self.paths.given.push((index, bytes));
        self
    }

    pub fn make(self, task: &mut Task) -> SysResult {
        if let Some(index) = self.shape.position(Arg::Mask) {
            let args = self.call.args;
            let [mask, len] = match self.call.number == Sysno::pselect6 as u64 {
                true => {
                    task.read_optional(UserPtr::new(UserAddr(args[index])))?.unwrap_or_default()
                }
                false => [args[index], args[index + 1]],
            };
            task.mask_signals_during_call(
                UserPtr::new(UserAddr(mask)),
                len.try_into().unwrap_or(0),
            )?;
        }
        self.go_on(task, None)
    }

    pub fn take_over(
        mut self,
        task: &mut Task,
        BegunCall { plan, outputs, age }: BegunCall,
    ) -> SysResult {
        self.started = self.started.saturating_sub(age);
        let attempt = Attempt { plan, outputs, is_capped: false, is_fast: true };
        // A signal for a signalfd may have come while the fast path was in the call.
        let has_news = self.shape.wait == Wait::Poll && !task.are_signal_files_fresh();
        match has_news || task.kernel.machine.has_call_ended(task.id) {
            true => self.end(task, attempt),
            false => self.wait(task, attempt),
        }
    }

    fn wait(self, task: &mut Task, attempt: Attempt) -> SysResult {
        task.thread_mut().polls_host = self.shape.wait == Wait::Poll;
        wait::block(Vec::new(), self.deadline, move |task, _: Wake| {
            task.thread_mut().polls_host = false;
            self.end(task, attempt)
        })
    }

    fn end(self, task: &mut Task, attempt: Attempt) -> SysResult {
        let end = task.host()?.finish_call()?;
        if self.shape.wait == Wait::Poll && end.result != 0 && !is_error(end.result) {
            task.note_poll_woken(self.started);
        }
        self.go_on(task, Some((attempt, end)))
    }

    /// Makes attempts until one settles the call or has to wait.
    fn go_on(mut self, task: &mut Task, mut ended: Option<(Attempt, CallEnd)>) -> SysResult {
        loop {
            if let Some((attempt, end)) = ended.take()
                && let Some(result) = self.judge(task, &attempt, end)?
            {
                return self.conclude(task, result);
            }
            if !self.paths.resolve(task, self.call, &self.shape)? {
                return emulate(task, self.call);
            }
            if let Some(result) = self.poll_once(task)? {
                return self.conclude(task, result);
            }
            let kind = self.kind(task)?;
            let attempt = self.prepare(task, kind.never_waits(), false)?;
            let blocking = if self.paths.truncates {
                Blocking::Pinned
            } else {
                Blocking::of(&self.shape, &attempt.plan, kind)
            };
            task.limit_call();
            match task.host()?.call(self.call.number, &attempt.plan.args, blocking)? {
                Some(end) => ended = Some((attempt, end)),
                None => return self.wait(task, attempt),
            }
        }
    }

    /// That of the descriptor that it reads or writes.
    fn kind(&self, task: &Task) -> SysResult<FileKind> {
        match self.shape.wait {
            Wait::Input | Wait::Output => descriptors::kind(task, self.call.args[0]),
            _ => Ok(FileKind::Other),
        }
    }

    /// A poll does not wait if its mask has let a signal through. And a signalfd is right only for the
    /// thread that has just refreshed it. Gives the result if the look settles the call.
    fn poll_once(&self, task: &mut Task) -> SysResult<Option<u64>> {
        if self.shape.wait != Wait::Poll
            || !task.is_interrupted() && task.kernel.signal_pipes.is_empty()
        {
            return Ok(None);
        }
        task.refresh_signal_files();
        let attempt = self.prepare(task, false, true)?;
        let end = task.host()?.call(self.call.number, &attempt.plan.args, Blocking::Pinned)?;
        let never_waits =
            self.shape.position(Arg::Millis).is_some_and(|index| int(self.call.args[index]) == 0);
        let is_epoll = self.shape.args[0] == Arg::Fd;
        Ok(match end.map_or(0, |end| end.result) {
            0 if is_epoll && never_waits => Some(0),
            0 => task.is_interrupted().then_some(Errno::EINTR.as_result()),
            result => Some(outputs::deliver(task, self.call, &attempt.outputs, result)?),
        })
    }

    fn prepare(&self, task: &mut Task, is_direct: bool, is_instant: bool) -> SysResult<Attempt> {
        let (mut args, elapsed) = (self.call.args, task.kernel.now().saturating_sub(self.started));
        // The memory may have come to be shadowed since the last attempt.
        if self.call.number == Sysno::futex as u64 {
            args[0] = task.hosts_futex(args[0])?;
        }
        let mut timeout = None;
        for (index, (&arg, value)) in self.shape.args.iter().zip(&mut args).enumerate() {
            let number = u32::try_from(int(*value)).ok();
            match (arg, number) {
                (Arg::Fd | Arg::Source | Arg::Sink | Arg::Dir, Some(fd))
                    if task.host()?.is_reserved(fd) =>
                {
                    *value = NOT_OPEN
                }
                (Arg::NewFd, Some(fd)) => task.host()?.make_room_for(fd.into())?,
                (Arg::Millis, _) if is_instant => *value = 0,
                (Arg::Millis, Some(millis)) => {
                    *value = u64::from(millis)
                        .saturating_sub(elapsed.as_millis().try_into().unwrap_or(u64::MAX))
                }
                (Arg::Timeout | Arg::Remaining, _) if is_instant => {
                    (*value, timeout) = (0, Some((index, Duration::ZERO)))
                }
                (Arg::Timeout, _) if *value != 0 => {
                    let whole =
                        task.read(UserPtr::<Timespec>::new(UserAddr(std::mem::take(value))))?;
                    timeout = Some((index, whole.to_duration()?.saturating_sub(elapsed)));
                }
                _ => {}
            }
        }
        loop {
            let mut planner = Planner::new(task)?;
            let mut plan = plan(&mut planner, &self.shape, args, self.done, is_direct)?;
            for (index, path) in &self.paths.replaced {
                plan.args[*index] = planner.store([&path[..], &[0]].concat());
            }
            self.paths.directory.inspect(|&(index, held)| plan.args[index] = held);
            if let Some((index, time)) = timeout {
                plan.args[index] = planner.store(Timespec::from(time).as_bytes().to_vec());
            }
            let is_capped = planner.is_capped;
            if let Some(outputs) = planner.finish()? {
                return Ok(Attempt { plan, outputs, is_capped, is_fast: false });
            }
        }
    }

    /// Takes in what an attempt has done, and gives the call's result unless it is to go on.
    fn judge(
        &mut self,
        task: &mut Task,
        attempt: &Attempt,
        end: CallEnd,
    ) -> SysResult<Option<u64>> {
        let result = outputs::deliver(task, self.call, &attempt.outputs, end.result)?;
        if attempt.is_fast && self.shape.outcome == Outcome::Opened && is_doubtful_open(result) {
            return Ok(None);
        }
        // The descriptor is closed even so.
        if self.call.number == Sysno::close as u64 && result != NOT_BEGUN {
            return Ok(Some(result));
        }
        let is_cut_short = [RESTARTABLE, NOT_BEGUN, Errno::EINTR.as_result()].contains(&result)
            && self.shape.wait != Wait::Never;
        let peeks = self
            .shape
            .position(Arg::MessageFlags)
            .is_some_and(|index| int(self.call.args[index]) & libc::MSG_PEEK != 0);
        let is_partial = (end.is_interrupted || attempt.is_capped)
            && (1..attempt.plan.whole_len).contains(&result)
            && self.shape.wait != Wait::Never
            && !self.kind(task)?.never_waits();
        if is_cut_short || is_partial {
            task.kernel.take_notices()?;
            if !task.is_interrupted() {
                self.done += if is_partial && !peeks { result } else { 0 };
                return self.result_if_overdue(task, result);
            }
        }
        Ok(Some(match result {
            _ if !is_error(result) => self.done + result,
            _ if self.done != 0 => self.done,
            NOT_BEGUN if self.shape.wait == Wait::Poll => Errno::EINTR.as_result(),
            _ => result,
        }))
    }

    /// An attempt has been cut short with this result. Only a socket with a timeout gives `EINTR` then.
    fn result_if_overdue(&mut self, task: &mut Task, result: u64) -> SysResult<Option<u64>> {
        let is_connect = self.call.number == Sysno::connect as u64;
        let option = match self.shape.wait {
            Wait::Input => libc::SO_RCVTIMEO,
            _ if is_connect || self.shape.wait == Wait::Output => libc::SO_SNDTIMEO,
            _ => return Ok(None),
        };
        if result == Errno::EINTR.as_result() && self.deadline.is_none() {
            let mut reply = [0_u64; 2];
            let (host, [level, option]) =
                (task.host()?, [libc::SOL_SOCKET, option].map(|it| it.cast_unsigned().into()));
            let arguments =
                |at| [self.call.args[0], level, option, at, host.put(&16_u32.to_ne_bytes())];
            let is_socket =
                host.ask(libc::SYS_getsockopt, arguments, reply.as_mut_bytes())?.is_ok();
            let timeout =
                Duration::from_secs(reply[0]).saturating_add(Duration::from_micros(reply[1]));
            self.deadline =
                self.started.checked_add(timeout).filter(|_| is_socket && !timeout.is_zero());
        }
        let error = if is_connect { Errno::EINPROGRESS } else { Errno::EAGAIN };
        let is_overdue = self.deadline.is_some_and(|deadline| task.kernel.now() >= deadline);
        Ok(is_overdue.then_some(if self.done == 0 { error.as_result() } else { self.done }))
    }

    fn conclude(mut self, task: &mut Task, result: u64) -> SysResult {
        if self.shape.wait == Wait::Input {
            task.note_input(result == Errno::EAGAIN.as_result());
        }
        task.host()?.trim_scratch()?;
        self.paths.let_go(task)?;
        let value = match descriptors::take_outcome(task, &mut self, answer(result)) {
            Ok(Some(value)) => value,
            Ok(None) => return self.go_on(task, None),
            Err(SysError::Guest(Errno::ENXIO))
                if paths::names_own_terminal(task, self.call, &self.shape)? =>
            {
                return emulate(task, self.call);
            }
            Err(error) => return Err(error),
        };
        self.then.map_or(Ok(value), |then| then(task, value))
    }
}
