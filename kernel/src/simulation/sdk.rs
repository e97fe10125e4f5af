//! What a simulation itself must know of Antithesis's SDKs, which write lines of JSON to a file that a variable names.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

const FILE: &str = "ANTITHESIS_SDK_LOCAL_OUTPUT";
const DIRECTORY: &str = "ANTITHESIS_OUTPUT_DIR";
/// The model has that directory. It is on no disk, so no fault strikes there.
pub const ENVIRONMENT: [(&str, &str); 2] =
    [(FILE, "/dev/antithesis/sdk.jsonl"), (DIRECTORY, "/dev/antithesis")];

/// The files that the variables name.
pub fn files(environment: &BTreeMap<OsString, OsString>, directory: &Path) -> Vec<PathBuf> {
    let path = |name| directory.join(&environment[OsStr::new(name)]);
    vec![path(FILE), path(DIRECTORY).join("sdk.jsonl")]
}

#[derive(Clone, Debug, Default)]
pub struct SdkOutput {
    pub lines: Vec<Vec<u8>>,
    /// When one of them first said `setup_complete`.
    pub setup: Option<Duration>,
}

impl SdkOutput {
    pub(super) fn add(&mut self, lines: Vec<Vec<u8>>, now: Duration) {
        let is_setup =
            |line: &Vec<u8>| line.split(|&byte| byte == b'"').nth(1) == Some(b"antithesis_setup");
        self.setup = self.setup.or(lines.iter().any(is_setup).then_some(now));
        self.lines.extend(lines);
    }
}
