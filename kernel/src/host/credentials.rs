//! The kernel's copy of a real process's credentials, by which it judges signals and fills `/proc`.

use zerocopy::IntoBytes;

use crate::error::SysResult;
use crate::task::Task;
use crate::world::{Capabilities, Credentials, Ids};

const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
/// As many as fit a page. A process with more has none here, and so fewer rights.
const MOST_GROUPS: usize = 1024;

impl Task<'_> {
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
        let (mut words, header) = ([[0u32; 3]; 2], host.put([CAPABILITY_VERSION_3, 0].as_bytes()));
        host.ask(libc::SYS_capget, |at| [header, at], words.as_mut_bytes())??;
        let [effective, permitted, inheritable] =
            [0, 1, 2].map(|set| u64::from(words[1][set]) << 32 | u64::from(words[0][set]));

        let process = self.process_mut();
        process.attributes.note_change(process.credentials.uid, uid);
        process.attributes.note_change(process.credentials.gid, gid);
        if process.credentials.uid.has_root() && !uid.has_root() {
            process.attributes.ambient_set = 0;
        }
        let capabilities = Capabilities { effective, permitted, inheritable };
        process.credentials = Credentials { uid, gid, groups, capabilities };
        process.attributes.ambient_set = process.ambient_capabilities();
        Ok(())
    }
}
