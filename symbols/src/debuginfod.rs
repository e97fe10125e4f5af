//! Fetching debug files from debuginfod servers, into the cache that gdb uses too.
//!
//! `curl` does the transfer, so the machine's own certificates and proxies apply. The variables and
//! the cache's layout are those of debuginfod-client-config(7).
//!
//! The fetching is done by a process of its own, so that a replay can give up the network. It is sent a
//! build id on a line, and answers with a line for each warning and then an empty one.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use crate::identity::{BuildId, Identity};

const DEFAULT_TIMEOUT_SECONDS: u32 = 90;
/// curl's statuses for an HTTP error and for a missing `file:`. The server itself is in order.
const NOT_THERE: [i32; 2] = [22, 37];
/// Longer than the line of any build id.
const LONGEST_REQUEST: u64 = 256;

/// The servers and the cache that the environment names.
#[derive(Clone, Debug)]
pub struct DebuginfodServers {
    pub usable: Vec<String>,
    /// Those whose files must have an IMA signature checked, which is not done here.
    pub enforcing: Vec<String>,
    cache: PathBuf,
    timeout_seconds: u32,
}

/// The connection to a process that runs [`DebuginfodServers::serve`]. That ends when this does.
#[derive(Clone, Debug)]
pub struct Debuginfod {
    pub servers: DebuginfodServers,
    fetcher: Arc<Mutex<(ChildStdin, BufReader<ChildStdout>)>>,
}

impl Debuginfod {
    pub fn start(servers: DebuginfodServers, fetcher: &mut Command) -> io::Result<Self> {
        // Outside the terminal's group, so that it outlives a Ctrl-C that is meant for a debugger.
        fetcher.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let child = fetcher.spawn()?;
        let (requests, replies) = child.stdin.zip(child.stdout).expect("both are pipes");
        Ok(Self { servers, fetcher: Arc::new(Mutex::new((requests, BufReader::new(replies)))) })
    }

    /// The debug file with this id, from the cache or from the first server that has it.
    pub(crate) fn fetch(&self, id: &BuildId, warn: fn(&str)) -> Option<PathBuf> {
        let (requests, replies) = &mut *self.fetcher.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = writeln!(requests, "{}", id.as_str());
        let mut lines = replies.lines().map_while(Result::ok);
        let mut is_last = |line: String| {
            if !line.is_empty() {
                warn(&line);
            }
            line.is_empty()
        };
        if asked.is_err() || !lines.any(&mut is_last) {
            warn("the process that fetches from debuginfod servers has ended");
        }
        Some(self.servers.cached(id)).filter(|path| has_id(path, id))
    }
}

impl DebuginfodServers {
    /// None unless there is a place for the cache.
    pub fn from_environment() -> Option<Self> {
        let (usable, enforcing) = sort_by_policy(&env::var("DEBUGINFOD_URLS").unwrap_or_default());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let cache =
            path("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches()?.join("debuginfod_client")))?;
        let timeout = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let timeout_seconds = timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Some(Self { usable, enforcing, cache, timeout_seconds })
    }

    /// Fetches what is asked for, until the requests end or one is not a build id.
    pub fn serve(mut self, mut requests: impl BufRead, mut replies: impl Write) -> io::Result<()> {
        loop {
            let mut line = String::new();
            requests.by_ref().take(LONGEST_REQUEST).read_line(&mut line)?;
            let Some(id) = line.strip_suffix('\n').and_then(BuildId::parse) else { return Ok(()) };
            for warning in self.fetch(&id) {
                writeln!(replies, "{}", warning.replace('\n', " "))?;
            }
            writeln!(replies).and_then(|()| replies.flush())?;
        }
    }

    fn cached(&self, id: &BuildId) -> PathBuf {
        self.cache.join(id.as_str()).join("debuginfo")
    }

    /// Gives the warnings. A server that fails is dropped, so that it costs one wait and one warning.
    fn fetch(&mut self, id: &BuildId) -> Vec<String> {
        let (cached, mut warnings) = (self.cached(id), Vec::new());
        for server in self.usable.clone() {
            if has_id(&cached, id) {
                break;
            }
            if let Err(why) = self.download(&server, id, &cached) {
                warnings.push(format!("debuginfod server {server}: {why}"));
                self.usable.retain(|other| *other != server);
            }
        }
        // Only an empty one goes.
        let _ = fs::remove_dir(self.cache.join(id.as_str()));
        warnings
    }

    /// It is no error if the server lacks the file.
    fn download(&self, server: &str, id: &BuildId, cached: &Path) -> Result<(), String> {
        let directory = self.cache.join(id.as_str());
        let unwritable = |error| format!("cannot write to {}: {error}", directory.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&directory).map_err(unwritable)?;
        let incoming = tempfile::NamedTempFile::new_in(&directory).map_err(unwritable)?;
        let timeout = self.timeout_seconds.to_string();
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail", "--location", "--globoff"]);
        curl.args(["--proto", "=http,https,file", "--proto-redir", "=http,https"]);
        curl.args(["--connect-timeout", &timeout, "--speed-time", &timeout]);
        curl.args(["--speed-limit", "1024", "--url"]);
        curl.arg(format!("{server}/buildid/{}/debuginfo", id.as_str()));
        curl.stdin(Stdio::null()).stdout(incoming.reopen().map_err(unwritable)?);
        let output = curl.output().map_err(|error| format!("cannot run curl: {error}"))?;
        match output.status.code() {
            Some(0) if has_id(incoming.path(), id) => {
                incoming.persist(cached).map(drop).map_err(|error| unwritable(error.error))
            }
            Some(0) => Err(format!("what it sent is not the debug file {}", id.as_str())),
            Some(code) if NOT_THERE.contains(&code) => Ok(()),
            _ => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        }
    }
}

fn has_id(path: &Path, id: &BuildId) -> bool {
    Identity::read(path).is_some_and(|identity| identity.build_id.as_ref() == Some(id))
}

/// The servers that may be used as they are, and the others. A word such as `ima:enforcing` sets the
/// policy for the servers after it, and one that we do not know counts as strict.
fn sort_by_policy(urls: &str) -> (Vec<String>, Vec<String>) {
    let (mut usable, mut enforcing, mut is_strict) = (Vec::new(), Vec::new(), false);
    for word in urls.split_whitespace() {
        let url = word.trim_end_matches('/').to_owned();
        match word.strip_prefix("ima:") {
            Some(policy) => is_strict = policy != "ignore",
            None if is_strict => enforcing.push(url),
            None => usable.push(url),
        }
    }
    (usable, enforcing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_holds_for_the_servers_after_it() {
        let (usable, enforcing) = sort_by_policy("a/ ima:enforcing b c ima:ignore d ima:later e");
        assert_eq!((usable.join(" "), enforcing.join(" ")), ("a d".into(), "b c e".into()));
    }

    #[test]
    fn the_fetcher_takes_nothing_but_build_ids() {
        let cache = tempfile::tempdir().unwrap();
        let (usable, enforcing, cache) = (Vec::new(), Vec::new(), cache.path().to_owned());
        let servers = DebuginfodServers { usable, enforcing, cache, timeout_seconds: 1 };
        for bad in ["../abcd", "abc", "", &"ab".repeat(200)] {
            let (requests, mut replies) = (format!("00ff\n{bad}\n00ff\n"), Vec::new());
            servers.clone().serve(requests.as_bytes(), &mut replies).unwrap();
            assert_eq!(replies, b"\n", "{bad}");
        }
    }
}
