//! `hindsight doctor REC`: whether this machine can replay a recording, and show its source.

use std::path::Path;

use anyhow::{Result, bail};
use hindsight_replay_log::{CpuDescription, IndexedFile, Recording};
use hindsight_symbols::{Search, Symbols};
use hindsight_vmm::{VirtualCpu, VmmError};

use crate::attachments::search_in;
use crate::debug_info::DebugInfoArguments;
use crate::status::Status;
use crate::{data_directory, terminal, verify};

/// A build may have run hundreds.
const MOST_PROGRAMS: usize = 20;

pub fn examine(path: &Path, places: &DebugInfoArguments) -> Result<Status> {
    let path = data_directory::locate(path);
    let recording = Recording::open(&path)?;
    let index = match verify::check(&recording) {
        Ok(index) => index,
        Err(status) => return Ok(status),
    };
    let header = recording.header();
    let CpuDescription { vendor, brand, features } = &header.cpu;
    let missing = VirtualCpu::from_names(features).err();
    let ending = if index.trailer().is_some() { "complete" } else { "incomplete" };
    let mut rows = vec![
        ("recording", format!("{}, intact and {ending}", path.display())),
        ("made by", format!("hindsight {} on {}, {brand}", header.release, header.platform)),
        ("needs", features.join(" ")),
    ];
    if *vendor != VirtualCpu::vendor() {
        let risk = "a program that uses approximate reciprocals or x87 transcendentals may diverge";
        rows.push(("vendor", format!("{vendor}, and this is {}: {risk}", VirtualCpu::vendor())));
    }
    let search = search_in(&recording, places.search())?;
    for file in index.files().iter().filter(|file| file.is_program).take(MOST_PROGRAMS) {
        rows.push(("program", describe(&recording, file, &search)?));
    }
    let verdict = if missing.is_none() { "this machine can replay it" } else { "not on this CPU" };
    rows.push(("replay", verdict.to_owned()));
    terminal::answer(format!("\n{}", terminal::table(&rows)))?;
    if let Some(missing) = missing {
        bail!("{}; `record --cpu x86-64-v2` needs less", VmmError::MissingFeatures(missing));
    }
    Ok(Status::Passed)
}

fn describe(recording: &Recording, file: &IndexedFile, search: &Search) -> Result<String> {
    let name = file.names.first().map_or(&[][..], Vec::as_slice);
    let stored = recording.open_file(file.hash)?.path;
    let sources = Symbols::new(search.clone()).source_files(&stored, name);
    let found = sources.iter().filter(|source| source.found.is_some()).count();
    let state = match sources.len() {
        0 => "no debug information".to_owned(),
        all => format!("debug information, {found} of {all} sources found"),
    };
    Ok(format!("{}: {state}", String::from_utf8_lossy(name)))
}
