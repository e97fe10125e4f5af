//! Pseudo-terminals, with the common part of the line discipline: `pty(7)` and `termios(3)`.
//!
//! Sessions, foreground groups and the signals of keys are the kernel's business.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;
use libc::{ECHO, ICANON, ISIG, VEOF, VEOL, VERASE, VINTR, VKILL, VQUIT, VSUSP, VWERASE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::clock::VirtualClock;
use super::description::{Object, Readiness};
use super::files::Inode;
use super::queue::Queue;
use crate::convert::{fill, int};

pub const SLAVE_MAJOR: u32 = 136;
const CAPACITY: usize = 1 << 16;
const LONGEST_LINE: usize = 4095;

/// The kernel's `struct termios2`, which starts as its `struct termios` does.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Settings {
    input: u32,
    output: u32,
    control: u32,
    local: u32,
    discipline: u8,
    keys: [u8; 19],
    speeds: [u32; 2],
}

impl Settings {
    const INITIAL: Self = Self {
        input: libc::ICRNL | libc::IXON,
        output: libc::OPOST | libc::ONLCR,
        control: libc::B38400 | libc::CS8 | libc::CREAD,
        local: 0o105_073,
        discipline: 0,
        keys: *b"\x03\x1c\x7f\x15\x04\0\x01\0\x11\x13\x1a\0\x12\x0f\x17\x16\0\0\0",
        speeds: [38400; 2],
    };

    fn has(&self, flag: u32) -> bool {
        self.local & flag != 0
    }
}

pub struct Terminal {
    number: u32,
    /// Its entry in `/dev/pts`.
    pub slave_inode: Rc<Inode>,
    settings: Cell<Settings>,
    size: Cell<[u8; 8]>,
    is_locked: Cell<bool>,
    /// The line that is being typed.
    line: RefCell<Vec<u8>>,
    /// The next key stands for itself.
    is_quoting: Cell<bool>,
    to_slave: Queue,
    to_master: Queue,
    /// How many ends of file have been typed and not read.
    ends: Cell<usize>,
    /// `None` until the slave is first opened.
    slaves: Cell<Option<usize>>,
    has_master: Cell<bool>,
}

pub struct TerminalSide {
    pub terminal: Rc<Terminal>,
    pub is_master: bool,
}

impl Terminal {
    pub fn open_master(
        clock: &Rc<VirtualClock>,
        number: u32,
        slave_inode: Rc<Inode>,
    ) -> TerminalSide {
        let terminal = Rc::new(Self {
            number,
            slave_inode,
            settings: Cell::new(Settings::INITIAL),
            size: Cell::default(),
            is_locked: Cell::new(true),
            line: RefCell::default(),
            is_quoting: Cell::new(false),
            to_slave: Queue::of_bytes(clock, CAPACITY),
            to_master: Queue::of_bytes(clock, CAPACITY),
            ends: Cell::new(0),
            slaves: Cell::new(None),
            has_master: Cell::new(true),
        });
        terminal.slave_inode.attach(&terminal);
        TerminalSide { terminal, is_master: true }
    }

    pub fn open_slave(self: Rc<Self>) -> ErrnoResult<TerminalSide> {
        if self.is_locked.get() || !self.has_master.get() {
            return Err(Errno::EIO);
        }
        self.slaves.update(|count| Some(count.unwrap_or(0) + 1));
        Ok(TerminalSide { terminal: self, is_master: false })
    }

    fn show(&self, bytes: &[u8]) {
        const TRANSLATES: u32 = libc::OPOST | libc::ONLCR;
        if bytes.is_empty() || self.to_master.room() == 0 {
        } else if self.settings.get().output & TRANSLATES == TRANSLATES {
            self.to_master
                .push(&bytes.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]));
        } else {
            self.to_master.push(bytes);
        }
    }

    fn echo(&self, key: u8) {
        let settings = self.settings.get();
        match key {
            _ if !settings.has(ECHO) => {}
            b'\n' | b'\t' => self.show(&[key]),
            ..0x20 | 0x7f if settings.has(libc::ECHOCTL) => self.show(&[b'^', key ^ 0x40]),
            _ => self.show(&[key]),
        }
    }

    fn finish_line(&self) {
        match &self.line.take()[..] {
            [] => {}
            line => self.to_slave.push(line),
        }
    }

    fn erase(&self, kept: impl FnOnce(&[u8]) -> usize) {
        let mut line = self.line.borrow_mut();
        let kept = kept(&line);
        if self.settings.get().has(ECHO) {
            self.show(&b"\x08 \x08".repeat(line.len() - kept));
        }
        line.truncate(kept);
    }

    fn discard_input(&self) {
        self.line.take();
        self.to_slave.clear();
        self.ends.set(0);
    }

    fn press(&self, key: u8) {
        if self.is_quoting.take() {
            return self.append(key);
        }
        let settings = self.settings.get();
        let key = match key {
            b'\r' if settings.input & libc::IGNCR != 0 => return,
            b'\r' if settings.input & libc::ICRNL != 0 => b'\n',
            b'\n' if settings.input & libc::INLCR != 0 => b'\r',
            _ => key,
        };
        let is = |role: usize| key != 0 && settings.keys[role] == key;
        if settings.has(ISIG) && (is(VINTR) || is(VQUIT) || is(VSUSP)) {
            if !settings.has(libc::NOFLSH) {
                self.discard_input();
            }
            self.echo(key);
        } else if !settings.has(ICANON) {
            self.to_slave.push(&[key]);
            self.echo(key);
        } else if is(libc::VLNEXT) && settings.has(libc::IEXTEN) {
            self.is_quoting.set(true);
        } else if is(VERASE) {
            self.erase(|line| line.len().saturating_sub(1));
        } else if is(VKILL) {
            self.erase(|_| 0);
        } else if is(VWERASE) {
            let space = |line: &[u8]| line.trim_ascii_end().iter().rposition(|&byte| byte == b' ');
            self.erase(|line| space(line).map_or(0, |space| space + 1));
        } else if is(VEOF) {
            self.ends.update(|count| count + usize::from(self.line.borrow().is_empty()));
            self.finish_line();
        } else if key == b'\n' || is(VEOL) {
            self.line.borrow_mut().push(key);
            self.echo(key);
            self.finish_line();
        } else {
            self.append(key);
        }
    }

    fn append(&self, key: u8) {
        if self.line.borrow().len() < LONGEST_LINE {
            self.line.borrow_mut().push(key);
            self.echo(key);
        }
    }
}

