//! An incomplete recording never passes, whichever way it is replayed.

use std::fs;

use serde_json::{Value, json};

use super::{Home, expect_words};

#[test]
fn nothing_failing_in_an_incomplete_recording_is_status_5() {
    let home = Home::new();
    home.build("ci/restless.c");
    home.sh("hindsight record -o r --max-size 5M ./restless read 80").expect_code(7);
    home.ok("hindsight pack r -o p");
    let check = |line: &str, report: &str| {
        let outcome = home.sh(&format!("hindsight {line} --report {report} --junit junit"));
        expect_words(&outcome.expect_code(5).stderr, &["incomplete, with no failure"]);
        let report: Value = serde_json::from_slice(&fs::read(home.path(report)).unwrap()).unwrap();
        assert_eq!(json!([report["result"], report["complete"]]), json!(["incomplete", false]));
        let junit = fs::read_to_string(home.path("junit")).unwrap();
        expect_words(&junit, &["<error message=\"the recording is incomplete\""]);
    };
    for options in ["r", "p", "r --jobs 2", "r --no-asserts", "r --resume", "r --to 5"] {
        check(&format!("replay {options}"), "whole");
    }
    check("replay r --shard 1/2", "s1");
    check("replay p --shard 2/2", "s2");
    check("merge s1 s2", "whole");
    // As release 0.1.0 judged them.
    home.ok(r#"sed -i 's/"result": "incomplete"/"result": "passed"/' s1 s2"#);
    check("merge s1 s2", "whole");

    home.sh("hindsight replay r --strict").expect_code(1);
    home.sh("hindsight replay r >/dev/full").expect_code(2);
}
