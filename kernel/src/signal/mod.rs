//! Signals: what each process and thread knows about them.
//!
//! Sending a signal only queues it, and gives a turn to threads that might take it. A thread acts on
//! its signals just before it runs. One sent to a process goes to the main thread unless that blocks it.

mod deliver;
mod fault;
pub mod file;
mod frame;
mod info;
pub mod job;
mod number;
mod outside;
mod pending;
pub mod pipe;
mod send;
mod stack;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use hindsight_abi::fast_path::Actions;
use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::info::SigInfo;
use self::number::DefaultAction;
pub use self::number::{SigSet, Signal, signal_name};
use self::pending::Pending;
pub use self::stack::AltStack;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: SigSet,
}

impl Action {
    const DEFAULT: u64 = 0;
    const IGNORE: u64 = 1;
    const SA_RESTORER: i32 = 0x0400_0000;

    pub fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag.cast_unsigned()) != 0
    }

    pub fn is_handler(&self) -> bool {
        self.handler > Self::IGNORE
    }

    pub fn is_ignore(&self) -> bool {
        self.handler == Self::IGNORE
    }
}

pub struct ProcessSignals {
    /// Shared with the processes that `CLONE_SIGHAND` made.
    actions: Rc<RefCell<[Action; 64]>>,
    pub pending: Pending,
}

impl ProcessSignals {
    pub fn new(ignored: SigSet) -> Self {
        let actions = Rc::new(RefCell::new([Action::default(); 64]));
        let mut signals = Self { actions, pending: Pending::default() };
        for signal in ignored.blockable().iter() {
            signals.action_mut(signal).handler = Action::IGNORE;
        }
        signals
    }

    pub fn for_child(&self, share_actions: bool) -> Self {
        let mut actions = Rc::clone(&self.actions);
        if !share_actions {
            Rc::make_mut(&mut actions);
        }
        Self { actions, pending: Pending::default() }
    }

    pub fn shares_actions(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.actions, &other.actions)
    }

    pub fn action(&self, signal: Signal) -> Action {
        self.actions.borrow()[signal.index()]
    }

    /// All of them, unless another process has them too.
    pub fn own_actions(&self) -> Option<Box<Actions<u64>>> {
        (Rc::strong_count(&self.actions) == 1)
            .then(|| Box::new(zerocopy::transmute!(*self.actions.borrow())))
    }

    /// One of those has been changed.
    pub fn set_action(&mut self, index: usize, words: [u64; 4]) {
        if SigSet::ALL.blockable().0 >> index & 1 != 0 {
            self.actions.borrow_mut()[index] = zerocopy::transmute!(words);
        }
    }

    pub fn action_mut(&mut self, signal: Signal) -> RefMut<'_, Action> {
        RefMut::map(self.actions.borrow_mut(), |actions| &mut actions[signal.index()])
    }

    /// The signals whose action passes `test`.
    pub fn select(&self, test: impl Fn(&Action) -> bool) -> SigSet {
        SigSet::ALL.iter().filter(|&signal| test(&self.action(signal))).collect()
    }

    /// Whether taking the signal would have no effect.
    pub fn ignores(&self, signal: Signal) -> bool {
        let action = self.action(signal);
        action.is_ignore()
            || action.handler == Action::DEFAULT && signal.default_action() == DefaultAction::Ignore
    }

    /// The signals that would end the process.
    fn fatal(&self) -> SigSet {
        let defaults = self.select(|action| action.handler == Action::DEFAULT).iter();
        defaults.filter(|signal| signal.default_action() == DefaultAction::Terminate).collect()
    }

    /// Handlers do not survive exec; ignored and pending signals do.
    pub fn reset_handlers(&mut self) {
        self.actions = Self::new(self.select(Action::is_ignore)).actions;
    }
}

#[derive(Default)]
pub struct ThreadSignals {
    pub mask: SigSet,
    /// The mask to go back to after a call, such as `sigsuspend`, that replaces it for a while.
    saved_mask: Option<SigSet>,
    /// What it waits for in `sigtimedwait`.
    pub awaited: SigSet,
    pub pending: Pending,
    pub stack: AltStack,
    trap: Trap,
    /// It has not run since a handler returned.
    pub just_returned: bool,
    /// Its last slice has ended with `rt_sigaction`.
    pub sets_actions: bool,
}

impl ThreadSignals {
    pub fn new(mask: SigSet) -> Self {
        Self { mask: mask.blockable(), ..Self::default() }
    }

    /// The mask that it has once its system call has returned.
    pub fn lasting_mask(&self) -> SigSet {
        self.saved_mask.unwrap_or(self.mask)
    }
}

/// The thread's last exception, which every signal frame shows.
#[derive(Clone, Copy, Default)]
struct Trap {
    number: u64,
    error_code: u64,
    /// The address of the last page fault.
    cr2: u64,
}

/// Whom a signal is sent to.
#[derive(Clone, Copy)]
pub enum Target {
    Process(Pid),
    Thread(Pid),
}

impl Target {
    pub fn id(self) -> Pid {
        let (Self::Process(id) | Self::Thread(id)) = self;
        id
    }
}

/// The signal that a thread takes next.
#[derive(Clone, Copy)]
pub enum Next {
    /// It has a handler or goes to a tracer, and so interrupts a blocked call.
    Handled(Signal),
    /// It is ignored, stops the process or kills it.
    Unhandled(Signal),
}

impl Next {
    pub fn signal(self) -> Signal {
        let (Self::Handled(signal) | Self::Unhandled(signal)) = self;
        signal
    }
}
