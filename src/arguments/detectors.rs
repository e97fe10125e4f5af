//! The options for the detectors, which `replay`, `debug` and `explore` share.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use hindsight_analysis::{Detection, Suppressions};
use hindsight_detectors::{Signature, Wanted};

#[derive(Args)]
pub struct DetectorArguments {
    /// Look for these kinds of bug, which needs no assertion
    #[arg(long, value_enum, value_name = "KINDS", value_delimiter = ',', ignore_case = true)]
    detect: Vec<Kind>,
    /// Leave out the findings that this file of Valgrind's suppressions names (repeatable)
    #[arg(long, value_name = "FILE", requires = "detect")]
    suppress: Vec<PathBuf>,
    /// Check the blocks of an allocator's function too, such as 'arena_get(pool, size)' (repeatable)
    #[arg(long, value_name = "FUNCTION(ARGUMENTS)", requires = "detect")]
    allocator: Vec<Signature>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    /// Accesses outside blocks and after their free, and bad frees
    Heap,
    /// Blocks that nothing points to when a process ends
    Leaks,
    /// Data races, whether or not the recorded schedule suffered from them
    Races,
    All,
}

impl DetectorArguments {
    /// It reads the suppressions.
    pub fn detection(&self) -> Result<Option<Detection>> {
        let mut suppressions = Suppressions::default();
        self.suppress.iter().try_for_each(|path| suppressions.read(path))?;
        let [heap, leaks, races] = [Kind::Heap, Kind::Leaks, Kind::Races]
            .map(|kind| self.detect.iter().any(|&it| it == kind || it == Kind::All));
        let wanted = Wanted { heap, leaks, races, allocators: self.allocator.clone() };
        let shape_of = hindsight_kernel::syscall_shape;
        Ok((!self.detect.is_empty()).then_some(Detection { wanted, suppressions, shape_of }))
    }

    /// The same options again.
    pub fn words(&self) -> Vec<OsString> {
        let kinds = self
            .detect
            .iter()
            .filter_map(ValueEnum::to_possible_value)
            .map(|it| ("--detect", it.get_name().into()));
        let files = self.suppress.iter().map(|it| ("--suppress", it.into()));
        let allocators = self.allocator.iter().map(|it| ("--allocator", it.to_string().into()));
        kinds
            .chain(files)
            .chain(allocators)
            .flat_map(|(name, value)| [name.into(), value])
            .collect()
    }

    /// The files that it reads.
    pub fn inputs(&self) -> &[PathBuf] {
        &self.suppress
    }
}
