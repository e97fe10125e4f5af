//! The ports of netlink sockets. `netlink(7)`: a process's first one gets its pid, and programs
//! pick out their answers by that. The world would give it the recorder's.

use std::cell::Cell;

use hindsight_vmm::Pid;

#[derive(Default)]
pub struct Port {
    /// The socket has been used, so it has a port or has had its chance of one.
    is_settled: Cell<bool>,
}

impl Port {
    /// The address with `pid` for a port, if the socket has had no chance of one yet. `asked` is what the
    /// guest binds it to, if it does.
    pub fn address(&self, pid: Pid, asked: Option<&[u8]>) -> Option<[i32; 3]> {
        // `struct sockaddr_nl` is the family, the port and the groups.
        let groups = match asked.map(|bytes| bytes.as_chunks::<4>().0) {
            None => 0,
            Some([family, [0, 0, 0, 0], groups]) if i32::from(family[0]) == libc::AF_NETLINK => {
                i32::from_ne_bytes(*groups)
            }
            Some(_) => return None,
        };
        (!self.is_settled.replace(true)).then_some([libc::AF_NETLINK, pid.0, groups])
    }
}
