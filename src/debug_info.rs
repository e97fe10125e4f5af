//! The options that say where debug files and sources are.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hindsight_symbols::{Debuginfod, DebuginfodServers, Search, SourceMap};

use crate::terminal;
use crate::text::shell_word;

#[derive(Args)]
pub struct DebugInfoArguments {
    /// Look for separate debug files here, and then in /usr/lib/debug (repeatable)
    #[arg(long, value_name = "DIR", value_parser = parse_directory)]
    debug_dir: Vec<PathBuf>,
    /// Fetch missing debug files from the servers in $DEBUGINFOD_URLS
    #[arg(long)]
    debuginfod: bool,
    /// Sources that were compiled under FROM are now under TO (repeatable)
    #[arg(long, value_name = "FROM=TO", value_parser = parse_rule)]
    source_map: Vec<(String, String)>,
}

impl DebugInfoArguments {
    /// The first call must come before the process is confined.
    pub fn search(&self) -> Search {
        static FETCHER: LazyLock<Option<Debuginfod>> = LazyLock::new(|| {
            let warn = |error: &_| terminal::warn(format_args!("--debuginfod: {error:#}"));
            start_fetcher().inspect_err(warn).ok()
        });
        let mut source_map = SourceMap::default();
        self.source_map.iter().for_each(|(from, to)| source_map.add(from, to));
        let debuginfod = self.debuginfod.then(|| FETCHER.clone()).flatten();
        let cache = hindsight_cache::user_cache().map(|it| it.join("symbols"));
        Search {
            directories: self.debug_dir.clone(),
            source_map,
            debuginfod,
            cache,
            warn: warn_once,
        }
    }
}

fn servers() -> Result<DebuginfodServers> {
    DebuginfodServers::from_environment().context("there is no place for a cache; set HOME")
}

fn start_fetcher() -> Result<Debuginfod> {
    let servers = servers()?;
    for server in &servers.enforcing {
        terminal::warn(format_args!(
            "debuginfod server {server} is not asked: its files must have their IMA signatures \
             checked, which Hindsight cannot do"
        ));
    }
    ensure!(!servers.usable.is_empty(), "DEBUGINFOD_URLS names no server that can be used");
    let mut fetcher = Command::new(std::env::current_exe()?);
    Debuginfod::start(servers, fetcher.args(["debug", "--serve-debuginfod"]))
        .context("cannot start the process that fetches")
}

/// Is the process that `--debuginfod` starts.
pub fn serve_debuginfod() -> Result<()> {
    Ok(servers()?.serve(std::io::stdin().lock(), std::io::stdout().lock())?)
}

/// The same options again, each after a space, for a command that the user can paste.
pub fn options(search: &Search) -> String {
    let directories = search.directories.iter().map(|path| path.as_os_str().as_encoded_bytes());
    let directories = directories.map(|path| format!(" --debug-dir {}", shell_word(path)));
    let rules = search.source_map.rules().iter().map(|(from, to)| format!("{from}/={to}/"));
    let rules = rules.map(|rule| format!(" --source-map={}", shell_word(rule.as_bytes())));
    let debuginfod = search.debuginfod.iter().map(|_| " --debuginfod".to_owned());
    directories.chain(debuginfod).chain(rules).collect()
}

/// A report and the debugger after it each search for the same files.
fn warn_once(message: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(message.to_owned())) {
        terminal::warn(message);
    }
}

fn parse_directory(text: &str) -> Result<PathBuf> {
    let path = std::fs::canonicalize(text)?;
    ensure!(path.is_dir(), "it is not a directory");
    Ok(path)
}

/// TO becomes absolute, as a debugger may run in another directory.
fn parse_rule(text: &str) -> Result<(String, String)> {
    let (from, to) = text.split_once('=').context("it has no `=`")?;
    ensure!(!from.is_empty() && !to.is_empty(), "there must be a path on each side of `=`");
    Ok((from.to_owned(), std::path::absolute(to)?.to_string_lossy().into_owned()))
}
