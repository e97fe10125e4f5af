//! Makes the files that the workloads read.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use crate::bench::{Bench, checkout};

/// Copies a file of `programs/` to the scratch directory, with each value in place of its `:name`.
pub fn write_program(bench: &Bench, file: &str, values: &[(&str, &str)]) -> Result<()> {
    let mut source = fs::read_to_string(checkout("benches/overhead/programs").join(file))?;
    for (name, value) in values {
        source = source.replace(&format!(":{name}"), value);
    }
    Ok(fs::write(bench.path(file), source)?)
}

/// Gives a folder that is slow to fill, and so is kept for later runs of the benchmark.
pub fn kept(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<String> {
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR")).join("overhead-inputs");
    let folder = parent.join(name);
    if !folder.exists() {
        fs::create_dir_all(&parent)?;
        let unfinished = tempfile::tempdir_in(parent)?;
        fill(unfinished.path())?;
        write_back(unfinished.path())?;
        fs::rename(unfinished.keep(), &folder)?;
    }
    word(&folder)
}

/// Has the file system write what it still owes the disk, so that it does not during a timed run.
pub fn write_back(folder: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}

/// A path as a word of a command line.
pub fn word(path: &Path) -> Result<String> {
    Ok(path.to_str().with_context(|| format!("{path:?} is not UTF-8"))?.to_owned())
}

/// Always the same made-up words, a few of them common and most of them rare, as in prose.
pub fn text(bytes: usize) -> Vec<u8> {
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        usize::try_from(state >> 33).expect("31 bits") % bound
    };
    let letters = b"eeeettaaooiinnsshrdlcumwfgypbvk";
    let words: Vec<Vec<u8>> = (0..1 << 15)
        .map(|_| (0..2 + below(8)).map(|_| letters[below(letters.len())]).collect())
        .collect();
    let mut text = Vec::new();
    while text.len() < bytes {
        let commonest = words.len() >> below(15);
        text.extend(&words[below(commonest)]);
        text.push(if below(12) == 0 { b'\n' } else { b' ' });
    }
    text
}
