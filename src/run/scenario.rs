//! From the command line to what the kernel needs for a simulation.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hindsight_kernel::{FaultLimits, FaultsFrom, MOST_NODES, Plan, Scenario, User};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getgroups, getrlimit, setrlimit};

use crate::arguments::ModelOptions;
use crate::{data_directory, terminal};

/// `own_files` are those that Hindsight writes, which the guests must not see change.
pub fn scenario(
    options: &ModelOptions,
    seed: u64,
    own_files: &[Option<&Path>],
) -> Result<Scenario> {
    let ModelOptions { faults, nodes, .. } = options;
    let mut names = BTreeSet::new();
    if let Some(node) = nodes.iter().find(|node| !names.insert(node.name.to_ascii_lowercase())) {
        bail!("two nodes are named {}", node.name);
    }
    if nodes.len() > MOST_NODES {
        bail!("there can be at most {MOST_NODES} nodes");
    }
    for fault in faults.iter().filter(|fault| fault.needed_nodes() > nodes.len()) {
        let (name, needed) = (fault.name(), fault.needed_nodes());
        terminal::warn(format_args!(
            "the fault {name} cannot happen with fewer than {needed} --node"
        ));
    }
    let limits = FaultLimits {
        from: options.faults_from,
        until: options.faults_until,
        most: options.max_faults,
    };
    if let (Some(FaultsFrom::Time(from)), Some(until)) = (limits.from, limits.until) {
        ensure!(from < until, "--faults-until must be later than --faults-from");
    }
    // Each file that a guest writes and then maps takes a descriptor.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let folders = [data_directory::path().ok(), hindsight_cache::user_cache()];
    let hidden = own_files.iter().copied().chain(folders.iter().map(Option::as_deref));
    let hidden = hidden.flatten().filter_map(real_path);
    let groups = getgroups()?.into_iter().map(|group| group.as_raw()).collect();
    Ok(Scenario {
        command: options.command.clone(),
        kernel: options.kernel.resolve(),
        nodes: nodes.clone(),
        environment: options.environment.clone(),
        further_path: std::env::var_os("PATH").unwrap_or_default(),
        directory: std::env::current_dir().context("cannot find the working directory")?,
        hidden: hidden.collect(),
        user: User { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups },
        hang_after: None,
        allowed_signals: options.allow_signal.iter().copied().collect(),
        varied_file: None,
        plan: Plan { seed, limits, faults: faults.iter().copied().collect(), ..Plan::default() },
    })
}

/// The file of the host's that guests are to find with other bytes.
pub fn varied_file(path: &Path) -> Result<PathBuf> {
    let real =
        path.canonicalize().with_context(|| format!("cannot find the input {}", path.display()))?;
    ensure!(real.is_file(), "the input {} is no regular file", path.display());
    Ok(real)
}

/// Where a path leads that may not exist yet.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.canonicalize().ok().or_else(|| Some(real_path(path.parent()?)?.join(path.file_name()?)))
}
