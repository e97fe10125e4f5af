//! No log makes the reader panic, hang or take memory past its limits.

#![no_main]

use hindsight_replay_log::{Outline, Recording};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("log"), hindsight_fuzz::seal_log(input)).unwrap();
    let Ok(recording) = Recording::open(home.path()) else { return };
    let _ = (recording.trailer(), recording.identity(), Outline::read(home.path()));
    for mut events in [recording.events(), recording.events_from(3)].into_iter().flatten() {
        while events.next_call(|call, _| call.check % 2 == 0)
            || events.next().is_some_and(|event| event.is_ok())
        {}
    }
});
