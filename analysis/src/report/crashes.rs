//! The crashes of the recorded program. They are no failures of the replay.

use hindsight_symbols::SIGNAL_FRAME;
use hindsight_vmm::Moment;
use serde::{Deserialize, Serialize};

use super::{Report, Scene};

/// How many are listed, and how many of those have their origins looked for.
pub const MOST_CRASHES: usize = 100;
pub const MOST_ORIGINS: usize = 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Crash {
    pub kind: CrashKind,
    pub signal: Option<u8>,
    pub message: String,
    #[serde(flatten)]
    pub scene: Scene,
    /// From the crash backward.
    pub origin: Vec<Hop>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CrashKind {
    Signal,
    Panic,
    Exception,
    Sanitizer,
}

/// A place at which a value was moved or made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    pub value: String,
    /// What made it, unless that was an instruction.
    pub by: Option<String>,
    #[serde(flatten)]
    pub scene: Scene,
}

impl Crash {
    pub fn moment(&self) -> Option<Moment> {
        Moment::parse(&self.scene.moment)
    }

    /// Takes in a later crash of its thread if that is only more of the same, and says whether it has.
    fn absorb(&mut self, later: &Self) -> bool {
        let has = |part| {
            later
                .scene
                .backtrace
                .iter()
                .any(|it| it.function.as_ref().is_some_and(|name| name.contains(part)))
        };
        match (self.kind, later.kind) {
            (CrashKind::Signal, CrashKind::Sanitizer) if has(SIGNAL_FRAME) => {
                self.message += &format!("\n{}", later.message)
            }
            (CrashKind::Panic, CrashKind::Signal) if has("panic") => self.signal = later.signal,
            (CrashKind::Sanitizer, CrashKind::Signal) if has("sanitizer") => {
                self.signal = later.signal
            }
            _ => return false,
        }
        true
    }
}

impl Report {
    pub fn add_crashes(&mut self, more: Vec<Crash>) {
        let mut all = [std::mem::take(&mut self.crashes), more].concat();
        all.sort_by_cached_key(Crash::moment);
        for crash in all {
            let earlier = self.crashes.iter_mut().rfind(|it| it.scene.tid == crash.scene.tid);
            if !earlier.is_some_and(|earlier| earlier.absorb(&crash)) {
                self.crashes.push(crash);
            }
        }
        self.crashes.truncate(MOST_CRASHES);
        self.crashes.iter_mut().skip(MOST_ORIGINS).for_each(|crash| crash.origin.clear());
    }
}
