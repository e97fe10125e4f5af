//! Controlling terminals and their foreground groups: `credentials(7)`.
//!
//! The world has the line discipline, but it knows none of the guests' sessions or groups. So who
//! controls a terminal, who is in its foreground and who gets its signals is decided here. The
//! recorder's own terminal has two levels: the guests' foreground group counts only while the
//! recorder's group is in the foreground outside.

pub mod access;
pub mod file;
mod keys;
mod session;

use std::collections::BTreeMap;
use std::rc::Rc;

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, IntoBytes};

use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::world::{ErrnoResult, Location, World};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TerminalId {
    /// The one that controls the recorder.
    Recorders,
    /// Any other, by its device number. A master has that of its slave.
    Device(u32),
}

/// A terminal that controls a session.
struct Terminal {
    session: Pid,
    foreground: Pid,
    /// Names a [`TerminalId::Device`] without holding it open, which its master would notice.
    node: Option<WorldFile>,
    next_key_quoted: bool,
}

impl Terminal {
    fn new(session: Pid, foreground: Pid, node: Option<WorldFile>) -> Self {
        Self { session, foreground, node, next_key_quoted: false }
    }
}

pub struct Terminals {
    world: Rc<dyn World>,
    controlling: BTreeMap<TerminalId, Terminal>,
    recorders: Option<WorldFile>,
    /// The last foreground group of each living session leader whose terminal has hung up.
    hung_up: BTreeMap<Pid, Pid>,
}

/// Makes a request that fills in a `T`, and that needs no rights.
pub fn query<T: FromBytes + IntoBytes>(
    world: &dyn World,
    file: &WorldFile,
    request: u64,
) -> ErrnoResult<T> {
    let (mut value, request) = (T::new_zeroed(), request.try_into().or(Err(Errno::ENOTTY))?);
    world.device_control(
        world.inherited().caller(),
        file.handle(),
        request,
        0,
        value.as_mut_bytes(),
    )?;
    Ok(value)
}

impl Terminals {
    pub fn new(world: &Rc<dyn World>) -> Self {
        let mut terminals = Self {
            world: Rc::clone(world),
            controlling: BTreeMap::new(),
            recorders: None,
            hung_up: BTreeMap::new(),
        };
        if terminals.open_recorders() {
            let terminal = Terminal::new(world.inherited().session, world.inherited().group, None);
            terminals.controlling.insert(TerminalId::Recorders, terminal);
        }
        terminals
    }

    /// Opens the recorder's own terminal. False if it has none.
    fn open_recorders(&mut self) -> bool {
        let world = &self.world;
        let opened =
            world.open(world.inherited().caller(), Location::new(b"/dev/tty"), libc::O_RDWR, 0);
        self.recorders = opened.ok().map(|opened| WorldFile::new(world, opened));
        self.recorders.is_some()
    }

    /// The terminal of the first process as it starts.
    pub fn inherited(&self) -> Option<TerminalId> {
        self.recorders.as_ref().map(|_| TerminalId::Recorders)
    }

    /// The session that the terminal controls.
    pub fn session(&self, id: TerminalId) -> Option<Pid> {
        Some(self.controlling.get(&id)?.session)
    }

    /// The guests' foreground group, whether or not the recorder is in the foreground outside.
    pub fn guest_foreground(&self, id: TerminalId) -> Option<Pid> {
        Some(self.controlling.get(&id)?.foreground)
    }

    pub fn set_foreground(&mut self, id: TerminalId, group: Pid) {
        self.controlling.entry(id).and_modify(|it| it.foreground = group);
    }

    /// The terminal that the file is a side of, unless that has hung up.
    pub fn terminal_of(&self, file: &WorldFile) -> Option<TerminalId> {
        if !file.may_be_terminal() {
            return None;
        }
        let device = query(&*self.world, file, libc::TIOCGDEV).ok()?;
        // A slave tells its session only to those that it controls.
        let controls_recorder =
            !file.is_terminal_master() && query::<i32>(&*self.world, file, libc::TIOCGSID).is_ok();
        Some(if controls_recorder { TerminalId::Recorders } else { TerminalId::Device(device) })
    }

    /// The group that has the recorder's terminal, if the recorder is a background job.
    fn outside_foreground(&self) -> Option<Pid> {
        let group = query(&*self.world, self.recorders.as_ref()?, libc::TIOCGPGRP).ok();
        group.map(Pid).filter(|&group| group != self.world.inherited().group)
    }

    /// What `tcgetpgrp` says.
    pub fn foreground(&self, id: TerminalId) -> Option<Pid> {
        let inside = self.controlling.get(&id)?.foreground;
        let outside = (id == TerminalId::Recorders).then(|| self.outside_foreground());
        Some(outside.flatten().unwrap_or(inside))
    }

    pub fn terminal_device(&self, id: TerminalId) -> Option<u32> {
        match id {
            TerminalId::Device(device) => Some(device),
            TerminalId::Recorders => {
                query(&*self.world, self.recorders.as_ref()?, libc::TIOCGDEV).ok()
            }
        }
    }

    /// The user's shell takes its terminal back when a job stops or ends, and would return it to
    /// the job's own group.
    pub fn return_terminal_to_job(&mut self) {
        let inherited = self.world.inherited();
        if let Some(terminal) = self.controlling.get_mut(&TerminalId::Recorders)
            && terminal.session == inherited.session
        {
            terminal.foreground = inherited.group;
        }
    }
}
