//! A Landlock ruleset that refuses to execute any file, or to change those that are not named.
//!
//! Helpers run from a memfd, which is in no file system and so outside Landlock: see landlock(7).
//! Where no memfd may run, they have a file, which is the one exception.

use std::io;
use std::path::PathBuf;

use landlock::{AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset};
use landlock::{RulesetAttr, RulesetCreatedAttr, RulesetError, make_bitflags};

/// Linux before 6.2 cannot refuse truncation, and the ruleset then goes without that.
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate});
const CHANGE_DIRECTORY: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{RemoveDir | RemoveFile | MakeDir | MakeReg});
const NEVER: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{MakeChar | MakeBlock | MakeSock | MakeFifo | MakeSym});

/// False where the kernel lacks Landlock, or a container withholds it.
pub fn is_available() -> bool {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(AccessFs::Execute).is_ok()
}

pub fn restrict(writable: &[PathBuf]) -> io::Result<()> {
    if is_available() { enforce(writable).map_err(io::Error::other) } else { Ok(()) }
}

fn enforce(writable: &[PathBuf]) -> Result<(), RulesetError> {
    let handled = WRITE | CHANGE_DIRECTORY | NEVER | AccessFs::Execute;
    let mut ruleset = Ruleset::default().handle_access(handled)?.create()?;
    for path in writable {
        let Ok(parent) = PathFd::new(path) else { continue };
        let allowed = if path.is_dir() { WRITE | CHANGE_DIRECTORY } else { WRITE };
        ruleset = ruleset.add_rule(PathBeneath::new(parent, allowed))?;
    }
    if let Some(file) = hindsight_vmm::helper_file() {
        ruleset = ruleset.add_rule(PathBeneath::new(file, AccessFs::Execute))?;
    }
    ruleset.restrict_self().map(drop)
}
