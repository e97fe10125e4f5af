//! The options for checks that were written after the recording.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use hindsight_analysis::{AnalysisError, CheckAt, CheckRequest, link_checks};
use hindsight_replay_log::Recording;
use hindsight_symbols::Search;
use hindsight_vmm::Checks;

use crate::terminal;
use crate::text::shell_word;

#[derive(Args, Clone, Default)]
pub struct CheckArguments {
    /// Evaluate the C function CHECK as an assertion at every entry of FUNCTION (repeatable)
    #[arg(long, value_name = "FUNCTION=CHECK", value_parser = parse, conflicts_with = "no_asserts")]
    pub check_at: Vec<CheckAt>,
    /// Load a shared library that only checks can see (repeatable)
    #[arg(long, value_name = "LIB.so", requires = "check_at")]
    pub check_lib: Vec<PathBuf>,
    /// Promise that the libraries keep no model, so that seeks and jobs may leave checks out
    #[arg(long, requires = "check_lib")]
    pub stateless_checks: bool,
}

/// The last `=` counts, since FUNCTION may be `operator==`.
fn parse(text: &str) -> Result<CheckAt, &'static str> {
    let parts = text.rsplit_once('=').map(|(function, check)| (function.trim(), check.trim()));
    let (function, check) =
        parts.filter(|it| !it.0.is_empty() && !it.1.is_empty()).ok_or("expected FUNCTION=CHECK")?;
    Ok(CheckAt { function: function.to_owned(), check: check.to_owned() })
}

impl CheckArguments {
    pub fn link(
        &self,
        recording: &Recording,
        search: &Search,
    ) -> Result<Option<&'static Checks>, AnalysisError> {
        let (checks, libraries) = (&self.check_at, &self.check_lib);
        let request = CheckRequest { checks, libraries, is_stateless: self.stateless_checks };
        link_checks(&request, recording, search, &mut |warning| terminal::warn(warning))
    }

    /// As they are written in a command, each after a space.
    pub fn words(&self) -> String {
        let libraries = self
            .check_lib
            .iter()
            .map(|path| format!(" --check-lib={}", shell_word(path.as_os_str().as_bytes())));
        let checks = self.check_at.iter().map(|it| {
            format!(
                " --check-at={}",
                shell_word(format!("{}={}", it.function, it.check).as_bytes())
            )
        });
        libraries
            .chain(checks)
            .chain(self.stateless_checks.then(|| " --stateless-checks".to_owned()))
            .collect()
    }
}
