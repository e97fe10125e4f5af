//! `--jobs`, `--shard` and `merge`.

use super::*;
use crate::harness::{Build, Program, hindsight, run, scratch};

#[track_caller]
fn jobs_change_nothing(platform: &str, recording: &Recording, options: &str) {
    let many = replay_on(platform, recording, &format!("{options} --jobs 3"));
    let one = replay_on(platform, recording, options);
    assert_eq!(many.outcome.status, one.outcome.status, "{}", many.outcome);
    assert_eq!(many.report, one.report);
    assert_eq!(many.outcome.stderr, one.outcome.stderr);
    assert!(many.outcome.stdout_bytes == one.outcome.stdout_bytes, "{}", many.outcome);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn jobs_give_the_output_and_the_report_of_one() {
    let recording = shop("120 30000 break");
    for platform in crate::harness::sample(platforms()) {
        jobs_change_nothing(platform, &recording, "--keep-going --timestamps");
    }
    for options in ["", "--no-asserts", "--keep-going --from 150 --to 300 --shard 2/3"] {
        jobs_change_nothing(platform(), &recording, options);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn jobs_follow_many_processes_and_much_output() {
    let shop = guest(SHOP);
    let script = r#""$0" 20 1 & head -c 100000000 /dev/zero; "$0" 30 1 break; wait"#;
    let recording = Program::new("sh").args(["-c", script]).arg(shop.path()).record(platform());
    jobs_change_nothing(platform(), &recording, "--keep-going");
}

#[test]
fn jobs_meet_damage_where_one_does() {
    let recording = shop("120 1");
    let log = recording.path().join("log");
    let mut bytes = std::fs::read(&log).unwrap();
    let near_the_end = bytes.len() - 10;
    bytes[near_the_end] ^= 1;
    std::fs::write(log, bytes).unwrap();
    replay(&recording, "--jobs 2").outcome.expect_code(4);
    jobs_change_nothing(platform(), &recording, "");
}

/// Writes the reports `NAME1` and so on, and gives all that the shards printed.
fn shards(recording: &Recording, options: &str, name: &Path, count: u32) -> String {
    let shard = |index| {
        let mut command = recording.command("replay");
        command.args(options.split_whitespace()).args(["--platform", platform(), "--shard=auto"]);
        command.env_remove("SLURM_ARRAY_TASK_ID").env_remove("JOB_COMPLETION_INDEX");
        command.env("CI_NODE_INDEX", format!("{index}")).env("CI_NODE_TOTAL", count.to_string());
        run(command.arg(format!("--report={}{index}", name.display()))).stdout
    };
    (1..=count).map(shard).collect()
}

fn merge(home: &Path, arguments: &str) -> Outcome {
    run(hindsight().arg("merge").args(arguments.split(' ')).current_dir(home))
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn shards_add_up_exactly_to_the_whole() {
    let home = scratch();
    let (broken, sound) = (shop("120 10 break"), shop("200 10"));
    for (recording, options) in [(&broken, "--keep-going"), (&broken, ""), (&sound, "--strict")] {
        let (whole, stdout) =
            (replay(recording, options), shards(recording, options, &home.path().join("s"), 4));
        let merged = merge(home.path(), "s3 s1 s4 s2");
        assert_eq!(merged.status, whole.outcome.status, "{merged}");
        assert_eq!(merged.json(), whole.report);
        assert!(stdout == whole.outcome.stdout || options.is_empty());
        assert_ne!(read_json(&home.path().join("s3"))["assertions"]["evaluated"], 0);
    }
    merge(home.path(), "s1 s2 s3 s4 -o all --junit all.xml").expect_code(0);
    assert_eq!(read_json(&home.path().join("all"))["result"], "passed");
}

#[test]
fn shards_of_a_short_loop_share_its_assertions() {
    let recording = Build::new(checkout("examples/slurm/ledger.c")).finish().record(platform());
    for shard in ["1/3", "2/3", "3/3"] {
        let report = replay(&recording, &format!("--keep-going --shard {shard}")).report;
        let evaluated = report["assertions"]["evaluated"].as_u64().unwrap();
        assert!((28_000..38_000).contains(&evaluated), "{evaluated} in shard {shard}");
    }
}

#[test]
fn merge_refuses_what_is_not_all_of_one_replay() {
    let (home, recording) = (scratch(), shop("20 1"));
    let path = |name| home.path().join(name);
    shards(&recording, "", &path("a"), 2);
    shards(&recording, "", &path("single"), 1);
    shards(&recording, "--keep-going", &path("going"), 2);
    shards(&shop("20 1"), "", &path("other"), 2);
    std::fs::write(path("whole"), merge(home.path(), "a1 a2").stdout).unwrap();
    std::fs::write(path("junk"), "{}").unwrap();
    for (arguments, cause) in [
        ("a1", "missing: 2/2"),
        ("a1 a2 a1", "1/2 is repeated"),
        ("a1 other2", "different recording"),
        ("a1 going2", "--keep-going"),
        ("a2 single1", "is shard 1/1"),
        ("a1 whole", "not made with --shard"),
        ("a1 junk", "not a report"),
        ("a1 absent", "cannot read absent"),
        ("a1 a2 -o a1", "would overwrite"),
    ] {
        says(merge(home.path(), arguments).expect_code(2), &[cause]);
    }
    says(merge(home.path(), "a1 a2 --strict").expect_code(1), &["\"round 200\" never held"]);
    for option in ["--shard=0/2", "--shard=3/2", "--shard=1", "--jobs=0"] {
        run(recording.command("replay").arg(option)).expect_code(2);
    }
}

/// Rounds every number as jq and JavaScript do.
fn through_doubles(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(through_doubles).collect(),
        Value::Object(fields) => fields.into_iter().map(|(k, v)| (k, through_doubles(v))).collect(),
        Value::Number(number) if number.as_u64() > Some(1 << 53) => number.as_f64().into(),
        value => value,
    }
}

#[test]
fn shards_merge_after_a_tool_has_rounded_their_numbers() {
    let (home, recording) = (scratch(), shop("120 10 break"));
    let options = "--keep-going --assert-limit 9007199254740993";
    shards(&recording, options, &home.path().join("s"), 2);
    let whole = merge(home.path(), "s1 s2").expect_code(1).json();
    let shard = read_json(&home.path().join("s1"));
    assert_eq!(through_doubles(shard.clone()), shard);

    // Release 0.1.0 wrote these as numbers.
    let mut old = shard.clone();
    old["shard"]["task"]["to"] =
        serde_json::json!({ "event": u64::MAX, "ticks": u64::MAX, "rip": u64::MAX });
    let rounded = through_doubles(old.clone());
    old["shard"]["task"]["assert_limit"] = 9_007_199_254_740_993_u64.into();
    for version in [old, rounded] {
        std::fs::write(home.path().join("s1"), version.to_string()).unwrap();
        assert_eq!(merge(home.path(), "s1 s2").expect_code(1).json(), whole);
    }
}
