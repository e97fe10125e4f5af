//! The kernel's copy of a real process's credentials, by which it judges signals and fills `/proc`.

use hindsight_vmm::Pid;
use zerocopy::IntoBytes;

use crate::error::SysResult;
use crate::task::Task;
use crate::world::{Capabilities, Credentials, Ids, Location};

const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
/// As many as fit a page. A process with more has none here, and so fewer rights.
const MOST_GROUPS: usize = 1024;

impl Task<'_> {
    /// The path of an entry of the real thread's in the host's `/proc`.
    pub fn hosts_entry(&self, name: &str) -> String {
        let [pid, tid] = [self.pid, self.tid].map(|it| self.kernel.host.ids.for_host(it));
        format!("/proc/{pid}/task/{tid}/{name}")
    }

    pub fn read_hosts_entry(&self, name: &str) -> Option<Vec<u8>> {
        let (world, path, mut text, mut buf) =
            (self.world(), self.hosts_entry(name), Vec::new(), [0; 4096]);
        let file = self.own(
            world.open(world.inherited().caller(), Location::new(path.as_bytes()), 0, 0).ok()?,
        );
        while let len @ 1.. = world.read(file.end(None), &mut buf, 0).ok()? {
            text.extend(&buf[..len]);
        }
        Some(text)
    }

    /// Its capabilities count for nothing outside its user namespace.
    fn outer_credentials(&self) -> Option<Credentials> {
        let status = self.read_hosts_entry("status")?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |name| -> Option<Vec<u32>> {
            status
                .lines()
                .find_map(|it| it.strip_prefix(name))?
                .split_whitespace()
                .map(|it| it.parse().ok())
                .collect()
        };
        let ids = |name| {
            numbers(name)?.try_into().ok().map(|[real, effective, saved, fs]: [u32; 4]| Ids {
                real,
                effective,
                saved,
                fs,
            })
        };
        Some(Credentials {
            uid: ids("Uid:")?,
            gid: ids("Gid:")?,
            groups: numbers("Groups:")?,
            capabilities: Capabilities::default(),
        })
    }

    /// Whether only the host can tell what it may do to another process, as Landlock or a user namespace has a say.
    pub fn is_judged_by_host(&self, other: Pid) -> bool {
        let is_nested =
            |pid| self.kernel.processes.any(pid).is_some_and(|it| it.outer_credentials.is_some());
        self.thread().sandbox.is_landlocked || is_nested(self.pid) || is_nested(other)
    }

    /// Whether the host would let it signal the process.
    pub fn may_signal_on_host(&self, pid: Pid) -> bool {
        let pid = self.kernel.host.ids.for_host(pid).0.cast_unsigned().into();
        self.host()
            .and_then(|host| host.syscall(libc::SYS_kill, &[pid, 0]))
            .is_ok_and(|it| it.is_ok())
    }

    /// The same for inspecting it, which this call needs and which does no harm.
    pub fn may_inspect_on_host(&self, pid: Pid) -> bool {
        let pid = self.kernel.host.ids.for_host(pid).0.cast_unsigned().into();
        let asked = self.host().and_then(|host| {
            host.ask(libc::SYS_get_robust_list, |at| [pid, at, at + 8], &mut [0; 16])
        });
        asked.is_ok_and(|it| it.is_ok())
    }

    /// Those of the thread that the host knows by this id.
    pub fn hosts_capabilities(&self, id: Pid) -> SysResult<Capabilities> {
        let (host, mut words) = (self.host()?, [[0u32; 3]; 2]);
        let header = host.put([CAPABILITY_VERSION_3, id.0.cast_unsigned()].as_bytes());
        host.ask(libc::SYS_capget, |at| [header, at], words.as_mut_bytes())??;
        let [effective, permitted, inheritable] =
            [0, 1, 2].map(|set| u64::from(words[1][set]) << 32 | u64::from(words[0][set]));
        Ok(Capabilities { effective, permitted, inheritable })
    }

    /// Makes the process's those that the calling thread has now.
    pub fn learn_credentials(&mut self) -> SysResult<()> {
        let host = self.host()?;
        let ids = |get: i64, set_fs: i64| -> SysResult<Ids> {
            let mut ids = [0u32; 3];
            host.ask(get, |at| [at, at + 4, at + 8], ids.as_mut_bytes())??;
            // No id is -1, so this changes nothing.
            let ([real, effective, saved], fs) = (ids, host.syscall(set_fs, &[u32::MAX.into()])??);
            Ok(Ids { real, effective, saved, fs: fs.try_into().unwrap_or(effective) })
        };
        let (uid, gid) = (
            ids(libc::SYS_getresuid, libc::SYS_setfsuid)?,
            ids(libc::SYS_getresgid, libc::SYS_setfsgid)?,
        );
        let mut groups = vec![0u32; MOST_GROUPS];
        let count =
            host.ask(libc::SYS_getgroups, |at| [MOST_GROUPS as u64, at], groups.as_mut_bytes())?;
        groups.truncate(count.map_or(0, |count| count.try_into().unwrap_or(0)));
        let capabilities = self.hosts_capabilities(Pid(0))?;

        let outer = self
            .process()
            .outer_credentials
            .as_ref()
            .map(|old| self.outer_credentials().unwrap_or_else(|| old.clone()));

        let process = self.process_mut();
        let old = process.outer_credentials.as_ref().unwrap_or(&process.credentials);
        process.attributes.note_change(old.uid, outer.as_ref().map_or(uid, |it| it.uid));
        process.attributes.note_change(old.gid, outer.as_ref().map_or(gid, |it| it.gid));
        process.outer_credentials = outer;
        if process.credentials.uid.has_root() && !uid.has_root() {
            process.attributes.ambient_set = 0;
        }
        process.credentials = Credentials { uid, gid, groups, capabilities };
        process.attributes.ambient_set = process.ambient_capabilities();
        Ok(())
    }
}
