//! How a session gains and loses its terminal: `ioctl_tty(2)` and `_exit(2)`.

use std::rc::Rc;

use hindsight_vmm::Pid;

use super::{Terminal, TerminalId};
use crate::credentials::Capability;
use crate::errno::Errno;
use crate::file::OpenFile;
use crate::file::world_file::WorldFile;
use crate::kernel::Kernel;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::world::{ErrnoResult, Location};

const HANGUP: [Signal; 2] = [Signal::SIGHUP, Signal::SIGCONT];

impl Task<'_> {
    /// `TIOCSCTTY`.
    pub fn take_terminal(
        &mut self,
        file: &OpenFile,
        id: TerminalId,
        steal: bool,
    ) -> ErrnoResult<()> {
        let process = self.process();
        let (is_leader, is_admin) =
            (process.session == self.pid, process.is_capable(Capability::SysAdmin));
        let holder = self.kernel.terminals.controlling.get(&id).map(|it| it.session);
        if is_leader && holder == Some(self.pid) {
            return Ok(());
        }
        if !is_leader
            || process.terminal.is_some()
            || holder.is_some() && !(steal && is_admin)
            || !file.readable() && !is_admin
        {
            return Err(Errno::EPERM);
        }
        let id = if self.kernel.take_for_recorder(file, id) { TerminalId::Recorders } else { id };
        let node = (id != TerminalId::Recorders).then(|| self.kernel.node_of(file)).transpose()?;
        self.kernel.release_terminal(id);
        let terminal = Terminal::new(self.pid, self.process().group, node);
        self.kernel.terminals.controlling.insert(id, terminal);
        self.kernel.terminals.hung_up.remove(&self.pid);
        self.process_mut().terminal = Some(id);
        Ok(())
    }

    /// A session leader without a terminal gets the first free one that it opens for reading.
    pub fn note_opened(&mut self, file: &OpenFile, flags: i32) {
        if flags & libc::O_NOCTTY == 0
            && self.process().session == self.pid
            && file.readable()
            && !file.is_terminal_master()
            && !file.is_console()
            && let Some(id) = self.kernel.terminals.terminal_of(file)
        {
            self.kernel.notice_hangups();
            let _ = self.take_terminal(file, id, false);
        }
    }

    /// Opens what `/dev/tty` stands for, whoever may open it by its own name.
    pub fn open_own_terminal(&mut self, flags: i32) -> ErrnoResult<Rc<OpenFile>> {
        self.kernel.notice_hangups();
        let id = self.process().terminal.ok_or(Errno::ENXIO)?;
        let node = self.kernel.terminals.controlling.get(&id).and_then(|it| it.node.as_ref());
        let at = node.map_or(Location::new(b"/dev/tty"), |node| Location::of(node.handle()));
        let flags = flags & !(libc::O_NOFOLLOW | libc::O_CREAT);
        Ok(self.own(self.world().open(self.world().inherited().caller(), at, flags, 0)?))
    }

    /// `TIOCNOTTY`.
    pub fn give_up_terminal(&mut self, id: TerminalId) {
        if self.process().session == self.pid {
            HANGUP.into_iter().for_each(|signal| self.kernel.signal_foreground(id, signal));
            self.kernel.release_terminal(id);
        }
        self.process_mut().terminal = None;
    }
}

impl Kernel {
    fn node_of(&self, file: &OpenFile) -> ErrnoResult<WorldFile> {
        let who = self.world.inherited().caller();
        let opened = if file.is_terminal_master() {
            self.world.open_terminal_peer(who, file.handle(), libc::O_PATH)
        } else {
            self.world.open(who, Location::of(file.handle()), libc::O_PATH, 0)
        };
        Ok(WorldFile::new(&self.world, opened?))
    }

    /// The keys of a terminal whose master is outside make signals only if it controls the
    /// recorder. The world allows that where the recorder leads a session that has none.
    fn take_for_recorder(&mut self, file: &OpenFile, id: TerminalId) -> bool {
        let holds_master = self.processes.threads().any(|thread| {
            let table = &thread.files.table;
            let mut files = table.descriptors().into_iter().filter_map(|fd| table.get(fd).ok());
            files.any(|it| it.is_terminal_master() && self.terminals.terminal_of(&it) == Some(id))
        });
        let take = |request| {
            self.world.device_control(
                self.world.inherited().caller(),
                file.handle(),
                request,
                0,
                &mut [],
            )
        };
        !holds_master
            && libc::TIOCSCTTY.try_into().is_ok_and(|request| take(request).is_ok())
            && self.terminals.open_recorders()
    }

    /// Takes the terminal from its whole session.
    fn release_terminal(&mut self, id: TerminalId) -> Option<Terminal> {
        for process in self.processes.values_mut() {
            process.terminal.take_if(|own| *own == id);
        }
        self.terminals.controlling.remove(&id)
    }

    /// Takes the terminal from its session with `SIGHUP`. The leader is told at once,
    /// and the foreground group when the leader ends.
    pub fn hang_up(&mut self, id: TerminalId) {
        let Some(Terminal { session, foreground, .. }) = self.release_terminal(id) else { return };
        if self.processes.contains(session) {
            self.terminals.hung_up.insert(session, foreground);
            for signal in HANGUP {
                self.send_signal(Target::Process(session), SigInfo::from_kernel(signal));
            }
        }
    }

    /// Hangs up each pseudo-terminal whose master has been closed, which unlinks its slave.
    pub fn notice_hangups(&mut self) {
        let is_unlinked = |node: &WorldFile| {
            let stat =
                self.world.stat(self.world.inherited().caller(), Location::of(node.handle()));
            stat.is_ok_and(|stat| stat.links == 0)
        };
        let terminals = self.terminals.controlling.iter();
        let gone = terminals.filter(|(_, it)| it.node.as_ref().is_some_and(is_unlinked));
        for id in gone.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.hang_up(id);
        }
    }

    /// What the end of a process does to its session's terminal.
    pub fn leave_terminal(&mut self, pid: Pid) {
        if let Some(group) = self.terminals.hung_up.remove(&pid) {
            for signal in HANGUP {
                self.signal_group(group, SigInfo::from_kernel(signal));
            }
        }
        let led = self.terminals.controlling.iter().find(|(_, it)| it.session == pid);
        if let Some((&id, _)) = led {
            self.signal_foreground(id, Signal::SIGHUP);
            self.release_terminal(id);
        }
        if pid == self.first_pid() {
            self.terminals.return_terminal_to_job();
        }
    }

    pub fn signal_foreground(&mut self, id: TerminalId, signal: Signal) {
        if let Some(terminal) = self.terminals.controlling.get(&id) {
            self.signal_group(terminal.foreground, SigInfo::from_kernel(signal));
        }
    }
}
