//! The parts of a report that detectors add.

use hindsight_vmm::Moment;
use serde::{Deserialize, Serialize};

use super::{Failure, FailureKind, Frame, Report, Scene};

#[derive(Clone, Serialize, Deserialize)]
pub struct Detected {
    pub detectors: Vec<String>,
    /// It is null if they have stopped at the first failure.
    pub suppressed: Option<u64>,
    /// What they could not check, and why.
    pub unchecked: Vec<String>,
}

/// Another moment that a finding has to do with.
#[derive(Clone, Serialize, Deserialize)]
pub struct Related {
    pub role: Role,
    #[serde(flatten)]
    pub scene: Scene,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Allocated,
    Freed,
    OtherAccess,
}

impl FailureKind {
    /// Whether it is a detector's, and not an assertion's.
    pub fn is_finding(self) -> bool {
        !matches!(self, Self::False | Self::AssertionCrashed | Self::AssertionTimeout)
    }

    /// As JSON has it.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

impl Failure {
    /// Whether it is a leak, and its moment. A leak shows only at the end, so those come last.
    pub fn order(&self) -> (bool, Option<Moment>) {
        (self.kind == FailureKind::Leak, Moment::parse(&self.scene.moment))
    }
}

impl Frame {
    /// Whether it is of the toolchain's libraries, and so says little about the program.
    pub fn is_runtime(&self) -> bool {
        let has = |text: &Option<String>, parts: &[&str]| {
            text.as_ref().is_some_and(|text| parts.iter().any(|it| text.contains(it)))
        };
        matches!(self.function.as_deref(), Some("_start" | "__rust_try"))
            || has(
                &self.module,
                &[
                    "/libc.so",
                    "/ld-",
                    "/libstdc++",
                    "/libc++",
                    "/libgcc",
                    "/libjemalloc",
                    "/libasan",
                    "/libubsan",
                    "/libtsan",
                ],
            )
            || has(
                &self.file,
                &[
                    "/usr/include/",
                    "/include/c++/",
                    "/usr/lib/",
                    "/rustc/",
                    "/rust/deps/",
                    "/.cargo/registry/",
                    "/src/runtime/",
                ],
            )
    }
}

impl Scene {
    /// The innermost that is the program's own, or else the innermost.
    pub fn own_frame(&self) -> Option<&Frame> {
        self.backtrace.iter().find(|frame| !frame.is_runtime()).or(self.backtrace.first())
    }
}

impl Report {
    pub fn has_failed_assertion(&self) -> bool {
        self.failures.iter().any(|failure| !failure.kind.is_finding())
    }

    /// Puts findings among the failed assertions. A replay that stops at its first failure has not come to those after it.
    pub(crate) fn add_findings(
        &mut self,
        mut findings: Vec<Failure>,
        detected: Detected,
        keeps_going: bool,
    ) {
        let stop = self.failures.first().map(Failure::order).filter(|_| !keeps_going);
        findings.retain(|finding| stop.is_none_or(|stop| finding.order() < stop));
        self.detected = Some(match stop {
            Some(_) => Detected { suppressed: None, unchecked: Vec::new(), ..detected },
            None => detected,
        });
        self.failures.extend(findings);
        self.failures.sort_by_cached_key(Failure::order);
    }
}
