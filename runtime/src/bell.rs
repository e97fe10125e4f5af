//! Getting the attention of a VMM that records.

use core::sync::atomic::Ordering::SeqCst;

use hindsight_abi::board::NEWS_WORDS;
use hindsight_abi::layout::BELL;
use hindsight_abi::task::Task;

use crate::linux::{FUTEX_WAKE, futex};
use crate::shared::view;

pub fn is_vmm_asleep() -> bool {
    view(BELL).is_vmm_asleep.load(SeqCst) != 0
}

/// Has the VMM look at the task that has the turn. Only the host side can.
pub fn ring() {
    let bell = view(BELL);
    bell.rung.fetch_add(1, SeqCst);
    if is_vmm_asleep() {
        futex(&bell.rung, FUTEX_WAKE, 1);
    }
}

/// Has it look at `task`, whoever has the turn.
pub fn post_news(task: &Task) {
    let (bell, number) = (view(BELL), task.number.get() as usize % (64 * NEWS_WORDS));
    bell.news[number / 64].fetch_or(1 << (number % 64), SeqCst);
    bell.summary[number / 4096].fetch_or(1 << (number / 64 % 64), SeqCst);
    bell.has_news.fetch_or(1 << (number / 4096), SeqCst);
    ring();
}
