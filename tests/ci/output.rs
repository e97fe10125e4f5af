//! Whatever reaches the recorder's standard output or error is replayed, and nothing else is.

use super::Home;
use crate::harness::run;

#[track_caller]
fn expect_replayed(home: &Home, stdout: &str, stderr: &str) {
    let replayed = home.ok("hindsight replay r --no-progress && rm -r r");
    let (own_stderr, _summary) = replayed.stderr.split_once("hindsight: ").unwrap();
    assert_eq!((&*replayed.stdout, own_stderr), (stdout, stderr));
}

#[test]
fn output_through_a_passed_descriptor_is_replayed_with_no_kcmp() {
    let home = Home::new();
    home.build("ci/roundabout.c");
    for redirection in ["", "2>&1 | cat", ">/dev/null 2>&1"] {
        let record = "./roundabout refuse-kcmp hindsight record -o r ./roundabout";
        home.ok(&format!("{record} {redirection}"));
        expect_replayed(&home, "peeked\npassed\n", "peeked error\npassed error\n");
    }
    home.ok("hindsight run -o r ./roundabout");
    expect_replayed(&home, "peeked\npassed\n", "peeked error\npassed error\n");
}

#[test]
fn output_through_another_descriptor_or_name_is_replayed() {
    let home = Home::new();
    home.build("ci/roundabout.c");
    let record = "./roundabout refuse-kcmp hindsight record -o r sh -c";
    let script = "echo three >&3; echo four >&4; echo named >>out; echo other >>other";
    home.ok(&format!("{record} '{script}' >>out 2>>err 3>&1 4>&2"));
    expect_replayed(&home, "three\nnamed\n", "four\n");
    home.ok(&format!("{record} 'echo seen; echo unseen >/dev/null' >/dev/null"));
    expect_replayed(&home, "seen\n", "");
}

#[test]
fn output_to_a_terminal_that_is_opened_again_is_replayed() {
    let home = Home::new();
    home.build("ci/roundabout.c");
    let words = ["terminal", "hindsight", "record", "-o", "r", "./roundabout"];
    run(home.command(home.path("roundabout")).args(words)).expect_code(0);
    expect_replayed(&home, "by name\n", "in place of standard error\n");
}
