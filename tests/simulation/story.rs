//! What a simulated run's recording tells of its nodes, faults and files.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::Place;
use crate::harness::{Program, hindsight, platform, run};

#[test]
fn output_is_labelled_by_node_between_the_faults_that_info_lists() {
    let place = Place::new();
    let node = "--node=db=echo up; while sleep 1; do :; done";
    let limits = ["--faults=kill", "--faults-from=2", "--faults-until=20", "--max-faults=1"];
    let words = [&limits[..], &["--seed=3", node, "sh", "-c", "sleep 21; echo checked"]].concat();
    let ran = place.run(&words);
    let info = ran.recording.info();
    assert_eq!(json!([info["seed"], info["nodes"]]), json!([3, ["checker", "db"]]));
    assert_eq!(json!([info["allowed_faults"], info["faults"][0]["node"]]), json!([["kill"], "db"]));
    assert_eq!(info["faults"], ran.report["faults"]);

    let page = place.path().join("page.html");
    let mut both = Command::new("sh");
    both.args(["-c", r#""$0" replay "$1" --nodes --html "$2" 2>&1"#])
        .arg(hindsight().get_program());
    let told = run(both.arg(ran.recording.path()).arg(&page));
    let lines = Vec::from_iter(told.expect_code(0).stdout.lines().take(4));
    let expected = [["db", "up"], ["db", "kill"], ["db", "up"], ["checker", "checked"]];
    for (index, words) in expected.iter().enumerate() {
        assert!(words.iter().all(|word| lines[index].contains(word)), "{told}");
    }
    assert!(fs::read_to_string(page).unwrap().contains(">db<"));
}

#[test]
fn a_file_is_extracted_as_the_run_left_it_and_overwrites_nothing() {
    let place = Place::new();
    let ran = place.shell("echo first > 'a log'; echo second >> 'a log'; echo x > gone; rm gone");
    let extract = |words: &[&str]| {
        run(ran.recording.command("extract").args(words).current_dir(place.path()))
    };
    let listed = extract(&[]);
    assert!(listed.stdout.contains("a log") && !listed.stdout.contains("gone"), "{listed}");
    assert_eq!(extract(&["a log"]).expect_code(0).stdout, "first\nsecond\n");
    extract(&["gone"]).expect_code(2);

    let copy = place.path().join("copy");
    extract(&["a log", "-o", "copy"]).expect_code(0);
    assert_eq!(fs::read(&copy).unwrap(), b"first\nsecond\n");
    fs::write(&copy, "mine").unwrap();
    extract(&["a log", "-o", "copy"]).expect_code(2);
    assert_eq!(fs::read(&copy).unwrap(), b"mine");

    run(Program::new("true").record(platform()).command("extract").arg("x")).expect_code(2);
}
