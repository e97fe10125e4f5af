//! What `docs/trust.md` promises about a stranger's recording, and about what is left on disk.

#[path = "../src/confine/mod.rs"]
mod confine;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Child, Program, guest, platforms, run, scratch};
use rustix::process::Signal;

/// Runs on a thread of its own, as confinement cannot be undone.
fn confined(writable: &[PathBuf], test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            confine::confine(writable).unwrap();
            test();
        });
    });
}

#[track_caller]
fn is_refused<T>(result: io::Result<T>) {
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::PermissionDenied));
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_confined_thread_has_no_network() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    confined(&[], || {
        is_refused(TcpStream::connect(server.local_addr().unwrap()));
        is_refused(UdpSocket::bind("127.0.0.1:0"));
        is_refused(UnixDatagram::pair());
        UnixStream::pair().unwrap();
    });
}

#[test]
fn a_confined_thread_runs_nothing_and_changes_only_what_it_was_given() {
    if !confine::files::is_available() {
        return eprintln!("skipped: this kernel has no Landlock");
    }
    let (given, other) = (scratch(), scratch());
    let (precious, link) = (other.path().join("precious"), given.path().join("link"));
    fs::write(&precious, "kept").unwrap();
    symlink(&precious, &link).unwrap();
    confined(&[given.path().into()], || {
        fs::write(given.path().join("new"), "fine").unwrap();
        is_refused(fs::write(&precious, "lost"));
        is_refused(fs::write(&link, "lost"));
        is_refused(fs::remove_file(&precious));
        is_refused(File::create(other.path().join("new")));
        is_refused(Command::new("/bin/true").status());
    });
    assert_eq!(fs::read_to_string(precious).unwrap(), "kept");
}

#[test]
fn a_replay_that_only_reports_is_confined() {
    let filters = |pid: u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
        count.unwrap().trim().parse::<u32>().unwrap()
    };
    let recording = Program::new("seq").arg("200000").record("process");
    for platform in platforms() {
        // It prints more than a pipe holds, and so waits to be looked at.
        let (mut output, writer) = io::pipe().unwrap();
        let mut command = recording.command("replay");
        command.args(["--platform", platform]).env("DEBUGINFOD_URLS", "file:///nonexistent");
        command.arg("--debuginfod").stdout(writer);
        let replay = Child::start_uncaptured(&mut command);
        drop(command);
        output.read_exact(&mut [0]).unwrap();
        assert_eq!(filters(replay.id()), filters(std::process::id()) + 1);
        // The helper that runs the program has a filter of its own. A spare one may not, yet.
        let threads = entries(Path::new(&format!("/proc/{}/task", replay.id())));
        let lists = threads.iter().filter_map(|it| fs::read_to_string(it.join("children")).ok());
        let helpers = lists.collect::<Vec<_>>().join(" ");
        let most = helpers.split_whitespace().map(|pid| filters(pid.parse().unwrap())).max();
        assert_eq!(most, Some(filters(replay.id()) + 1));
        io::copy(&mut output, &mut io::sink()).unwrap();
        replay.wait().expect_code(0);
    }
}

#[test]
fn replay_repeats_nothing_that_the_program_did_to_the_host() {
    let work = scratch();
    let script = "echo made >file && mkdir directory && cat file";
    let recording =
        Program::new("sh").args(["-c", script]).current_dir(work.path()).record("process");
    fs::remove_file(work.path().join("file")).unwrap();
    fs::remove_dir(work.path().join("directory")).unwrap();
    recording.check_replays();
    assert_eq!(entries(work.path()), [] as [PathBuf; 0]);
}

#[test]
fn gdb_runs_no_script_that_a_recording_names_or_brings() {
    let (work, built) = (scratch(), guest("confinement/scripted.c"));
    let plant = |beside: &Path| {
        let name = |suffix| format!("{}{suffix}", beside.display());
        fs::write(name("-gdb.py"), "print('script ' + 'ran: Python')\n").unwrap();
        fs::write(name("-gdb.gdb"), "echo script ran: commands\\n\n").unwrap();
    };
    let program = work.path().join("a\nshell touch pwned\n");
    fs::copy(built.path(), &program).unwrap();
    fs::write(work.path().join("named.py"), "print('script ' + 'ran: named')\n").unwrap();
    plant(&program);
    let trusting = ["-batch", "-iex", "set auto-load safe-path /"];

    let plain = run(Command::new("gdb").args(trusting).arg(&program).current_dir(work.path()));
    assert!(plain.stdout.contains("script ran"), "the bait does not work: {plain}");

    let recording = Program::new(&program).current_dir(work.path()).record("process");
    entries(&recording.path().join("files")).iter().for_each(|stored| plant(stored));
    fs::write(work.path().join(".gdbinit"), "echo script ran: init\\n\n").unwrap();
    let mut command = recording.command("debug");
    command.args(["--at", "failure", "--"]).args(trusting).args(["-ex", "backtrace"]);
    let outcome = run(command.current_dir(work.path()));
    assert!(outcome.stdout.contains("main (count=1"), "{outcome}");
    assert!(!(outcome.stdout.clone() + &outcome.stderr).contains("script ran"), "{outcome}");
    assert!(!work.path().join("pwned").exists());
}

#[test]
fn rm_removes_the_checkpoints_that_went_to_the_users_cache() {
    let (cache, recording) = (scratch(), guest("confinement/scripted.c").record("process"));
    // Even root cannot make the directory now.
    fs::write(recording.path().join("checkpoints"), "").unwrap();
    let hindsight = |verb| run(recording.command(verb).env("XDG_CACHE_HOME", cache.path()));
    let kept = || entries(&cache.path().join("hindsight/checkpoints")).len();
    hindsight("replay").expect_code(1);
    assert_eq!(kept(), 1);
    hindsight("rm").expect_code(0);
    assert_eq!(kept(), 0);
}

#[test]
fn a_pack_that_is_killed_leaves_no_part_behind() {
    let work = scratch();
    let recording = Program::new("head").args(["-c", "30M", "/dev/urandom"]).record("process");
    let output = work.path().join("pack");
    let mut pack = Child::start(recording.command("pack").arg("-o").arg(&output), b"");
    pack.wait_until(|pack| {
        let open = fs::read_dir(format!("/proc/{}/fd", pack.id())).into_iter().flatten().flatten();
        let mut open = open.filter_map(|entry| fs::read_link(entry.path()).ok());
        open.any(|path| path.starts_with(work.path())) || output.exists()
    });
    if !output.exists() {
        pack.signal(Signal::KILL);
    }
    pack.wait();
    assert!(entries(work.path()).iter().all(|path| *path == output));
}
