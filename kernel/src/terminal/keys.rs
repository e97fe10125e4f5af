//! The keys that make signals, when a guest types them into a master: `termios(3)`.
//!
//! The world's line discipline echoes and discards them, but has no group to signal.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::query;
use crate::file::OpenFile;
use crate::file::world_file::WorldFile;
use crate::kernel::Kernel;
use crate::signal::Signal;

const SIGNAL_KEYS: [(usize, Signal); 3] =
    [(libc::VINTR, Signal::SIGINT), (libc::VQUIT, Signal::SIGQUIT), (libc::VSUSP, Signal::SIGTSTP)];

/// The kernel's `struct termios`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Termios {
    input: u32,
    output: u32,
    control: u32,
    local: u32,
    discipline: u8,
    keys: [u8; 19],
}

impl Termios {
    fn has_local(&self, flags: u32) -> bool {
        self.local & flags == flags
    }

    pub fn stops_writers(&self) -> bool {
        self.has_local(libc::TOSTOP)
    }

    /// The signals that typing `bytes` makes. `quoted` says whether `VLNEXT` came just before.
    fn signals(&self, bytes: &[u8], quoted: &mut bool) -> Vec<Signal> {
        let mut signals = Vec::new();
        if !self.has_local(libc::ISIG) || self.has_local(libc::EXTPROC) {
            *quoted = false;
            return signals;
        }
        let mask = if self.input & libc::ISTRIP == 0 { 0xff } else { 0x7f };
        for byte in bytes.iter().map(|byte| byte & mask) {
            // A key that is set to 0 is turned off.
            if std::mem::take(quoted) || byte == 0 {
                continue;
            }
            match SIGNAL_KEYS.iter().find(|&&(key, _)| self.keys[key] == byte) {
                Some(&(_, signal)) => signals.push(signal),
                None if self.has_local(libc::ICANON | libc::IEXTEN) => {
                    *quoted = byte == self.keys[libc::VLNEXT];
                }
                None => {}
            }
        }
        signals
    }
}

impl Kernel {
    /// Call when `bytes` have been written to a character device.
    pub fn note_typed(&mut self, master: &OpenFile, bytes: &[u8]) -> Option<()> {
        let id = master.is_terminal_master().then(|| self.terminals.terminal_of(master))??;
        let quoted = &mut self.terminals.controlling.get_mut(&id)?.next_key_quoted;
        let settings: Termios = query(&*self.world, master, libc::TCGETS).ok()?;
        let signals = settings.signals(bytes, quoted);
        if !signals.is_empty() {
            self.await_line_discipline(master);
        }
        signals.into_iter().for_each(|signal| self.signal_foreground(id, signal));
        Some(())
    }

    /// Linux takes in keys on another thread, and a signal key flushes the terminal. That must not
    /// swallow what a handler writes. Polling the slave waits for that thread.
    fn await_line_discipline(&self, master: &OpenFile) {
        let who = self.world.inherited().caller();
        if let Ok(slave) = self.world.open_terminal_peer(who, master.handle(), libc::O_RDONLY) {
            let slave = WorldFile::new(&self.world, slave);
            self.world.wait(&mut [slave.interest(libc::POLLIN)], Some(Duration::ZERO));
        }
    }
}
