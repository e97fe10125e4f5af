//! `hindsight doctor`: tries each thing that the other verbs need.

mod obstacles;
mod recording;
mod trial;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use hindsight_cache::user_cache;
use hindsight_gdb_bridge::{BridgeError, gdb_lacks_xml};
use hindsight_replay_log::FORMAT_VERSION;
use hindsight_vmm::{CpuLevel, PlatformKind, Probe, VirtualCpu};

use self::trial::Trial;
use crate::arguments::DoctorArguments;
use crate::status::Status;
use crate::{data_directory, terminal};

pub fn run(arguments: &DoctorArguments) -> Result<Status> {
    arguments.identities.load()?;
    let release = format!("{}, recording format {FORMAT_VERSION}", env!("CARGO_PKG_VERSION"));
    let mut rows = vec![("hindsight", release)];
    let (trial, mut working, mut complaints) = (Trial::new()?, Vec::new(), String::new());
    for platform in PlatformKind::ALL {
        let state = match try_platform(&trial, platform) {
            Ok(probe) => {
                working.push(platform);
                describe(&probe)
            }
            Err(error) => {
                complaints += &format!("{error:#}\n");
                let cure = obstacles::of_kvm().filter(|_| platform == PlatformKind::Kvm);
                format!(
                    "unavailable: {error:#}{}",
                    cure.map(|it| format!("; {it}")).unwrap_or_default()
                )
            }
        };
        rows.push((platform.name(), state));
    }
    let auto = PlatformKind::auto();
    let instead = working.first().filter(|_| !working.contains(&auto));
    let instead = instead.map(|it| format!(", which fails; set HINDSIGHT_PLATFORM={}", it.name()));
    rows.push(("auto", format!("picks {}{}", auto.name(), instead.unwrap_or_default())));
    if !working.contains(&PlatformKind::Process) {
        rows.extend(obstacles::of_recording(&complaints).into_iter().map(|it| ("obstacle", it)));
    }

    let usual = VirtualCpu::new(CpuLevel::V3).feature_names();
    let mut more = VirtualCpu::new(CpuLevel::Host).feature_names();
    more.retain(|name| !usual.contains(name));
    let more = if more.is_empty() { "nothing".to_owned() } else { more.join(" ") };
    rows.push(("cpu", usual.join(" ")));
    rows.push(("--cpu host", format!("adds {more}")));

    rows.push(("gdb", try_gdb(&trial, working.last().copied())));
    let directory = data_directory::path().map(|path| try_directory(&path, "XDG_DATA_HOME"));
    rows.push(("recordings", directory.unwrap_or_else(|error| error.to_string())));
    let cache = user_cache().map(|path| try_directory(&path, "XDG_CACHE_HOME"));
    rows.push(("cache", cache.unwrap_or_else(|| "none: set HOME or XDG_CACHE_HOME".to_owned())));
    terminal::answer(terminal::table(&rows))?;
    ensure!(!working.is_empty(), "no platform works on this machine");
    match &arguments.recording {
        Some(path) => recording::examine(path, &arguments.debug_info),
        None => Ok(Status::Passed),
    }
}

fn describe(probe: &Probe) -> String {
    let how = if probe.software { ", emulated in software" } else { "" };
    format!("works{how}; an exit takes {:.1} µs", probe.exit_time.as_secs_f64() * 1e6)
}

/// Only a platform that has recorded and replayed a program works.
fn try_platform(trial: &Trial, platform: PlatformKind) -> Result<Probe> {
    let probe = platform.probe()?;
    trial.record_and_replay(platform).map(|()| probe)
}

/// `platform` is one that works, if any does.
fn try_gdb(trial: &Trial, platform: Option<PlatformKind>) -> String {
    let version = match trial::run(Command::new("gdb").arg("--version")) {
        Ok(text) => text.lines().next().unwrap_or_default().to_owned(),
        Err(error) => {
            return format!("unavailable, and `hindsight debug` needs it: {error}; install gdb");
        }
    };
    if gdb_lacks_xml("gdb".as_ref()) {
        return format!("unusable: {version}: {}", BridgeError::GdbWithoutXml);
    }
    match platform.map(|platform| trial.debug(platform)) {
        Some(Ok(())) => format!("works; {version}"),
        Some(Err(error)) => format!("unusable: {version}: {error:#}"),
        None => format!("{version}; not tried, as nothing could be recorded"),
    }
}

/// `variable` names another place.
fn try_directory(path: &Path, variable: &str) -> String {
    match trial::write_in(path) {
        Ok(()) => path.display().to_string(),
        Err(error) => format!("{}: cannot be written: {error}; set {variable}", path.display()),
    }
}
