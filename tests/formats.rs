//! Format 1 is frozen: the recordings in `tests/formats/1/` must replay for ever.
//!
//! If one of these fails, mend the code. Never record them again.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::{Replayed, checkout, guest, hindsight, platform, platforms, run, scratch};
use hindsight_replay_log::{Backing, Cause, Content, Effect, Exception, ExitStatus, Instruction};
use hindsight_replay_log::{Recording, Register, Stream};
use hindsight_vmm::VirtualCpu;
use serde::de::DeserializeOwned;
use serde_json::json;

struct Frozen {
    name: &'static str,
    digest: &'static str,
    stdout: &'static str,
    /// What the program wrote there, among Hindsight's own lines.
    stderr: &'static str,
}

const FROZEN: [Frozen; 5] = [
    Frozen {
        name: "processor",
        digest: "ba28767431e43caa73d0380fdfe652b8",
        stdout: "instructions\ndivide\ndebug\ninterrupt\ninvalid opcode\nstack segment\n\
                 general protection\npage\nx87\n",
        stderr: "",
    },
    Frozen {
        name: "memory",
        digest: "1c33a8276e9a1c42bd5f604ae242c3aa",
        stdout: "private memory\nbefore\nafter!\n",
        stderr: "after!\n",
    },
    Frozen {
        name: "family",
        digest: "ef9ba0d7be9fdfb5b33032d2ba8dc9db",
        stdout: "preempted\nexecuted\nwaited\n",
        stderr: "",
    },
    Frozen {
        name: "simd",
        digest: "590b0ce48ecf495eddc18bb91a4e8f0f",
        stdout: "SIMD\n",
        stderr: "",
    },
    Frozen {
        name: "wide",
        digest: "02cadee3a59298816a555e449dac867d",
        stdout: "signal\nsegments\npieces\n",
        stderr: "",
    },
];

/// Format 2 is not frozen yet, so new recordings stand for it. Each is of a guest and its argument.
const UNFROZEN: [(&str, &str); 6] = [
    ("direct/anchors.c", "interpreter/signal"),
    ("real/parallel.c", "big_heap"),
    ("mappings/cost.c", "growing_window"),
    ("real/shot.c", "by_a_pipe"),
    ("real/memory.c", "unseen_write"),
    ("real/memory.c", "own_memfd"),
];

fn path(name: &str) -> PathBuf {
    checkout("tests/formats/1").join(name)
}

/// A replay may leave checkpoints in its recording.
fn verified_copy(name: &str) -> crate::harness::Recording {
    let home = scratch();
    run(Command::new("cp").arg("-r").arg(path(name)).arg(home.path())).expect_code(0);
    let copied = home.path().join(name);
    let verified = run(hindsight().arg("verify").arg(&copied));
    verified.expect_code(0);
    crate::harness::Recording::new(home, copied, verified)
}

#[test]
fn frozen_recordings_replay_to_their_digests_and_output() {
    for Frozen { name, digest, stdout, stderr } in FROZEN {
        if name == "simd" && VirtualCpu::is_emulated() {
            eprintln!("leaving out {name}: QEMU's CPU raises no SIMD exception");
            continue;
        }
        if name == "wide" && !is_x86_feature_detected!("avx2") {
            eprintln!("leaving out {name}: this CPU has no AVX2");
            continue;
        }
        for platform in platforms() {
            let replayed = verified_copy(name).replay(platform, &[]);
            assert_eq!(replayed.outcome.expect_code(0).stdout, stdout);
            assert!(replayed.outcome.stderr.contains(stderr), "{}", replayed.outcome);
            assert_eq!(replayed.report["digest"], digest, "{name} on {platform}");
        }
    }
}

#[test]
fn frozen_assertions_give_their_verdicts() {
    for platform in platforms() {
        let Replayed { outcome, report } =
            verified_copy("asserting").replay(platform, &["--keep-going"]);
        assert_eq!(outcome.expect_code(1).stdout, "asserted\n");
        assert!(outcome.stderr.contains("] logged\n"), "{outcome}");
        assert_eq!(report["digest"], "890915df3525209035fe67fb101fe941");
        assert_eq!(report["assertions"], json!({ "evaluated": 6, "failed": 2, "skipped": 0 }));
        let sometimes = json!([{ "name": "never", "held": 0 }, { "name": "undone", "held": 1 }]);
        assert_eq!(report["sometimes"], sometimes);
        let (first, second) = (&report["failures"][0], &report["failures"][1]);
        assert_eq!((&first["line"], &first["message"]), (&json!(20), &json!("a message")));
        assert_eq!(second["expression"], "counter != 0");
        assert_eq!(second["blame"][0]["moment"], "0:0:0x400257");
    }
}

