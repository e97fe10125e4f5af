//! Why a run is not the one that was expected.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use hindsight_kernel::Heartbeat;
use hindsight_replay_log::{Cause, Effect, Event, Pid, Recording, Register, ThreadId};

/// Fails unless the run's digest is the expected one, which the `earlier` recording has.
pub fn check(run: &Path, digest: &str, expected: &str, earlier: Option<&Path>) -> Result<()> {
    if digest.eq_ignore_ascii_case(expected.trim()) {
        return Ok(());
    }
    let cause = match earlier.map(|earlier| first_difference(run, earlier)) {
        Some(Ok(Some(name))) => format!("{name} has changed"),
        Some(Err(error)) => format!("it cannot be compared: {error:#}"),
        _ => "a file that it reads, the directory, the user, the CPU or Hindsight's release has changed".into(),
    };
    bail!("this is not the expected run, as its digest is {digest}: {cause}")
}

/// What each descriptor was opened as, as far as a log shows that.
#[derive(Default)]
struct Names {
    processes: BTreeMap<ThreadId, Pid>,
    own: BTreeMap<(Option<Pid>, u64), String>,
    /// By any process, which serves for one that was inherited.
    latest: BTreeMap<u64, String>,
}

fn path_in(event: &Event) -> Option<String> {
    event.text().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

impl Names {
    fn see(&mut self, event: &Event) {
        for effect in &event.effects {
            if let Effect::CreateThread { thread, pid, .. } = *effect {
                self.processes.insert(thread, pid);
            }
        }
        let Cause::Syscall { number, args } = event.cause else { return };
        let name = match number.cast_signed() {
            libc::SYS_open | libc::SYS_openat => path_in(event),
            libc::SYS_dup | libc::SYS_dup2 | libc::SYS_dup3 => self.of(event, args[0]),
            _ => None,
        };
        if let Some((name, descriptor)) = name.zip(event.new_value(Register::Rax)) {
            self.own.insert((self.processes.get(&event.thread).copied(), descriptor), name.clone());
            self.latest.insert(descriptor, name);
        }
    }

    fn of(&self, event: &Event, descriptor: u64) -> Option<String> {
        let own = self.own.get(&(self.processes.get(&event.thread).copied(), descriptor));
        own.or(self.latest.get(&descriptor))
            .cloned()
            .or((descriptor == 0).then(|| "the standard input".into()))
    }
}

/// The file that the first event which differs is about.
fn first_difference(run: &Path, earlier: &Path) -> Result<Option<String>> {
    let mut names = Names::default();
    for (new, old) in Recording::open(run)?.events()?.zip(Recording::open(earlier)?.events()?) {
        let (new, old) = (new?, old?);
        Heartbeat::beat();
        if new == old {
            names.see(&new);
            continue;
        }
        let mapped = new.effects.iter().find_map(|effect| match effect {
            Effect::CreateObject { name, .. } if !old.effects.contains(effect) => {
                Some(String::from_utf8_lossy(name).into_owned())
            }
            _ => None,
        });
        let used = match new.cause {
            Cause::Syscall { args, .. } if new.cause == old.cause => {
                path_in(&new).or_else(|| names.of(&new, args[0]))
            }
            _ => None,
        };
        return Ok(mapped.or(used));
    }
    Ok(None)
}
