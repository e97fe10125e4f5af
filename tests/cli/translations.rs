//! Translations that are kept on disk from one recording to the next.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::harness::{Program, TempDir, platform, run, scratch};

fn with_own_cache(program: Program) -> (Program, TempDir) {
    let cache = scratch();
    (program.env("XDG_CACHE_HOME", cache.path()), cache)
}

fn kept_file(cache: &TempDir) -> PathBuf {
    let entries = fs::read_dir(cache.path().join("hindsight/translations")).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert_eq!(paths.len(), 1, "{paths:?}");
    paths.remove(0)
}

/// Checks too that a file which is of no use is replaced. One that serves is written again only to add to it,
/// which any run may do: the time that it takes decides what it translates.
fn is_used_by_recording(program: &Program, file: &Path) -> bool {
    let before = fs::File::open(file).unwrap();
    let recording = program.record(platform());
    assert_eq!(recording.outcome.expect_code(0).stdout, "42\n");
    recording.check_replays();
    let is_used = recording.outcome.stderr.contains("loaded=Ok");
    let (before, after) = (before.metadata().unwrap(), file.metadata().unwrap());
    let is_replaced = before.ino() != after.ino();
    assert_eq!(is_replaced, !is_used || after.len() > before.len(), "{}", recording.outcome.stderr);
    is_used
}

#[test]
fn a_file_is_used_only_while_it_is_whole_and_private() {
    let (program, cache) = with_own_cache(Program::new("expr").args(["6", "*", "7"]));
    let program = program.env("HINDSIGHT_LOG", "hindsight_vmm::space::saved_code=debug");
    program.record(platform()).outcome.expect_code(0);
    let file = kept_file(&cache);
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    assert!(is_used_by_recording(&program, &file));

    let whole = fs::read(&file).unwrap();
    for at in [0, 9, 100, whole.len() * 3 / 4, whole.len() - 1] {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x40;
        fs::write(&file, damaged).unwrap();
        assert!(!is_used_by_recording(&program, &file), "a flipped bit at {at}");
    }
    fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    assert!(!is_used_by_recording(&program, &file), "half a file");
    fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
    assert!(!is_used_by_recording(&program, &file), "a file that anyone can write");
}

#[test]
fn a_rebuilt_program_runs_its_new_code() {
    let (cache, folder) = (scratch(), scratch());
    let path = folder.path().join("program");
    for (source, code) in [("/bin/true", 0), ("/bin/false", 1), ("/bin/true", 0)] {
        run(std::process::Command::new("cp").arg(source).arg(&path)).expect_code(0);
        let program = Program::new(&path).env("XDG_CACHE_HOME", cache.path());
        program.record(platform()).outcome.expect_code(code);
    }
}

#[test]
fn replay_evaluates_the_assertions_that_the_kept_code_skips() {
    let (program, cache) = with_own_cache(crate::harness::guest("cli/asserting.c").arg("false"));
    let recording = program.record(platform());
    kept_file(&cache);
    let mut replay = recording.command("replay");
    run(replay.env("XDG_CACHE_HOME", cache.path())).expect_code(1);
    run(replay.arg("--no-asserts")).expect_code(0);
}