/// It has an attached file, and a directory that a `..` in the source's path needs.
#[test]
fn a_frozen_pack_brings_its_sources() {
    let (cache, mut command) = (scratch(), hindsight());
    command.arg("replay").arg(path("sources.pack")).env("XDG_CACHE_HOME", cache.path());
    let (outcome, found) = (run(&mut command), "/sources/absolute/tmp/hindsight-formats/build/../");
    assert!(outcome.expect_code(1).stderr.contains(&format!("{found}vassert.h:192")), "{outcome}");
}

#[test]
fn a_frozen_pack_replays() {
    let (cache, Frozen { stdout, .. }) = (scratch(), &FROZEN[2]);
    let mut command = hindsight();
    command.arg("replay").arg(path("family.pack")).env("XDG_CACHE_HOME", cache.path());
    assert_eq!(run(&mut command).expect_code(0).stdout, *stdout);
}

/// The variants that have been seen, each as `Type::Variant`.
#[derive(Default)]
struct Seen(BTreeSet<String>);

fn type_name<T>() -> &'static str {
    std::any::type_name::<T>().rsplit("::").next().unwrap()
}

impl Seen {
    fn add<T: Debug>(&mut self, value: &T) {
        let variant: String =
            format!("{value:?}").chars().take_while(|c| c.is_alphanumeric()).collect();
        self.0.insert(format!("{}::{variant}", type_name::<T>()));
    }

    /// Serde lists every variant when it meets an unknown one, so a new one cannot be forgotten.
    fn lacks<T: DeserializeOwned>(&self) -> Vec<String> {
        let complaint = serde_json::from_str::<T>("\"?\"").err().unwrap().to_string();
        let variants: Vec<_> = complaint.split('`').skip(3).step_by(2).collect();
        assert!(variants.len() > 1, "{complaint}");
        let names = variants.iter().map(|variant| format!("{}::{variant}", type_name::<T>()));
        names.filter(|name| !self.0.contains(name)).collect()
    }
}

#[test]
fn frozen_recordings_hold_every_kind_of_event_and_effect() {
    let mut seen = Seen::default();
    let new = UNFROZEN.map(|(source, case)| guest(source).arg(case).record(platform()));
    let service = |last: &str, words| {
        guest("ci/service.c").args(words).record_option(last).record_option("--counted")
    };
    let windows = [service("--last=50ms", ["400", ""]), service("--last=1h", ["0", "compute"])];
    let new = Vec::from_iter(new.into_iter().chain(windows.map(|it| it.record(platform()))));
    let home = scratch();
    let simulated = home.path().join("simulated");
    run(hindsight().args(["run", "-o"]).arg(&simulated).arg("true")).expect_code(0);
    let frozen = FROZEN.iter().map(|it| path(it.name)).chain([simulated]);
    for path in frozen.chain(new.iter().map(|it| it.path().into())) {
        for event in Recording::open(&path).unwrap().events().unwrap() {
            let event = event.unwrap();
            seen.add(&event.cause);
            match &event.cause {
                Cause::Instruction(instruction) => seen.add(instruction),
                Cause::Fault(exception) => seen.add(exception),
                _ => {}
            }
            for effect in &event.effects {
                seen.add(effect);
                match effect {
                    Effect::Registers { values, .. } => {
                        values.iter().for_each(|(register, _)| seen.add(register));
                    }
                    Effect::Map { backing, .. } => seen.add(backing),
                    Effect::CreateObject { content, .. } => seen.add(content),
                    Effect::EndProcess { status, .. } => seen.add(status),
                    Effect::Output { stream, .. } => seen.add(stream),
                    _ => {}
                }
            }
        }
    }
    let lacking = [
        seen.lacks::<Cause>(),
        seen.lacks::<Instruction>(),
        seen.lacks::<Exception>(),
        seen.lacks::<Effect>(),
        seen.lacks::<Register>(),
        seen.lacks::<Backing>(),
        seen.lacks::<Content>(),
        seen.lacks::<ExitStatus>(),
        seen.lacks::<Stream>(),
    ];
    // The reader gives format 1's output as today's.
    assert_eq!(
        lacking.concat(),
        ["Effect::UncheckedOutput"],
        "add a guest that logs the new variant to `UNFROZEN`"
    );
}
