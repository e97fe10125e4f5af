//! Stepping across the places of events that have no count of ticks.

use hindsight_replay_log as log;

use super::*;

/// The place of the last event that has an anchor, and its `rip`.
fn last_anchor(recording: &Recording) -> Option<(String, u64)> {
    let events = (0..).zip(log::Recording::open(recording.path()).unwrap().events().unwrap());
    let anchored =
        events.map(|(number, it)| (number, it.unwrap())).filter(|it| it.1.anchor().is_some());
    anchored.last().map(|(number, it)| (it.moment(number).unwrap().to_string(), it.rip.0))
}

fn step_across(name: &str, end: &str, platform: &str) {
    let program = crate::harness::guest("direct/anchors.c").arg(format!("{name}/{end}"));
    let record = |delay: u32| {
        let recording = program.clone().env("DELAY_MS", delay.to_string()).record("process");
        last_anchor(&recording).map(|anchor| (recording, anchor))
    };
    let Some((recording, (place, rip))) = (0..7).map(|round| 8 << round).find_map(record) else {
        return eprintln!("skipping: this host has no direct execution");
    };
    let is_there = format!("print $pc == {rip}");
    // The first step back is from the next event, in a debugger that has yet to learn where the anchor is.
    let next = (place.split(':').next().unwrap().parse::<u64>().unwrap() + 1).to_string();
    let script: Script = &[
        ("handle SIGALRM stop", &[]),
        (&is_there, &["$1 = 1"]),
        ("set $progress = progress", &[]),
        ("reverse-stepi 5", &[]),
        ("print $progress - progress < 6", &["$2 = 1"]),
        ("stepi 5", &[]),
        (&is_there, &["$3 = 1"]),
        ("print $progress == progress", &["$4 = 1"]),
    ];
    for at in [&place].into_iter().chain((end == "signal").then_some(&next)) {
        converse(&recording, &["--platform", platform, "--at", at], script);
    }
}

#[test]
fn steps_back_from_an_anchor_are_those_that_led_to_it() {
    let cases = [("memory", "signal"), ("interpreter", "thread"), ("recursion", "kill")];
    for ((name, end), platform) in cases.into_iter().zip(platforms().into_iter().rev().cycle()) {
        step_across(name, end, platform);
    }
}

#[test]
#[ignore = "takes minutes: make anchors"]
fn steps_back_from_every_kind_of_anchor() {
    for name in ["memory", "forever", "flags", "vector", "rep", "heap", "recursion", "interpreter"]
    {
        for end in ["signal", "thread", "kill"] {
            platforms().into_iter().for_each(|platform| step_across(name, end, platform));
        }
    }
}
