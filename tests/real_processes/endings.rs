//! A guest or the recorder is killed from outside, or the time is up.

use std::fs;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::harness::{Program, Variant, guest, hindsight, run, variants};

round_trips_beside_outsider! { "real/killed.c":
    the_recording_survives_a_guest_killed_in_a_call => "parked",
    what_a_killed_guest_stored_to_shared_memory_replays => "storing",
    what_a_killed_guest_wrote_to_a_pipe_replays => "writing",
    a_killed_guests_robust_mutex_reports_a_dead_owner => "holding_mutex",
    a_parent_goes_on_when_its_vfork_child_is_killed => "vforked",
    a_guest_that_is_killed_around_a_handler_dies_of_that => "handling",
}

/// The children that a case of `endless.c` has named. Dropping this kills those that are left.
struct Children(Vec<(Pid, OwnedFd)>);

impl Children {
    /// They must be alive, so that their pids are nobody else's.
    #[track_caller]
    fn named_in(output: &str) -> Self {
        let pids = output.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?));
        Self(pids.map(|pid| (pid, pidfd_open(pid, PidfdFlags::empty()).expect(output))).collect())
    }

    #[track_caller]
    fn await_end(&self) {
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        for (pid, pidfd) in &self.0 {
            let ended = poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&patience));
            assert_eq!(ended, Ok(1), "{pid:?} has outlived the recorder");
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for (_, pidfd) in &self.0 {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

/// Kills the recorder of `endless.c`, once the last call has reached the disk by itself.
#[track_caller]
pub fn kill_recorder(program: &Program, variant: Variant) {
    let program = program.clone().arg("scattered");
    let recording = program.record_watched(variant, |recorder, path| {
        recorder.wait_until(|it| it.stdout().ends_with("ready\n"));
        let children = Children::named_in(&recorder.stdout());
        assert_eq!(children.0.len(), 4);
        recorder
            .wait_until(|_| run(hindsight().arg("dump").arg(path)).stdout.contains("0x7654321"));
        recorder.signal(Signal::KILL);
        children.await_end();
    });
    let replayed = recording.replay(variant.replay_platform, &[]).outcome;
    assert_eq!(replayed.expect_code(5).stdout, recording.outcome.stdout);
}

#[test]
fn no_guest_outlives_a_killed_recorder_and_its_last_calls_replay() {
    let program = guest("real/endless.c");
    variants().for_each(|variant| kill_recorder(&program, variant));
}

#[test]
fn a_timeout_ends_guests_that_wait_in_the_host() {
    let program = guest("real/endless.c").arg("blocked");
    for variant in variants() {
        // On a slow machine the time may be up before every guest waits.
        let mut recordings = (0..8).map(|round| {
            let option = format!("--timeout={}", 0.5 * f64::from(1 << round));
            let recording = program.clone().record_option(option).record_as(variant);
            recording.outcome.expect_code(124);
            recording
        });
        let recording = recordings.find(|it| it.outcome.stdout.ends_with("ready\n"));
        let recording = recording.expect("the guests never came to wait");
        for pid in recording.outcome.stdout.lines().filter(|line| *line != "ready") {
            let is_gone = |_| {
                std::thread::sleep(Duration::from_millis(1));
                let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
                !stat.contains("(endless)") || stat.contains(") Z ")
            };
            assert!((0..60_000).any(is_gone), "{pid} has outlived the recorder");
        }
        recording.check_replays();
    }
}
