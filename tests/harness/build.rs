//! Compiles guests.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use super::{Child, Program, checkout, run, scratch};

/// Many tests have the same guest, which is compiled once.
static COMPILED: Mutex<BTreeMap<Build, Arc<OnceLock<Vec<u8>>>>> = Mutex::new(BTreeMap::new());

/// Compiles one file under `tests/guests/` with the default compiler and flags.
pub fn guest(source: &str) -> Program {
    Build::new(source).finish()
}

/// A compiler run: `gcc` for `.c` and `g++` otherwise, with `-g -O1 -pthread -D_GNU_SOURCE`, and
/// with `check.h` and `vassert.h` on the include path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    source: PathBuf,
    compiler: &'static str,
    flags: Vec<OsString>,
}

impl Build {
    /// `source` is absolute, or relative to `tests/guests/`.
    pub fn new(source: impl AsRef<Path>) -> Self {
        let source = checkout("tests/guests").join(source);
        let compiler = if source.extension() == Some("c".as_ref()) { "gcc" } else { "g++" };
        Self { source, compiler, flags: Vec::new() }
    }

    pub fn compiler(mut self, compiler: &'static str) -> Self {
        self.compiler = compiler;
        self
    }

    /// These come last, so they can override the defaults and name libraries or more sources.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    /// The output is named after the source, and is deleted with the last clone of the program.
    #[track_caller]
    pub fn finish(self) -> Program {
        let directory = scratch();
        let output = directory.path().join(self.source.file_stem().expect("a source file"));
        let has_other_files = |flag: &OsString| {
            ["/", "split-dwarf", "coverage"].iter().any(|it| flag.to_string_lossy().contains(it))
        };
        if !self.source.starts_with(checkout("tests")) || self.flags.iter().any(has_other_files) {
            self.compile(&output);
            return Program::new(output).owning(directory);
        }
        let slot = Arc::clone(COMPILED.lock().unwrap().entry(self.clone()).or_default());
        let bytes = slot.get_or_init(|| {
            self.compile(&output);
            std::fs::read(&output).unwrap()
        });
        // If this process wrote it, another test's fork could hold it open and so keep it from running.
        if !output.exists() {
            Child::start(Command::new("install").args(["-m755", "/dev/stdin"]).arg(&output), bytes)
                .wait()
                .expect_code(0);
        }
        Program::new(output).owning(directory)
    }

    #[track_caller]
    fn compile(&self, output: &Path) {
        let mut command = Command::new(self.compiler);
        command.args(["-g", "-O1", "-pthread", "-D_GNU_SOURCE"]);
        command.arg("-I").arg(checkout("tests/guests"));
        command.arg("-I").arg(checkout("vassert-guest/include"));
        run(command.arg(&self.source).arg("-o").arg(output).args(&self.flags)).expect_code(0);
    }
}
