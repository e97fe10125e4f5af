//! Reading and writing a character device that may be a terminal.

use std::time::Duration;

use super::access::TerminalUse;
use crate::error::SysResult;
use crate::file::buffers::MAX_DATAGRAM;
use crate::file::{FileOps, OpenFile};
use crate::task::Task;
use crate::world::ErrnoResult;
use crate::world::ioctl::{self, TERMIOS_LEN};

pub struct TerminalFile;

impl FileOps for TerminalFile {
    fn read(
        &self,
        task: &mut Task,
        file: &OpenFile,
        offset: Option<i64>,
        buf: &mut [u8],
        flags: u32,
    ) -> ErrnoResult<usize> {
        task.check_terminal_access(file, TerminalUse::Read)?;
        task.world().read(file.end(offset), buf, flags)
    }

    /// A device may take each write as one record.
    fn begin_write(&self, _: &Task, _: &OpenFile, _len: usize) -> ErrnoResult<usize> {
        Ok(MAX_DATAGRAM)
    }

    fn write(
        &self,
        task: &mut Task,
        file: &OpenFile,
        offset: Option<i64>,
        bytes: &[u8],
        flags: u32,
    ) -> SysResult<usize> {
        task.check_terminal_access(file, TerminalUse::Write)?;
        let len = file.write_to_world(offset, bytes, flags)?;
        task.kernel.note_typed(file, &bytes[..len]);
        Ok(len)
    }

    fn wait_limit(
        &self,
        task: &Task,
        file: &OpenFile,
        events: i16,
    ) -> Option<(Duration, ErrnoResult<u64>)> {
        if events == libc::POLLIN { Some((terminal_timeout(task, file)?, Ok(0))) } else { None }
    }
}

/// termios(3): outside canonical mode, a read with `VMIN` 0 waits for `VTIME` tenths of a second.
fn terminal_timeout(task: &Task, terminal: &OpenFile) -> Option<Duration> {
    const LOCAL_FLAGS: usize = 12;
    const CHARACTERS: usize = 17;
    // A master reports the settings of the other side, which do not apply to it.
    if terminal.is_terminal_master() {
        return None;
    }
    let mut termios = [0; TERMIOS_LEN];
    let handle = terminal.handle();
    task.world().device_control(task.caller(), handle, ioctl::TCGETS, 0, &mut termios).ok()?;
    let canonical = u32::from(termios[LOCAL_FLAGS]) & libc::ICANON != 0;
    let tenths = u64::from(termios[CHARACTERS + libc::VTIME]);
    (!canonical && termios[CHARACTERS + libc::VMIN] == 0)
        .then(|| Duration::from_millis(tenths * 100))
}
