//! `hindsight vendor`. The binary carries the crate, so a project needs neither a checkout nor a registry.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::status::Status;
use crate::terminal;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../vassert-guest/", $name)))),*] };
}

/// The crate's own takes these from the workspace.
const MANIFEST: &str = concat!(
    "# Written by `hindsight vendor`. To upgrade, remove this directory and run that again.\n",
    "[package]\nname = \"vassert-guest\"\nedition = \"2024\"\npublish = false\n",
    concat!("version = \"", env!("CARGO_PKG_VERSION"), "\"\n"),
    concat!("license = \"", env!("CARGO_PKG_LICENSE"), "\"\n"),
);

pub fn run(directory: &Path) -> Result<Status> {
    let sources = files!(
        "LICENSE-APACHE",
        "LICENSE-MIT",
        "src/abi.rs",
        "src/body.rs",
        "src/choice.rs",
        "src/lib.rs"
    );
    let write = || {
        directory.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::create_dir(directory).and_then(|()| fs::create_dir(directory.join("src")))?;
        sources
            .iter()
            .chain(&[("Cargo.toml", MANIFEST)])
            .try_for_each(|(name, text)| fs::write(directory.join(name), text))
    };
    write().with_context(|| format!("cannot create {}", directory.display()))?;
    terminal::say("add this to [dependencies] in Cargo.toml, with the path as seen from there:");
    terminal::answer(format!(
        "vassert-guest = {{ path = {} }}\n",
        serde_json::json!(directory.to_string_lossy())
    ))?;
    Ok(Status::Passed)
}
