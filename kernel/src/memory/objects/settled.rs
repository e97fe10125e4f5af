//! When a file's times can vouch for its content.
//!
//! A store through a shared mapping sets the times only if its page was clean. Later stores go unseen
//! until Linux writes the page back, which it does within a period that two sysctls give. There are no such
//! stores to a file that has no dirty page, or to one that Linux would execute.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

/// Two changes that lie closer together can give a file the same times.
const GRANULARITY: Duration = Duration::from_secs(3);

/// Twice that period, or `None` if periodic write-back is off.
static SETTLING_TIME: LazyLock<Option<Duration>> = LazyLock::new(|| {
    let centiseconds = |name, default: u64| {
        let text = std::fs::read_to_string(format!("/proc/sys/vm/dirty_{name}_centisecs"));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(default)
    };
    let (expiry, interval) = (centiseconds("expire", 3000), centiseconds("writeback", 500));
    (interval != 0)
        .then(|| Duration::from_millis(expiry.saturating_add(interval).saturating_mul(20)))
});

/// What a file is mapped for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Exec,
    Mmap,
}

/// Whether any change to the file from now on will show in its times. The answer only saves a
/// comparison, so the host's clock cannot affect a simulation.
#[expect(clippy::disallowed_methods, reason = "no guest can see the answer")]
pub fn is_settled(file: &File, purpose: Purpose) -> bool {
    let age = file.metadata().ok().and_then(|it| {
        let changed = Duration::from_secs(it.ctime().try_into().ok()?);
        SystemTime::UNIX_EPOCH.checked_add(changed)?.elapsed().ok()
    });
    let is_written_back = age.zip(*SETTLING_TIME).is_some_and(|(age, needed)| age > needed);
    let has_no_writer = || purpose == Purpose::Exec || hindsight_vmm::is_clean(file);
    (is_written_back || age > Some(GRANULARITY) && has_no_writer())
        && !hindsight_vmm::is_in_memory(file)
}
