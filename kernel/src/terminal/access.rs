//! What a background process may do with its terminal: POSIX, "Terminal Access Control".

use hindsight_vmm::Pid;

use super::keys::Termios;
use super::{TerminalId, query};
use crate::errno::Errno;
use crate::file::OpenFile;
use crate::signal::{SigInfo, Signal};
use crate::task::Task;
use crate::world::ErrnoResult;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TerminalUse {
    Read,
    Write,
    /// A request that changes the terminal.
    Change,
}

impl Task<'_> {
    /// Fails if the task may not use the file now, having signalled its group if that is due.
    pub fn check_terminal_access(&mut self, file: &OpenFile, what: TerminalUse) -> ErrnoResult<()> {
        if !file.may_be_terminal() || file.is_terminal_master() && what != TerminalUse::Change {
            return Ok(());
        }
        let outside = self.kernel.terminals.outside_foreground();
        // Whatever gets past this check must not be stopped by the world's own.
        self.world().mute_terminal_signals(outside.is_some(), outside.is_some());
        let (group, Some(id)) = (self.process().group, self.process().terminal) else {
            return Ok(());
        };
        let inside = self.kernel.terminals.controlling.get(&id).map(|it| it.foreground);
        let outside = outside.filter(|_| id == TerminalId::Recorders);
        if outside.or(inside) == Some(group) || self.kernel.terminals.terminal_of(file) != Some(id)
        {
            return Ok(());
        }
        let signal = if what == TerminalUse::Read { Signal::SIGTTIN } else { Signal::SIGTTOU };
        let stops_writers = || {
            query::<Termios>(self.world(), file, libc::TCGETS).is_ok_and(|it| it.stops_writers())
        };
        if what == TerminalUse::Write && !stops_writers() {
            return Ok(());
        }
        if self.blocks_or_ignores(signal) {
            return if what == TerminalUse::Read { Err(Errno::EIO) } else { Ok(()) };
        }
        if outside.is_some() && group == self.world().inherited().group {
            self.provoke_world(file, what)?;
        } else {
            self.stop_background_group(group, signal)?;
        }
        // The thread that takes the signal may be another one.
        self.kernel.scheduler.request_yield(self.tid);
        Err(Errno::ERESTARTSYS)
    }

    fn stop_background_group(&mut self, group: Pid, signal: Signal) -> ErrnoResult<()> {
        if self.kernel.is_orphaned_group(group) {
            return Err(Errno::EIO);
        }
        self.kernel.signal_group(group, SigInfo::from_kernel(signal));
        Ok(())
    }

    /// Has the world signal the recorder's group, which may have members outside. Both calls are
    /// checked as the guest's would be, and do nothing else.
    fn provoke_world(&self, file: &OpenFile, what: TerminalUse) -> ErrnoResult<()> {
        self.world().mute_terminal_signals(false, false);
        let result = if what == TerminalUse::Read {
            self.world().read(file.end(None), &mut [], 0).map(drop)
        } else {
            let (request, no_queue) = (libc::TCFLSH.try_into().or(Err(Errno::EIO))?, u64::MAX);
            let (who, handle) = (self.caller(), file.handle());
            self.world().device_control(who, handle, request, no_queue, &mut []).map(drop)
        };
        if result == Err(Errno::EIO) { result } else { Ok(()) }
    }
}
