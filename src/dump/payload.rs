//! What the pointers of a system call lead to: the text that it reads or writes, and the peers of sockets.
//!
//! The log has what a call has put into memory. What it has taken from there needs a replay.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use hindsight_abi::call::int;
use hindsight_analysis::EventWalker;
use hindsight_replay_log::{Effect, Event, Pid, Recording, UserAddr};
use hindsight_vmm::{PlatformKind, Replay, ReplayOptions, descriptor_written};

use crate::terminal;
use crate::text::quoted;

const MOST_SHOWN: usize = 200;
const LONGEST_ADDRESS: u64 = 128;

/// The words for some of a call's arguments.
pub type Shown = [Option<String>; 6];

pub struct Payloads<'a> {
    /// It is taken when the replay is opened.
    recording: Option<(&'a Recording, PlatformKind)>,
    walker: Option<EventWalker>,
    peers: BTreeMap<(Pid, i32), String>,
}

impl<'a> Payloads<'a> {
    pub fn new(recording: &'a Recording, platform: PlatformKind) -> Self {
        Self { recording: Some((recording, platform)), walker: None, peers: BTreeMap::new() }
    }

    /// For the call's own event, with its number, or for the one in which it is resumed. `result` is as it is known by then.
    pub fn describe(
        &mut self,
        (number, event): (u64, &Event),
        pid: Pid,
        (call, args): (u64, [u64; 6]),
        result: Option<u64>,
    ) -> Shown {
        let (mut shown, call, is_entry) = (
            Shown::default(),
            call.cast_signed(),
            event.cause != hindsight_replay_log::Cause::SyscallEnd,
        );
        let (descriptor, result) =
            ((pid, int(args[0])), result.and_then(|it| usize::try_from(it.cast_signed()).ok()));
        let mut is_transfer = true;
        match call {
            _ if descriptor_written(event).is_some() => {
                let written =
                    self.arrive(number).and_then(|it| it.written(event, MOST_SHOWN as u64 + 1));
                shown[1] = written.map(|it| excerpt(&it.bytes));
            }
            libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom => {
                shown[1] = stored(event, args[1])
                    .zip(result)
                    .map(|(bytes, len)| excerpt(&bytes[..len.min(bytes.len())]))
            }
            libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 | libc::SYS_recvmsg
                if result.is_some_and(|it| it > 0) =>
            {
                let mut word = |at: u64| {
                    Some(u64::from_le_bytes(*self.read((number, event), at, 8)?.first_chunk()?))
                };
                let parts = if call == libc::SYS_recvmsg {
                    word(args[1].wrapping_add(16))
                } else {
                    Some(args[1])
                };
                let first = parts.and_then(word).and_then(|at| stored(event, at));
                shown[1] =
                    first.zip(result).map(|(bytes, len)| excerpt(&bytes[..len.min(bytes.len())]));
            }
            _ => is_transfer = false,
        }
        let index = if matches!(call, libc::SYS_sendto | libc::SYS_recvfrom) { 4 } else { 1 };
        let address = match call {
            libc::SYS_bind | libc::SYS_connect | libc::SYS_sendto
                if is_entry && args[index] != 0 =>
            {
                self.read((number, event), args[index], args[index + 1].min(LONGEST_ADDRESS))
            }
            libc::SYS_accept
            | libc::SYS_accept4
            | libc::SYS_getpeername
            | libc::SYS_getsockname
            | libc::SYS_recvfrom => stored(event, args[index]).map(<[u8]>::to_vec),
            _ => None,
        };
        let address = address.and_then(|bytes| socket_address(&bytes));
        if let Some(peer) = self.peers.get(&descriptor).filter(|_| is_transfer && is_entry) {
            shown[0] = Some(format!("{}<{peer}>", descriptor.1));
        }
        match (call, address.clone(), result) {
            (libc::SYS_connect | libc::SYS_getpeername, Some(peer), _) => {
                drop(self.peers.insert(descriptor, peer))
            }
            (libc::SYS_accept | libc::SYS_accept4, Some(peer), Some(new)) => {
                drop(self.peers.insert((pid, int(new as u64)), peer))
            }
            (libc::SYS_close, ..) => drop(self.peers.remove(&descriptor)),
            (libc::SYS_dup2 | libc::SYS_dup3, ..) => drop(self.peers.remove(&(pid, int(args[1])))),
            (
                libc::SYS_close_range
                | libc::SYS_execve
                | libc::SYS_execveat
                | libc::SYS_exit_group,
                ..,
            ) => self.peers.retain(|it, _| it.0 != pid),
            _ => {}
        }
        shown[index] = address.map(|it| format!("{{{it}}}")).or(shown[index].take());
        shown
    }

    /// The memory of the event's thread, just before it.
    fn read(&mut self, (number, event): (u64, &Event), address: u64, len: u64) -> Option<Vec<u8>> {
        let (replay, mut bytes) = (self.arrive(number)?, vec![0; usize::try_from(len).ok()?]);
        let len =
            replay.read(replay.thread(event.thread)?.space, UserAddr(address), &mut bytes).ok()?;
        Some(bytes).filter(|it| it.len() == len)
    }

    /// A dump is also for recordings that do not replay.
    fn arrive(&mut self, number: u64) -> Option<&Replay> {
        let give_up = |error| {
            terminal::warn(format_args!(
                "the text that is written is not shown from here on, as that takes a replay: {error}"
            ))
        };
        if let Some((recording, platform)) = self.recording.take() {
            let options = ReplayOptions {
                platform,
                assertions: false,
                assertion_limit: hindsight_vmm::DEFAULT_ASSERTION_LIMIT,
                checks: None,
            };
            self.walker = EventWalker::open(recording, options).map_err(give_up).ok();
        }
        let mut walker = self.walker.take()?;
        let has_arrived = walker.arrive(number, &mut || false).map_err(give_up).ok()?.is_some();
        Some(self.walker.insert(walker).replay()).filter(|_| has_arrived)
    }
}

/// What the event puts at that address.
fn stored(event: &Event, address: u64) -> Option<&[u8]> {
    event.effects.iter().find_map(|effect| match effect {
        Effect::Write { addr, bytes, .. } if addr.0 == address => Some(&bytes[..]),
        _ => None,
    })
}

fn excerpt(bytes: &[u8]) -> String {
    quoted(&bytes[..bytes.len().min(MOST_SHOWN)])
        + if bytes.len() > MOST_SHOWN { "..." } else { "" }
}

fn socket_address(bytes: &[u8]) -> Option<String> {
    let (family, rest) = bytes.split_first_chunk()?;
    let port = || Some(u16::from_be_bytes(*rest.first_chunk()?));
    Some(match u16::from_le_bytes(*family).into() {
        libc::AF_INET => {
            SocketAddr::from((Ipv4Addr::from(*rest.get(2..)?.first_chunk()?), port()?)).to_string()
        }
        libc::AF_INET6 => {
            SocketAddr::from((Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?), port()?))
                .to_string()
        }
        libc::AF_UNIX => match rest {
            [] => "unnamed".to_owned(),
            [0, name @ ..] => format!("@{}", quoted(name)),
            path => quoted(path.split(|&byte| byte == 0).next()?),
        },
        _ => return None,
    })
}
