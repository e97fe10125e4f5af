//! `hindsight doctor`: tries each thing that the other verbs need.

mod recording;

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use hindsight_replay_log::{FORMAT_VERSION, user_cache};
use hindsight_vmm::{CpuLevel, PlatformKind, Probe, VirtualCpu};

use crate::arguments::DoctorArguments;
use crate::status::Status;
use crate::{data_directory, terminal};

pub fn run(arguments: &DoctorArguments) -> Result<Status> {
    let release = format!("{}, recording format {FORMAT_VERSION}", env!("CARGO_PKG_VERSION"));
    let mut rows = vec![("hindsight", release)];
    let probes = PlatformKind::ALL.map(|platform| (platform.name(), platform.probe()));
    for (name, probe) in &probes {
        let state = probe.as_ref().map_or_else(|error| format!("unavailable: {error}"), describe);
        rows.push((name, state));
    }
    rows.push(("auto", format!("picks {}", PlatformKind::auto().name())));

    let usual = VirtualCpu::new(CpuLevel::V3).feature_names();
    let mut more = VirtualCpu::new(CpuLevel::Host).feature_names();
    more.retain(|name| !usual.contains(name));
    let more = if more.is_empty() { "nothing".to_owned() } else { more.join(" ") };
    rows.push(("cpu", usual.join(" ")));
    rows.push(("--cpu host", format!("adds {more}")));

    rows.push(("gdb", gdb_version()));
    let directory = data_directory::path().map(|path| path.display().to_string());
    rows.push(("recordings", directory.unwrap_or_else(|error| error.to_string())));
    let cache = user_cache().map(|path| path.display().to_string());
    rows.push(("cache", cache.unwrap_or_else(|| "none: set HOME or XDG_CACHE_HOME".to_owned())));
    terminal::answer(terminal::table(&rows))?;
    ensure!(probes.iter().any(|(_, probe)| probe.is_ok()), "no platform works on this machine");
    match &arguments.recording {
        Some(path) => recording::examine(path, &arguments.debug_info),
        None => Ok(Status::Passed),
    }
}

fn describe(probe: &Probe) -> String {
    let how = if probe.software { ", emulated in software" } else { "" };
    format!("works{how}; an exit takes {:.1} µs", probe.exit_time.as_secs_f64() * 1e6)
}

fn gdb_version() -> String {
    match Command::new("gdb").arg("--version").stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned()
        }
        Ok(output) => format!("unavailable: `gdb --version` ended with {}", output.status),
        Err(error) => format!("unavailable, and `hindsight debug` needs it: {error}"),
    }
}
