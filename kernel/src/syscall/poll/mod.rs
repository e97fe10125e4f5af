//! Waiting for several descriptors at once. A signal always ends these calls with `EINTR`.

pub mod epoll;
pub mod list;
pub mod select;

use std::rc::Rc;
use std::time::Duration;

use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::scheduler::Wake;
use crate::task::Task;
use crate::time::{Timespec, Timeval};
use crate::user::UserPtr;
use crate::wait;
use crate::world::Interest;

/// When a call gives up, and where it reports the time that was left.
#[derive(Clone, Copy)]
struct Timeout {
    deadline: Option<Duration>,
    report: Report,
}

#[derive(Clone, Copy)]
enum Report {
    Nowhere,
    Timespec(UserPtr<Timespec>),
    Timeval(UserPtr<Timeval>),
}

impl Timeout {
    fn after(task: &Task, limit: Option<Duration>, report: Report) -> Self {
        match limit {
            Some(Duration::ZERO) => Self { deadline: limit, report: Report::Nowhere },
            _ => Self {
                deadline: limit.and_then(|limit| task.kernel.now().checked_add(limit)),
                report,
            },
        }
    }

    /// A negative number is no limit.
    fn from_millis(task: &Task, millis: i32) -> Self {
        Self::after(task, u64::try_from(millis).ok().map(Duration::from_millis), Report::Nowhere)
    }

    fn from_timespec(task: &mut Task, pointer: UserPtr<Timespec>) -> SysResult<Self> {
        let limit = task.read_optional(pointer)?.map(|limit| limit.to_duration()).transpose()?;
        Ok(Self::after(task, limit, Report::Timespec(pointer)))
    }

    fn left(self, task: &Task) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_sub(task.kernel.now()))
    }

    fn report(self, task: &mut Task) -> SysResult<()> {
        let result = match (self.report, self.deadline) {
            (Report::Nowhere, _) | (_, None) => Ok(()),
            (Report::Timespec(out), _) => {
                task.write(out, &self.left(task).unwrap_or_default().into())
            }
            (Report::Timeval(out), _) => {
                task.write(out, &self.left(task).unwrap_or_default().into())
            }
        };
        // Linux lets the timeout lie in read-only memory.
        result.or_else(|error| if let SysError::Guest(_) = error { Ok(()) } else { Err(error) })
    }
}

/// The files that a call waits for, which stay open while it does.
#[derive(Default)]
struct Watched {
    files: Vec<Rc<OpenFile>>,
    interests: Vec<Interest>,
}

impl Watched {
    fn add(&mut self, file: Rc<OpenFile>, events: i16) {
        self.interests.push(file.interest(events));
        self.files.push(file);
    }

    fn look(&mut self, task: &Task) {
        task.world().wait(&mut self.interests, Some(Duration::ZERO));
    }
}

/// One of these calls, between two looks at its descriptors.
trait PollCall: 'static {
    /// Whether a signal fails the call even if it has no time left to wait.
    const ALWAYS_INTERRUPTIBLE: bool = true;

    /// Gives the number of descriptors that are ready, or what to wait for if none is.
    fn poll(&mut self, task: &mut Task) -> SysResult<Result<usize, Watched>>;

    /// Stores the outcome of the last look. Not called if a signal ends the wait.
    fn store(&mut self, _task: &mut Task) -> SysResult<()> {
        Ok(())
    }
}

fn wait_for<Q: PollCall>(
    task: &mut Task,
    mut call: Q,
    timeout: Timeout,
    wake: Option<Wake>,
) -> SysResult {
    task.refresh_signal_files();
    let count = match call.poll(task)? {
        Ok(count) => count,
        Err(_)
            if wake == Some(Wake::Interrupted)
                || (Q::ALWAYS_INTERRUPTIBLE && task.is_interrupted()) =>
        {
            timeout.report(task)?;
            return Err(Errno::EINTR.into());
        }
        Err(_) if timeout.left(task) == Some(Duration::ZERO) => 0,
        Err(Watched { files, interests }) => {
            return wait::block(interests, timeout.deadline, move |task, wake| {
                drop(files);
                wait_for(task, call, timeout, Some(wake))
            });
        }
    };
    call.store(task)?;
    timeout.report(task)?;
    Ok(count as u64)
}
