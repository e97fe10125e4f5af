//! Moves a run's recording from the scratch directory to where it is kept, whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use hindsight_kernel::Heartbeat;
use hindsight_replay_log::Writer;

/// Copying this much is a step, as the watchdog counts them.
const STEP_BYTES: u64 = 4 << 20;

/// Never overwrites.
pub fn keep(recording: &Path, place: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(place)?;
    replace(recording, place).inspect_err(|_| drop(fs::remove_dir(place)))
}

/// What is at `place` stays there until the new one is beside it.
pub fn replace(recording: &Path, place: &Path) -> io::Result<()> {
    let place = std::path::absolute(place)?;
    let folder = place.parent().unwrap_or(&place);
    let stage = tempfile::Builder::new().prefix(".hindsight-").suffix(".new").tempdir_in(folder)?;
    let [new, old] = ["new", "old"].map(|name| stage.path().join(name));
    fs::rename(recording, &new).or_else(|_| copy(recording, &new))?;
    fs::rename(&place, &old)?;
    fs::rename(&new, &place).inspect_err(|_| drop(fs::rename(&old, &place)))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        DirBuilder::new().mode(0o700).create(to)?;
        return fs::read_dir(from)?
            .try_for_each(|entry| entry.and_then(|it| copy(&it.path(), &to.join(it.file_name()))));
    }
    let source = File::open(from)?;
    let mut target = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    while io::copy(&mut (&source).take(STEP_BYTES), &mut target)? != 0 {
        Heartbeat::beat();
    }
    Writer::close_file(target)
}
