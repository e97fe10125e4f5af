//! The ways in which a test of system calls is recorded.

use std::fmt;
use std::process::Command;

use super::{platform, platforms, sample};

const FAST_PATH_VARIABLE: &str = "HINDSIGHT_FAST_PATH";

/// A platform to record on, with the fast path on or off.
#[derive(Clone, Copy)]
pub struct Variant {
    pub platform: &'static str,
    pub has_fast_path: bool,
    /// The one platform on which its recording is replayed.
    pub replay_platform: &'static str,
}

/// The last platform without the fast path, where no code runs directly either. Then each platform with it, replayed on the other.
fn all() -> Vec<Variant> {
    let variant = |platform, has_fast_path, replay_platform| Variant {
        platform,
        has_fast_path,
        replay_platform,
    };
    let crossed = platforms().into_iter().rev().zip(platforms());
    let crossed = crossed.map(|(recording, replaying)| variant(recording, true, replaying));
    [variant(platform(), false, platform())].into_iter().chain(crossed).collect()
}

/// Each is printed as it is taken, so the output of a failed test ends with the one that failed.
fn announced(variants: Vec<Variant>) -> impl Iterator<Item = Variant> {
    variants.into_iter().inspect(|variant| eprintln!("[{variant}]"))
}

/// A [`sample`] of those that users must ask for, and then the default.
pub fn variants() -> impl Iterator<Item = Variant> {
    let mut others = all();
    let default = others.remove(1);
    announced([sample(others), vec![default]].concat())
}

/// The variants of one platform, for what does not depend on the platform.
pub fn fast_path_on_and_off() -> impl Iterator<Item = Variant> {
    announced(all()).take(2)
}

impl Variant {
    /// Sets the fast path for `hindsight record`, or for a command that runs it.
    pub fn switch_fast_path(self, command: &mut Command) -> &mut Command {
        if self.has_fast_path {
            command.env_remove(FAST_PATH_VARIABLE)
        } else {
            command.env(FAST_PATH_VARIABLE, "off")
        }
    }

    /// The words of a shell that start `hindsight record`, given the word that names the binary.
    pub fn shell_words(self, hindsight: &str) -> String {
        let name = FAST_PATH_VARIABLE;
        let switch = if self.has_fast_path { format!("-u {name}") } else { format!("{name}=off") };
        format!("env {switch} {hindsight} record --platform {}", self.platform)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { platform, has_fast_path, replay_platform } = self;
        let state = if *has_fast_path { "on" } else { "off" };
        write!(
            f,
            "recorded on {platform} with the fast path {state}, replayed on {replay_platform}"
        )
    }
}
