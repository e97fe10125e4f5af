//! Mapped files: recording harms none, shows them as Linux does, and costs what is mapped.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::harness::{Build, Child, HINDSIGHT, Program, Recording, Replayed, TempDir, Variant};
use crate::harness::{
    fast_path_on_and_off, guest, hindsight, platform, platforms, run, scratch, variants,
};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::json;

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
    for variant in variants() {
        let directory = directory_with("text");
        let path = directory.path().join("data");
        case_in(&directory, &program, "store_past_end").native().expect_code(0);
        let changed = || fs::metadata(&path).map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
        let (before, watcher) = (changed(), inotify::init(CreateFlags::NONBLOCK).unwrap());
        let harms = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        inotify::add_watch(&watcher, &path, harms).unwrap();

        let recording = case_in(&directory, &program, "read_and_map").record_as(variant);
        recording.outcome.expect_code(0);
        assert_eq!(rustix::io::read(&watcher, &mut [0; 256]), Err(rustix::io::Errno::AGAIN));
        assert_eq!(changed(), before);
        recording.check_replays();
    }
}

/// Records a case while lines are appended to its file, and checks that the file has them all.
fn record_beside_appends(name: &str, variant: Variant) -> Recording {
    let (directory, mut expected) = (directory_with("\n"), "\n".to_owned());
    let path = directory.path().join("data");
    let program = case_in(&directory, &guest("mappings/harmless.c"), name);
    let recording = program.record_as_while(variant, |child| {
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
    for variant in variants() {
        record_beside_appends("hold_writable", variant).check_replays();
        record_beside_appends("scan_log", variant).check_replays();
    }
}

round_trips! { "mappings/harmless.c":
    a_running_program_cannot_be_overwritten => "overwrite_running_program",
    another_mapping_keeps_no_lock_alive => "map_locked_file",
    mapping_a_file_breaks_no_lease => "map_leased_file",
}

round_trips! { "mappings/private.c":
    a_private_mapping_follows_writes => "writes",
    a_private_mapping_follows_a_write_that_declines_to_append => "no_append",
    a_private_mapping_follows_growth_and_truncation => "lengths",
    a_private_mapping_follows_stores_through_a_shared_one => "stores",
    a_private_mapping_follows_another_process => "other_process",
    a_page_that_an_assertion_stored_to_goes_on_following => "assertions",
    a_private_mapping_of_a_removed_file_follows_no_other => "removed_files",
    code_in_a_private_mapping_follows_its_file => "code",
}

#[test]
fn private_mappings_follow_their_files_in_a_simulation_too() {
    let program = guest("mappings/private.c");
    for name in ["writes", "no_append", "lengths", "stores", "other_process", "code"] {
        let (home, native) = (scratch(), program.clone().arg(name).native());
        let (path, mut command) = (home.path().join("recording"), hindsight());
        command.args(["run", "--platform", platform(), "-o"]).arg(&path).arg("--");
        let outcome = run(command.arg(program.path()).arg(name).current_dir(home.path()));
        assert_eq!(outcome.expect_code(0).stdout, native.stdout);
        Recording::new(home, path, outcome).check_replays();
    }
}

#[test]
fn a_new_mapping_shows_what_an_outsider_has_stored() {
    let program = guest("mappings/outsiders.c");
    for (name, len) in [("map_privately", 1), ("map_privately", 1 << 20), ("map_shared", 1)] {
        for variant in fast_path_on_and_off() {
            let directory = directory_with(&"-".repeat(len));
            let mut outsider = Command::new(program.path());
            let outsider = Child::start(outsider.arg("keep_storing").current_dir(&directory), b"");
            let recording = case_in(&directory, &program, name).record_as(variant);
            assert_eq!(recording.outcome.expect_code(0).stdout, "abcdefghijklmnopqrst");
            outsider.wait().expect_code(0);
            recording.check_replays();
        }
    }
}

/// Records a case whose file starts as `good`, and is changed from outside when the case waits.
fn record_with_change(
    program: &Program,
    name: &str,
    variant: Variant,
    change: impl FnOnce(File),
) -> Recording {
    let directory = directory_with("good");
    let recording = case_in(&directory, program, name).record_as_while(variant, |child| {
        child.wait_until(|child| child.stdout().contains("written"));
        change(File::options().write(true).open(directory.path().join("data")).unwrap());
        File::create(directory.path().join("written")).unwrap();
    });
    recording.outcome.expect_code(0);
    recording
}

#[test]
fn an_outsiders_write_to_a_shared_mapping_replays_whatever_becomes_of_it() {
    let program = guest("mappings/outsiders.c");
    for (name, offset) in [
        ("print", 0),
        ("unmap", 0),
        ("unmap", 4),
        ("cut_off", 0),
        ("write_over", 0),
        ("append", 4),
        ("map_over", 0),
        ("move_over", 0),
    ] {
        let change = |file: File| file.write_all_at(b"evil", offset).unwrap();
        for variant in fast_path_on_and_off() {
            record_with_change(&program, name, variant, change).check_replays();
        }
    }
}

#[test]
fn a_mapping_that_grows_shows_what_an_outsider_has_appended() {
    let (program, appended) = (guest("mappings/outsiders.c"), "more".repeat(2000));
    for name in ["follow_privately", "follow_shared"] {
        let change = |file: File| file.write_all_at(appended.as_bytes(), 4).unwrap();
        for variant in fast_path_on_and_off() {
            let recording = record_with_change(&program, name, variant, change);
            assert_eq!(recording.outcome.stdout, format!("written\ngood{appended}"));
            recording.check_replays();
        }
    }
}

#[test]
fn a_store_past_the_end_that_write_back_clears_is_replayed() {
    let program = guest("mappings/outsiders.c");
    for variant in variants() {
        record_with_change(&program, "write_back", variant, |it| it.sync_all().unwrap())
            .check_replays();
    }
}

#[test]
fn a_recording_holds_only_what_is_mapped_of_a_file() {
    let program = guest("mappings/cost.c");
    let size = |recording: &Recording| {
        let info = recording.info();
        info["file_bytes"].as_u64().unwrap() + info["log_bytes"].as_u64().unwrap()
    };
    let libraries = size(&program.clone().arg("no such case").record(platform()));
    for (name, most) in [
        ("one_page_often", 1 << 20),
        ("all_privately", 13 << 20),
        ("all_shared", 13 << 20),
        ("holes", 1 << 20),
        ("growing_window", 7 << 20),
    ] {
        for recording in program.clone().arg(name).round_trip_varying() {
            let outcome = &recording.outcome;
            assert!(size(&recording) < libraries + most, "{}\n{outcome}", recording.info());
        }
    }
}

#[test]
fn a_pack_has_the_parts_of_files_that_were_mapped() {
    let recording = guest("mappings/cost.c").arg("growing_window").record(platform());
    let home = scratch();
    let pack = home.path().join("pack");
    run(recording.command("pack").arg("-o").arg(&pack)).expect_code(0);
    let replayed = run(hindsight().arg("replay").arg(pack).env("XDG_CACHE_HOME", home.path()));
    assert_eq!(replayed.expect_code(0).stdout, "\x02");
}

#[test]
fn mappings_do_not_count_against_the_limit_on_descriptors() {
    let program = guest("mappings/cost.c");
    for variant in variants() {
        let home = scratch();
        let script = r#"ulimit -n 128 && "$0" record -o rec -- "$1" many && "$0" replay rec"#;
        let mut command = Command::new("sh");
        command.args(["-c", script, HINDSIGHT]).arg(program.path()).current_dir(&home);
        variant.switch_fast_path(&mut command);
        run(command.env("HINDSIGHT_PLATFORM", variant.platform).env("XDG_CACHE_HOME", home.path()))
            .expect_code(0);
    }
}

#[test]
fn advice_against_huge_pages_reaches_the_host() {
    if !Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
        return eprintln!("skipped: this kernel has no transparent huge pages");
    }
    let program = guest("mappings/cost.c");
    for platform in platforms() {
        let directory = directory_with("");
        let recording =
            case_in(&directory, &program, "small_pages").record_while(platform, |child| {
                child.wait_until(|child| child.stdout().contains("seen"));
                let printed = child.stdout();
                let maps: String =
                    children_of(child.id()).map(|pid| read_proc(&pid, "smaps")).collect();
                for page in printed.lines().take(2).map(|it| u64::from_str_radix(it, 16).unwrap()) {
                    assert!(
                        flags_at(&maps, page).is_some_and(|flags| flags.contains(" nh")),
                        "{maps}"
                    );
                }
                File::create(directory.path().join("seen")).unwrap();
            });
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

/// The `VmFlags` of the mapping that holds `address`, in the text of `smaps`.
fn flags_at(maps: &str, address: u64) -> Option<&str> {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(
            (u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
                .contains(&address),
        )
    };
    maps.lines()
        .skip_while(|line| holds(line) != Some(true))
        .find(|line| line.starts_with("VmFlags:"))
}

/// Empty if the process is gone.
fn read_proc(pid: &str, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

fn children_of(parent: u32) -> impl Iterator<Item = String> {
    let names =
        fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().into_string().ok());
    names.filter(move |pid| read_proc(pid, "status").contains(&format!("\nPPid:\t{parent}\n")))
}

#[test]
fn assertions_and_checks_reach_a_library_whose_file_can_change() {
    let library = Build::new("mappings/library.c").flags(["-shared", "-fPIC"]).finish();
    let (loader, path) = (guest("mappings/loader.c"), library.path().to_str().unwrap());
    for how in ["stored", "written"] {
        let recording = loader.clone().args([how, path]).record(platform());
        recording.outcome.expect_code(0);
        let options = ["--keep-going", "--check-lib", path, "--check-at", "twice=is_small"];
        let Replayed { outcome, report } = recording.replay(platform(), &options);
        assert_eq!(report["assertions"], json!({ "evaluated": 6, "failed": 3, "skipped": 0 }));
        assert!(outcome.expect_code(1).stderr.contains("number < 5"), "{outcome}");

        let (home, mut command) = (scratch(), hindsight());
        command.args(["explore", "--runs", "1", "--platform", platform(), "--"]).arg(loader.path());
        run(command.args([how, path]).current_dir(&home).env("XDG_DATA_HOME", home.path()))
            .expect_code(1);
    }
}
