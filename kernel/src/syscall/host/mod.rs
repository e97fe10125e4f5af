//! System calls that a real process makes itself, when they have come to the kernel.
//!
//! A row's `host(…)` gives the call's [`Shape`]. With one, the runtime makes the call without the kernel
//! where it can. Otherwise the kernel has the process make it by the same shape, unless it touches something
//! that is modelled: then the row's handler runs, as in a simulation. A row that needs more has a function
//! of its own, in one of this module's files.

mod call;
pub mod descriptors;
pub mod identity;
pub mod ipc;
pub mod landlock;
pub mod namespaces;
pub mod net;
mod outputs;
pub mod paths;
mod planner;
pub mod polls;

use hindsight_abi::call::{Arg, Outcome, Shape, Wait, int};
use hindsight_vmm::{BegunCall, RawSyscall, ShapeRow};

pub use self::call::HostCall;
use super::{FAMILIES, emulate, row};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

/// The names that shapes are written with.
pub mod words {
    pub use hindsight_abi::call::Arg::*;
    pub use hindsight_abi::call::Follow::{ByDefault, OnRequest};
    pub use hindsight_abi::call::Len::*;
    pub use hindsight_abi::call::Outcome::{Descriptor, Opened, Pair};
    pub use hindsight_abi::call::Wait::{Input, Often, Output, Poll, Rarely};
    use hindsight_abi::call::{Arg, Follow};

    pub use super::{Host, descriptors, identity, ipc, landlock, namespaces, net, paths, polls};

    /// A path whose last link is followed, and one whose last link is itself what is meant.
    pub const PATH: Arg = Path(Follow::Always);
    pub const LINK: Arg = Path(Follow::Never);

    /// An `fd_set`.
    pub const SET: Arg = InOut(Set);

    pub const fn of(args: &[Arg]) -> Host {
        Host::of(args)
    }
}

type SlowPath = fn(&mut Task, RawSyscall) -> SysResult;

/// How a real process makes one system call.
#[derive(Clone, Copy)]
pub struct Host {
    shapes: Shapes,
    slow_path: Option<SlowPath>,
}

#[derive(Clone, Copy)]
enum Shapes {
    One(Shape),
    /// The argument that chooses, and the shape for each of its values.
    Several(u8, &'static [(i32, Shape)]),
}

impl Host {
    /// It does not: the row's handler answers.
    pub const NEVER: Self = Self::by(0, &[]);

    pub const fn of(args: &[Arg]) -> Self {
        Self { shapes: Shapes::One(Shape::of(args)), slow_path: None }
    }

    pub const fn by(selector: u8, shapes: &'static [(i32, Shape)]) -> Self {
        Self { shapes: Shapes::Several(selector, shapes), slow_path: None }
    }

    /// The kernel sees every such call, and gives it to this function.
    pub const fn always(slow_path: SlowPath) -> Self {
        Self::NEVER.or(slow_path)
    }

    /// Such a call that comes to the kernel goes to this function.
    pub const fn or(self, slow_path: SlowPath) -> Self {
        Self { slow_path: Some(slow_path), ..self }
    }

    pub const fn waiting(mut self, wait: Wait) -> Self {
        if let Shapes::One(shape) = &mut self.shapes {
            shape.wait = wait;
        }
        self
    }

    pub const fn giving(mut self, outcome: Outcome) -> Self {
        if let Shapes::One(shape) = &mut self.shapes {
            shape.outcome = outcome;
        }
        self
    }
}

/// The shape that the call's row gives it.
pub(super) fn shape_of(call: RawSyscall) -> Option<Shape> {
    match row(call.number)?.host.shapes {
        Shapes::One(shape) => Some(shape),
        Shapes::Several(selector, shapes) => {
            let value = int(call.args[usize::from(selector)]);
            shapes.iter().find(|it| it.0 == value).map(|it| it.1)
        }
    }
}

/// What the fast path may do.
pub fn shape_rows() -> impl Iterator<Item = ShapeRow> {
    FAMILIES.iter().copied().flatten().map(|row| {
        let (selector, shapes) = match row.host.shapes {
            Shapes::One(shape) => (None, vec![(0, shape)]),
            Shapes::Several(selector, shapes) => (
                Some(selector),
                shapes.iter().map(|&(value, shape)| (value.cast_unsigned(), shape)).collect(),
            ),
        };
        ShapeRow { number: row.number as usize, selector, shapes }
    })
}

pub fn dispatch(task: &mut Task, call: RawSyscall) -> SysResult {
    row(call.number).and_then(|row| row.host.slow_path).unwrap_or(by_row)(task, call)
}

/// Makes the call as its row's shape says, if it has one.
fn by_row(task: &mut Task, call: RawSyscall) -> SysResult {
    match shape_of(call) {
        Some(shape) => forward(task, call, shape),
        None => emulate(task, call),
    }
}

/// Has the process make the call, unless it uses a file in a way that the kernel models.
fn forward(task: &mut Task, call: RawSyscall, shape: Shape) -> SysResult {
    for (&arg, value) in shape.args.iter().zip(call.args) {
        let file = task.files().table.get_any(int(value)).ok();
        let is_modelled = match arg {
            Arg::Fd => file.is_some_and(|file| file.proc_path().is_some()),
            Arg::Source => file.is_some(),
            Arg::Sink => file.is_some() || descriptors::is_mapped(task, value)?,
            _ => false,
        };
        if is_modelled {
            return emulate(task, call);
        }
    }
    HostCall::new(task, call, shape).make(task)
}

/// Finishes a call that the fast path has begun.
pub fn finish(task: &mut Task, call: RawSyscall, begun: BegunCall) -> SysResult {
    HostCall::new(task, call, shape_of(call).ok_or(Errno::ENOSYS)?).take_over(task, begun)
}
