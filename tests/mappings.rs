//! Mapped files: recording harms none, shows them as Linux does, and costs what is mapped.

mod harness;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use harness::{Program, Recording, TempDir, guest, platforms};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// A directory on a disk, as the temporary one may be in memory, with a file named `data`.
fn directory_with(data: &str) -> TempDir {
    let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(directory.path().join("data"), data).unwrap();
    directory
}

fn case_in(directory: &TempDir, program: &Program, name: &str) -> Program {
    program.clone().arg(name).current_dir(directory.path())
}

#[test]
fn a_file_that_is_only_read_and_mapped_is_neither_written_nor_opened_for_writing() {
    let program = guest("mappings/harmless.c");
    for platform in platforms() {
        let directory = directory_with("text");
        let path = directory.path().join("data");
        case_in(&directory, &program, "store_past_end").native().expect_code(0);
        let changed = || fs::metadata(&path).map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
        let (before, watcher) = (changed(), inotify::init(CreateFlags::NONBLOCK).unwrap());
        let harms = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        inotify::add_watch(&watcher, &path, harms).unwrap();

        let recording = case_in(&directory, &program, "read_and_map").record(platform);
        recording.outcome.expect_code(0);
        assert_eq!(rustix::io::read(&watcher, &mut [0; 256]), Err(rustix::io::Errno::AGAIN));
        assert_eq!(changed(), before);
        recording.check_replays();
    }
}

/// Records a case while lines are appended to its file, and checks that the file has them all.
fn record_beside_appends(name: &str, platform: &str) -> Recording {
    let (directory, mut expected) = (directory_with("\n"), "\n".to_owned());
    let path = directory.path().join("data");
    let program = case_in(&directory, &guest("mappings/harmless.c"), name);
    let recording = program.record_while(platform, |child| {
        child.wait_until(|child| child.stdout().contains("done"));
        let mut log = File::options().append(true).open(&path).unwrap();
        for line in (0..3000).map(|number| format!("{number}\n")) {
            log.write_all(line.as_bytes()).unwrap();
            expected += &line;
            std::thread::sleep(Duration::from_micros(20));
        }
        File::create(directory.path().join("done")).unwrap();
    });
    recording.outcome.expect_code(0);
    assert!(fs::read(path).unwrap() == expected.as_bytes(), "the log has been damaged");
    recording
}

#[test]
fn what_an_outsider_appends_to_a_mapped_file_survives() {
    for platform in platforms() {
        record_beside_appends("hold_writable", platform);
        record_beside_appends("scan_log", platform);
    }
}
