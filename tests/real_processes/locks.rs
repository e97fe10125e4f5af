//! Record locks are the guest's own.

use std::fs;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::harness::{guest, scratch, variants};

round_trips_beside_outsider! { "real/locks.c":
    a_childs_lock_names_it_and_outlasts_mappings_and_exec => "held_by_child",
    a_lock_of_the_first_process_outlasts_mappings_and_exec => "held_by_first",
    a_guest_and_an_outsider_wait_for_each_others_lock => "contended",
}

#[test]
fn a_read_lock_needs_no_descriptor_for_writing() {
    let directory = scratch();
    let path = directory.path().join("file");
    fs::write(&path, "text").unwrap();
    let watcher = inotify::init(CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&watcher, &path, WatchFlags::CLOSE_WRITE).unwrap();
    let program = guest("real/locks.c").arg("reading").current_dir(directory.path());
    program.native().expect_code(0);
    for variant in variants() {
        let recording = program.record_as(variant);
        recording.outcome.expect_code(0);
        assert_eq!(rustix::io::read(&watcher, &mut [0; 256]), Err(rustix::io::Errno::AGAIN));
        recording.check_replays();
    }
}
