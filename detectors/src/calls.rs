//! A thread's calls, as the trace shows them.
//!
//! A frame is known by where its return address lies. So one that `longjmp` or an exception has left goes at the next call
//! or return above it.

use std::hash::{Hash, Hasher};

use hindsight_abi::trace::{Atomicity, Record};
use rustc_hash::FxHasher;

/// Handlers that never return leave their contexts behind.
const MOST_INTERRUPTED: usize = 32;
/// A guest that forges records could go deeper than any stack.
const MOST_FRAMES: usize = 1 << 22;

#[derive(Clone, Copy)]
pub struct Frame {
    slot: u64,
    /// That of the call.
    pub rip: u64,
    pub atomicity: Atomicity,
    /// It has gone through a pointer to a function.
    pub is_computed: bool,
}

/// How much of what happens in a call goes unchecked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    #[default]
    Checked,
    /// A function that the user has named, which may touch any part of the heap.
    Custom,
    /// A function of strings.
    Bytes,
    Allocator,
}

/// A call of a hooked function that has not returned.
#[derive(Clone)]
pub struct OpenCall {
    pub slot: u64,
    pub function: usize,
    pub operands: [u64; 6],
    pub record: u64,
    pub scope: Scope,
    /// What it has stored where its result goes.
    pub stored: u64,
}

#[derive(Clone, Default)]
struct Context {
    frames: Vec<Frame>,
    open: Vec<OpenCall>,
    /// The slot of an open call of [`Scope::Bytes`]. No other opens within it.
    bytes: Option<u64>,
}

#[derive(Clone, Default)]
pub struct CallStack {
    now: Context,
    /// What signals have interrupted, each with its `rsp`.
    interrupted: Vec<(u64, Context)>,
}

impl CallStack {
    #[inline]
    pub fn call(&mut self, record: Record) {
        let (slot, rip, atomicity) =
            (record.value().wrapping_sub(8), record.rip(), record.atomicity());
        self.drop_frames(slot);
        if self.now.frames.len() < MOST_FRAMES {
            self.now.frames.push(Frame { slot, rip, atomicity, is_computed: record.detail() != 0 });
        }
    }

    /// Drops the frames whose return addresses lie at `slot` or below.
    #[inline]
    pub fn drop_frames(&mut self, slot: u64) {
        while self.now.frames.pop_if(|frame| frame.slot <= slot).is_some() {}
    }

    /// Whether [`Self::close`] would give one.
    #[inline]
    pub fn has_open_at(&self, slot: u64) -> bool {
        self.now.open.last().is_some_and(|call| call.slot <= slot)
    }

    /// The innermost open call, if its return address lies at `slot` or below.
    #[inline]
    pub fn close(&mut self, slot: u64) -> Option<OpenCall> {
        self.now.open.pop_if(|call| call.slot <= slot)
    }

    pub fn open(&mut self, call: OpenCall) {
        if self.now.open.len() < MOST_FRAMES {
            self.now.open.push(OpenCall { scope: call.scope.max(self.scope()), ..call });
        }
    }

    #[inline]
    pub fn open_bytes(&mut self, slot: u64) {
        self.now.bytes = Some(slot);
    }

    /// Ends that call, if its return address lies at `slot` or below.
    #[inline]
    pub fn close_bytes(&mut self, slot: u64) {
        self.now.bytes.take_if(|it| *it <= slot);
    }

    /// The innermost is the last.
    pub fn open_calls(&self) -> &[OpenCall] {
        &self.now.open
    }

    pub fn innermost_mut(&mut self) -> Option<&mut OpenCall> {
        self.now.open.last_mut()
    }

    #[inline]
    pub fn scope(&self) -> Scope {
        match self.now.bytes {
            Some(_) => Scope::Bytes,
            None => self.now.open.last().map_or(Scope::Checked, |call| call.scope),
        }
    }

    /// Innermost first.
    pub fn callers(&self) -> impl Iterator<Item = &Frame> {
        self.now.frames.iter().rev()
    }

    /// Whether the function whose return address lies at `slot` runs in the frame of `outer`, or was called from that.
    pub fn is_called_by(&self, slot: u64, outer: &OpenCall) -> bool {
        let above = self.callers().find(|frame| frame.slot > slot);
        outer.slot == slot || above.is_some_and(|frame| frame.slot == outer.slot)
    }

    /// That of `rip` and its innermost callers.
    pub fn hash(&self, rip: u64, depth: usize) -> u64 {
        let mut hasher = FxHasher::default();
        rip.hash(&mut hasher);
        self.callers().take(depth).for_each(|frame| frame.rip.hash(&mut hasher));
        hasher.finish()
    }

    /// A handler starts, perhaps on another stack.
    pub fn enter_handler(&mut self, interrupted_rsp: u64) {
        if self.interrupted.len() == MOST_INTERRUPTED {
            self.interrupted.remove(0);
        }
        self.interrupted.push((interrupted_rsp, std::mem::take(&mut self.now)));
    }

    pub fn leave_handler(&mut self, resumed_rsp: u64) {
        let found = self.interrupted.iter().rposition(|&(rsp, _)| rsp == resumed_rsp);
        self.interrupted.truncate(found.map_or(self.interrupted.len(), |found| found + 1));
        self.now = self.interrupted.pop().map(|(_, context)| context).unwrap_or_default();
        // The handler may have made the function return.
        self.close_bytes(resumed_rsp.saturating_sub(1));
    }
}
