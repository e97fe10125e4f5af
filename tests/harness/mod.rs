//! Builds guests, and runs them natively, recorded and replayed.
//!
//! ```ignore
//! use crate::harness::{Build, Program, guest};
//!
//! // Passes natively, then gives the same output recorded and replayed in every variant.
//! guest("process/futex.c").arg("wake-order").round_trip();
//! Build::new("process/tls.c").compiler("clang").flags(["-static"]).finish().round_trip();
//!
//! // The same, step by step.
//! for variant in harness::variants() {
//!     Program::new("date").record_as(variant).check_replays();
//! }
//!
//! // What is not about system calls needs only the platforms.
//! for platform in harness::platforms() {
//!     let recording = Program::new("date").record(platform);
//!     let replayed = recording.replay(platform, &["--no-asserts"]);
//!     assert_eq!(replayed.report["result"], "passed");
//! }
//!
//! // Anything else.
//! harness::run(harness::hindsight().arg("doctor")).expect_code(0);
//! ```
//!
//! Every child has a session of its own and a deadline. Nothing is written outside temporary
//! directories and cargo's. `HINDSIGHT_TEST_PLATFORMS=kvm` narrows the platforms.

// Each benchmark uses its own part of the harness.
#![allow(dead_code, unused_imports, unused_macros)]

mod build;
mod child;
mod program;
mod recording;
mod rewrite;
mod variant;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use build::{Build, guest};
pub use child::{Child, Outcome, run};
pub use program::Program;
pub use recording::{Recording, Replayed};
pub use rewrite::rewrite;
pub use tempfile::TempDir;
pub use variant::{Variant, fast_path_on_and_off, variants};

/// Declares tests that each round-trip one case of a guest that uses `process/cases.h`.
macro_rules! round_trips {
    ($source:literal: $($test:ident => $case:literal,)*) => {$(
        #[test]
        fn $test() {
            $crate::harness::guest($source).arg($case).round_trip();
        }
    )*};
}

/// The path of the binary under test.
pub const HINDSIGHT: &str = env!("CARGO_BIN_EXE_hindsight");

/// A bare `hindsight` command. Set `XDG_DATA_HOME` for a verb that uses the data directory.
pub fn hindsight() -> Command {
    let mut command = Command::new(HINDSIGHT);
    command.env_remove("HINDSIGHT_PLATFORM");
    command.env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
    command
}

/// A path in the checkout, which may be read-only.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// An empty directory that is deleted when dropped.
pub fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("hindsight-test-").tempdir().expect("a temporary directory")
}

/// For what does not depend on the platform.
pub fn platform() -> &'static str {
    platforms().pop().expect("there is a platform")
}

/// The names of the platforms to test. Never empty.
pub fn platforms() -> Vec<&'static str> {
    static PLATFORMS: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let mut names = vec!["kvm", "process"];
        if let Ok(chosen) = std::env::var("HINDSIGHT_TEST_PLATFORMS") {
            names.retain(|name| chosen.split(',').any(|choice| choice == *name));
            assert!(!names.is_empty(), "HINDSIGHT_TEST_PLATFORMS={chosen} names no platform");
        } else if let Err(error) = File::options().read(true).write(true).open("/dev/kvm") {
            // Not `eprintln!`, which the test runner hides when tests pass.
            let _ = writeln!(std::io::stderr(), "skipping the kvm platform: /dev/kvm: {error}");
            names.retain(|name| *name != "kvm");
        }
        names
    });
    PLATFORMS.clone()
}

/// One of the ways in which a test could run, always the same for that test. `make test-all` runs them all.
pub fn sample<T>(ways: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut ways = Vec::from_iter(ways);
    if std::env::var_os("HINDSIGHT_TEST_ALL").is_some() {
        return ways;
    }
    let name: usize =
        std::thread::current().name().unwrap_or_default().bytes().map(usize::from).sum();
    vec![ways.swap_remove(name % ways.len())]
}
