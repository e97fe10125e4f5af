//! `--coverage`.

use std::process::Command;

use super::*;
use crate::harness::{platforms, run, scratch};

#[test]
fn lines_and_functions_have_their_counts_and_genhtml_reads_them() {
    let directory = scratch();
    let path = directory.path().join("run.info");
    for (level, platform) in ["-O0", "-O2"].into_iter().zip(platforms().into_iter().cycle()) {
        let recording = Build::new("detect/covered.c").flags([level]).finish().record("process");
        recording.replay(platform, &["--coverage", path.to_str().unwrap()]).outcome.expect_code(0);
        let text = std::fs::read_to_string(&path).unwrap();
        let source = source("covered.c");
        let lines = (1..).zip(source.lines()).filter_map(|(number, line)| {
            Some(format!("DA:{number},{}", line.split_once("// RUNS ")?.1))
        });
        for expected in lines
            .chain(["FNDA:10,add", "FNDA:0,never", "FNDA:1,main", "FN:7,add"].map(String::from))
        {
            assert!(
                text.lines().any(|line| line == expected),
                "no {expected} at {level} in\n{text}"
            );
        }
        assert_eq!(text.matches("SF:").count(), 1, "{text}");
    }
    let pages =
        run(Command::new("genhtml").arg(&path).arg("-o").arg(directory.path().join("pages")));
    assert!(pages.expect_code(0).stdout.contains("(2 of 3 functions)"), "{pages}");
}

#[test]
fn a_program_with_no_debug_information_is_an_error_and_leaves_no_file() {
    let (recording, directory) =
        (Build::new("detect/covered.c").flags(["-g0"]).finish().record(platform()), scratch());
    let path = directory.path().join("run.info");
    says(
        run(recording.command("replay").arg("--coverage").arg(&path)).expect_code(2),
        &["build it with -g"],
    );
    assert!(!path.exists());
}
