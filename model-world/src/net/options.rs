//! Socket options. Those that the model has no use for are only remembered.

use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;
use libc::{SO_LINGER, SO_RCVBUF, SO_RCVTIMEO, SO_SNDBUF, SO_SNDTIMEO, SOL_SOCKET, SOL_TCP};
use zerocopy::IntoBytes;

use super::Family;
use super::socket::{BUFFER_LEN, Socket, State};
use crate::convert::int;
use crate::machine::FIRST_PID;

const TIMEVAL_LEN: usize = 16;
const TCP_INFO_LEN: usize = 104;

/// The options with 64-bit times are the same as the old ones here.
fn usual_name(level: i32, name: i32) -> (i32, i32) {
    match (level, name) {
        (SOL_SOCKET, 66) => (level, SO_RCVTIMEO),
        (SOL_SOCKET, 67) => (level, SO_SNDTIMEO),
        key => key,
    }
}

impl Socket {
    pub fn is_set(&self, level: i32, name: i32) -> bool {
        let options = self.options.borrow();
        options.get(&(level, name)).is_some_and(|value| value.iter().any(|&byte| byte != 0))
    }

    /// Whether it lingers for no time.
    pub(super) fn aborts_on_close(&self) -> bool {
        let options = self.options.borrow();
        options
            .get(&(SOL_SOCKET, SO_LINGER))
            .is_some_and(|it| it[..4] != [0; 4] && it[4..8] == [0; 4])
    }

    fn check_level(&self, level: i32) -> ErrnoResult<()> {
        let fits = match level {
            SOL_SOCKET => true,
            _ if self.family == Family::Unix => return Err(Errno::EOPNOTSUPP),
            SOL_TCP => self.is_tcp(),
            libc::SOL_IP => self.family.is_inet(),
            libc::SOL_IPV6 => self.family == Family::Inet6,
            libc::SOL_NETLINK => self.family == Family::Netlink,
            // Segmentation offload and corking change what is sent.
            _ => false,
        };
        if fits { Ok(()) } else { Err(Errno::ENOPROTOOPT) }
    }

    pub fn option(&self, level: i32, name: i32) -> ErrnoResult<Vec<u8>> {
        self.check_level(level)?;
        let key = usual_name(level, name);
        if let Some(value) = self.options.borrow().get(&key) {
            return Ok(value.clone());
        }
        let number = match key {
            (SOL_SOCKET, libc::SO_TYPE) => self.kind,
            (SOL_SOCKET, libc::SO_DOMAIN) => self.family as i32,
            (SOL_SOCKET, libc::SO_PROTOCOL) if self.is_tcp() => libc::IPPROTO_TCP,
            (SOL_SOCKET, libc::SO_PROTOCOL) if self.family.is_inet() => libc::IPPROTO_UDP,
            (SOL_SOCKET, libc::SO_ACCEPTCONN) => self.is_listening().into(),
            (SOL_SOCKET, libc::SO_ERROR) => self.take_error().err().map_or(0, |errno| errno.0),
            (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF) => int(BUFFER_LEN),
            (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_SNDLOWAT) => 1,
            (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => return Ok(vec![0; TIMEVAL_LEN]),
            (SOL_SOCKET, SO_LINGER) => return Ok(vec![0; 8]),
            (SOL_SOCKET, libc::SO_PEERCRED) => return Ok(self.peer_credentials()),
            (SOL_SOCKET, libc::SO_PEERSEC | libc::SO_PEERGROUPS) => return Err(Errno::ENOPROTOOPT),
            (SOL_SOCKET, libc::SO_BINDTODEVICE) | (libc::SOL_IP, libc::IP_OPTIONS) => {
                return Ok(Vec::new());
            }
            (SOL_TCP, libc::TCP_INFO) => return Ok(self.tcp_info()),
            (SOL_TCP, libc::TCP_CONGESTION) => return Ok(b"reno\0".to_vec()),
            (SOL_TCP, libc::TCP_MAXSEG) => 1460,
            (SOL_TCP, libc::TCP_KEEPIDLE) => 7200,
            (SOL_TCP, libc::TCP_KEEPINTVL) => 75,
            (SOL_TCP, libc::TCP_KEEPCNT) => 9,
            (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_UNICAST_HOPS) => 64,
            _ => 0,
        };
        Ok(number.as_bytes().to_vec())
    }

    /// To a world, every guest is the first process.
    fn peer_credentials(&self) -> Vec<u8> {
        let known = |(uid, gid)| [FIRST_PID.0.cast_unsigned(), uid, gid];
        let credentials = match self.state() {
            State::Connected(link) if self.family == Family::Unix => known(link.owner),
            State::Listening { .. } | State::Aimed(..) if self.family == Family::Unix => {
                known(self.owner.get())
            }
            _ => [0, u32::MAX, u32::MAX],
        };
        credentials.as_bytes().to_vec()
    }

    /// Only the state is filled in.
    fn tcp_info(&self) -> Vec<u8> {
        const ESTABLISHED: u8 = 1;
        const CLOSE: u8 = 7;
        const CLOSE_WAIT: u8 = 8;
        const LISTEN: u8 = 10;
        let mut info = vec![0; TCP_INFO_LEN];
        info[0] = match self.peer_name() {
            Ok(_) if self.inbox.has_ended() => CLOSE_WAIT,
            Ok(_) => ESTABLISHED,
            Err(_) if self.is_listening() => LISTEN,
            Err(_) => CLOSE,
        };
        info
    }

    pub fn set_option(&self, level: i32, name: i32, value: &[u8]) -> ErrnoResult<()> {
        use libc::{SO_ACCEPTCONN, SO_DOMAIN, SO_ERROR, SO_PEERCRED, SO_PROTOCOL, SO_TYPE};
        self.check_level(level)?;
        let key = usual_name(level, name);
        let part = |len| value.get(..len).map(<[u8]>::to_vec).ok_or(Errno::EINVAL);
        let value = match key {
            (
                SOL_SOCKET,
                SO_TYPE | SO_DOMAIN | SO_PROTOCOL | SO_ACCEPTCONN | SO_ERROR | SO_PEERCRED,
            ) => {
                return Err(Errno::ENOPROTOOPT);
            }
            (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => part(TIMEVAL_LEN)?,
            (SOL_SOCKET, SO_LINGER) => part(8)?,
            (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF) => {
                let len = u32::from_ne_bytes(*value.first_chunk().ok_or(Errno::EINVAL)?) as usize;
                int(2 * len.clamp(2304, BUFFER_LEN)).as_bytes().to_vec()
            }
            (SOL_SOCKET, libc::SO_BINDTODEVICE) | (SOL_TCP, libc::TCP_CONGESTION) => value.to_vec(),
            (SOL_SOCKET | SOL_TCP, _) => part(4)?,
            _ => value.to_vec(),
        };
        self.options.borrow_mut().insert(key, value);
        Ok(())
    }
}
