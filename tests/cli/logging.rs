//! `HINDSIGHT_LOG`.

use crate::harness::{Program, platform, run};

#[test]
fn diagnostics_go_to_standard_error_for_the_parts_that_are_named() {
    let recording = Program::new("echo").arg("hello").record(platform());
    let replay = |filter: &str| {
        let outcome = run(recording.command("replay").env("HINDSIGHT_LOG", filter));
        assert_eq!(outcome.expect_code(0).stdout, "hello\n");
        outcome.stderr
    };
    assert!(!replay("").contains("DEBUG"));
    let chosen = replay("hindsight_timeline=debug");
    assert!(
        chosen.contains("taking a checkpoint") && !chosen.contains("hindsight_vmm"),
        "{chosen}"
    );
    assert!(replay("trace").contains("applying"));
    assert!(
        replay("hindsight=loud").contains("HINDSIGHT_LOG is \"hindsight=loud\", and is ignored")
    );
}
