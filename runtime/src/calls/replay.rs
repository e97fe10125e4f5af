//! Replaying a call from the ring. Any difference leaves the cache, for the VMM to find and report.

use core::sync::atomic::Ordering::Relaxed;

use hindsight_abi::fast_path::Use;
use hindsight_abi::layout::RING;
use hindsight_abi::ring::{Expected, LEN, PieceHead, register_check};

use super::memory::{copy, require};
use super::record::Record;
use super::{ARGUMENTS, Next, Slow, answer, calls, given, number, register, ticks_left};
use crate::shared::{control, pointer};

/// The VMM starts each filling at the ring's start, and does not wrap around.
fn at<T>(position: u64) -> &'static T {
    // SAFETY: only the VMM writes the ring at replay, and it has put one there.
    unsafe { &*pointer(RING.start + position % LEN) }
}

/// Each piece of the call at `start`, with the address of its bytes.
fn pieces(start: u64, call: &Expected) -> impl Iterator<Item = (&'static PieceHead, u64)> {
    let (mut next, end) = (start + size_of::<Expected>() as u64, start + call.len);
    core::iter::from_fn(move || {
        let (head, position) = ((next < end).then(|| at::<PieceHead>(next))?, next);
        next += Record::piece_len(head.len.into());
        Some((head, RING.start + position + size_of::<PieceHead>() as u64))
    })
    .filter(|(head, _)| head.is_text == 0)
}

#[inline(always)]
pub fn call() -> Result<Next, Slow> {
    let (start, left) = (calls().head.load(Relaxed), ticks_left());
    if start >= given().ring_end.get() {
        return Err(Slow);
    }
    let call: &Expected = at(start);
    let ticks = calls().ticks_left.get().wrapping_sub(left);
    let is_as_recorded = (control().registers.rip.get(), number()) == (call.rip, call.number)
        && ARGUMENTS.iter().zip(&call.args).all(|(&index, &value)| register(index) == value)
        && match call.most_ticks {
            0 => ticks == call.ticks && u64::from(register_check(register)) == call.check,
            most => ticks <= most && u64::from(super::uncounted_check()) == call.check,
        };
    if !is_as_recorded {
        return Err(Slow);
    }
    for (head, _) in pieces(start, call) {
        require(head.address, head.len.into(), Use::Store)?;
    }
    pieces(start, call).for_each(|(head, bytes)| copy(head.address, bytes, head.len.into()));
    calls().head.store(start + call.len, Relaxed);
    calls().ticks_left.set(left);
    answer(call.result, call.r11);
    Ok(Next::Cache)
}
