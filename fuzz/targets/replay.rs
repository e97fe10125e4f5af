//! No log that reads well makes a replay panic or hang.

#![no_main]

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hindsight_fuzz::{frozen, seal_log};
use hindsight_replay_log::{FILES, LOG, Recording, Ticks};
use hindsight_timeline::{ReplaySession, Resume, StopReason};
use hindsight_vmm::{PlatformKind, ReplayOptions, Silence};
use tempfile::TempDir;

/// A recording may rightly run for as long as it says.
const PATIENCE: Duration = Duration::from_millis(50);

/// Has the stored files of all the seeds.
static HOME: LazyLock<TempDir> = LazyLock::new(|| {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join(FILES)).unwrap();
    let recordings = fs::read_dir(frozen("")).unwrap().flatten();
    for file in recordings.flat_map(|it| fs::read_dir(it.path().join(FILES))).flatten().flatten() {
        fs::copy(file.path(), home.path().join(FILES).join(file.file_name())).unwrap();
    }
    home
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fs::write(HOME.path().join(LOG), seal_log(input)).unwrap();
    let Ok(recording) = Recording::open(HOME.path()) else { return };
    let (platform, assertion_limit) = (PlatformKind::Process, Ticks(100_000));
    let options = ReplayOptions { platform, assertions: true, assertion_limit, checks: None };
    let Ok(mut replay) = ReplaySession::open(&recording, options, Box::new(Silence)) else {
        return;
    };
    let start = Instant::now();
    while let Ok(pause) = replay.resume(Resume::Continue, &mut || start.elapsed() > PATIENCE)
        && !matches!(pause, StopReason::End | StopReason::Interrupted)
    {}
});
