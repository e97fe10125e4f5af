//! Turns the world's `EAGAIN` into a call that blocks, times out and is interrupted as on Linux.

use std::rc::Rc;
use std::time::Duration;

use super::OpenFile;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::scheduler::Wake;
use crate::task::Task;
use crate::wait;

/// The bounds of the pause between attempts at something that cannot be polled.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// How one attempt at a call went.
pub enum Attempt {
    Done(u64),
    /// The call needs `events` on `file`. If it cannot wait, it returns `done` unless that is 0.
    Unready {
        file: Rc<OpenFile>,
        events: i16,
        done: u64,
    },
    /// The call needs something that cannot be polled, such as a lock.
    Busy,
}

impl Attempt {
    pub fn unready(file: &Rc<OpenFile>, events: i16, done: usize) -> Self {
        Self::Unready { file: Rc::clone(file), events, done: done as u64 }
    }

    /// An error is the call's answer only if nothing was done before it.
    pub fn failed(error: impl Into<SysError>, done: usize) -> SysResult<Self> {
        match error.into() {
            SysError::Guest(_) if done != 0 => Ok(Self::Done(done as u64)),
            error => Err(error),
        }
    }
}

/// What a call does when its file is not ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocking {
    /// It fails with `EAGAIN`.
    Never,
    /// It waits, unless the file has `O_NONBLOCK`.
    AsFile,
    /// As [`Self::AsFile`], but a timeout is `EINPROGRESS`.
    Connecting,
}

impl Blocking {
    pub fn unless(dont_wait: bool) -> Self {
        if dont_wait { Self::Never } else { Self::AsFile }
    }
}

/// Repeats `attempt` until it is done, blocking the thread in between.
pub fn retry_blocking(
    task: &mut Task,
    blocking: Blocking,
    attempt: impl FnMut(&mut Task) -> SysResult<Attempt> + 'static,
) -> SysResult {
    Call { attempt, blocking, timeout: None, pause: SHORTEST_PAUSE, done: 0 }.go_on(task, None)
}

struct Call<F> {
    attempt: F,
    blocking: Blocking,
    timeout: Option<Timeout>,
    pause: Duration,
    done: u64,
}

#[derive(Clone, Copy)]
struct Timeout {
    deadline: Duration,
    answer: Result<u64, Errno>,
}

impl<F: FnMut(&mut Task) -> SysResult<Attempt> + 'static> Call<F> {
    fn go_on(mut self, task: &mut Task, wake: Option<Wake>) -> SysResult {
        let (awaited, done) = match (self.attempt)(task)? {
            Attempt::Done(value) => return Ok(value),
            Attempt::Unready { file, events, done } => (Some((file, events)), done),
            Attempt::Busy => (None, 0),
        };
        let give_up = |answer: Result<u64, Errno>| Ok(if done == 0 { answer? } else { done });
        if let (None, Some((file, events))) = (wake, &awaited) {
            if self.blocking == Blocking::Never || file.is_nonblocking() {
                return give_up(Err(Errno::EAGAIN));
            }
            self.timeout = timeout_of(task, file, *events, self.blocking);
        }
        if wake == Some(Wake::Interrupted) {
            // signal(7): a socket with a timeout never restarts.
            let timed_socket = self.timeout.is_some_and(|timeout| timeout.answer.is_err());
            return give_up(Err(if timed_socket { Errno::EINTR } else { Errno::ERESTARTSYS }));
        }
        if let Some(timeout) = self.timeout.filter(|timeout| timeout.deadline <= task.kernel.now())
        {
            return give_up(timeout.answer);
        }

        let mut interests = Vec::from_iter(awaited.iter().map(|(file, on)| file.interest(*on)));
        if wake.is_some() && done == self.done {
            // Some files poll as ready and still refuse, as when a datagram's receiver is full.
            task.world().wait(&mut interests, Some(Duration::ZERO));
            interests.retain(|interest| interest.ready == 0);
        }
        self.done = done;
        let mut deadline = self.timeout.map(|timeout| timeout.deadline);
        if interests.is_empty() {
            let again = task.kernel.now() + self.pause;
            deadline = Some(deadline.map_or(again, |deadline| deadline.min(again)));
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        wait::block(interests, deadline, move |task, wake| {
            drop(awaited);
            self.go_on(task, Some(wake))
        })
    }
}

/// The time limit that the file itself puts on a wait for `events`.
fn timeout_of(task: &Task, file: &OpenFile, events: i16, blocking: Blocking) -> Option<Timeout> {
    let (limit, answer) = file.ops().wait_limit(task, file, events)?;
    let answer = answer
        .map_err(|errno| if blocking == Blocking::Connecting { Errno::EINPROGRESS } else { errno });
    Some(Timeout { deadline: task.kernel.now().checked_add(limit)?, answer })
}