impl TerminalSide {
    /// What it reads from, and what it writes to.
    fn queues(&self) -> (&Queue, &Queue) {
        let Terminal { to_slave, to_master, .. } = &*self.terminal;
        if self.is_master { (to_master, to_slave) } else { (to_slave, to_master) }
    }

    fn is_hung_up(&self) -> bool {
        let Terminal { slaves, has_master, .. } = &*self.terminal;
        if self.is_master { slaves.get() == Some(0) } else { !has_master.get() }
    }

    fn has_end(&self) -> bool {
        !self.is_master && self.terminal.ends.get() != 0
    }
}

impl Object for TerminalSide {
    fn read(&self, buf: &mut [u8]) -> ErrnoResult<usize> {
        let by_line = !self.is_master && self.terminal.settings.get().has(ICANON);
        match self.queues().0.take_bytes(buf, false, by_line).0 {
            0 if buf.is_empty() => Ok(0),
            0 if self.has_end() => {
                self.terminal.ends.update(|count| count - 1);
                Ok(0)
            }
            0 if !self.is_hung_up() => Err(Errno::EAGAIN),
            0 if self.is_master => Err(Errno::EIO),
            len => Ok(len),
        }
    }

    fn write(&self, bytes: &[u8]) -> ErrnoResult<usize> {
        let taken = &bytes[..bytes.len().min(self.queues().1.room())];
        match () {
            () if !self.is_master && self.is_hung_up() => return Err(Errno::EIO),
            () if taken.is_empty() && !bytes.is_empty() => return Err(Errno::EAGAIN),
            () if self.is_master => taken.iter().for_each(|&key| self.terminal.press(key)),
            () => self.terminal.show(taken),
        }
        Ok(taken.len())
    }

    fn readiness(&self) -> Readiness {
        let ((input, output), is_hung_up) = (self.queues(), self.is_hung_up());
        let at_end = self.has_end() || is_hung_up && !self.is_master;
        Readiness::default()
            .input(input.has_packet() || at_end, input.arrivals() + u64::from(self.has_end()))
            .output(output.is_writable(), output.vacancies())
            .with(is_hung_up, libc::POLLHUP)
    }

    fn unread(&self) -> Option<usize> {
        Some(self.queues().0.unread())
    }

    fn control(&self, request: u64, value: u64, buf: &mut [u8]) -> ErrnoResult<()> {
        use libc::*;
        let (terminal, mut settings) = (&*self.terminal, self.terminal.settings.get());
        match request {
            _ if !terminal.has_master.get() => return Err(Errno::EIO),
            TCGETS | TCGETS2 => fill(buf, settings.as_bytes()),
            TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 => {
                fill(settings.as_mut_bytes(), buf);
                terminal.settings.set(settings);
                if matches!(request, TCSETSF | TCSETSF2) {
                    terminal.discard_input();
                } else if !settings.has(ICANON) {
                    terminal.finish_line();
                }
            }
            TIOCGWINSZ => fill(buf, &terminal.size.get()),
            TIOCSWINSZ => terminal.size.set(*buf.first_chunk().ok_or(Errno::EINVAL)?),
            TIOCGPTN if self.is_master => fill(buf, terminal.number.as_bytes()),
            TIOCGPTLCK if self.is_master => fill(buf, int(terminal.is_locked.get()).as_bytes()),
            TIOCSPTLCK if self.is_master => terminal.is_locked.set(buf.iter().any(|&it| it != 0)),
            TIOCGDEV => fill(buf, makedev(SLAVE_MAJOR, terminal.number).as_bytes()),
            TCFLSH if int(value) == TCOFLUSH => {}
            TCFLSH if self.is_master => drop(terminal.to_master.clear()),
            TCFLSH => terminal.discard_input(),
            TIOCOUTQ | TIOCGETD => buf.fill(0),
            TCSBRK | TCSBRKP | TCXONC | TIOCEXCL | TIOCNXCL | TIOCSIG => {}
            _ => return Err(Errno::ENOTTY),
        }
        Ok(())
    }
}

impl Drop for TerminalSide {
    fn drop(&mut self) {
        let Terminal { slaves, has_master, slave_inode, .. } = &*self.terminal;
        if self.is_master {
            has_master.set(false);
            slave_inode.vanish();
        } else {
            slaves.update(|count| count.map(|count| count - 1));
        }
    }
}
