//! The ports of netlink sockets. `netlink(7)`: a process's first one gets its pid, and programs
//! pick out their answers by that. The world would give it the recorder's.

use std::cell::Cell;

use zerocopy::IntoBytes;

use crate::file::OpenFile;
use crate::task::Task;
use crate::world::Address;

#[derive(Default)]
pub struct Port {
    /// The socket has been used, so it has a port or has had its chance of one.
    is_settled: Cell<bool>,
}

impl Port {
    /// Binds a netlink socket that has no port yet to the caller's pid, if that is free. `asked` is
    /// what the guest binds it to, if it does. Says whether the socket has been bound.
    pub fn bind_to_pid(&self, task: &Task, socket: &OpenFile, asked: Option<&[u8]>) -> bool {
        // `struct sockaddr_nl` is the family, the port and the groups.
        let groups = match asked.map(|bytes| bytes.as_chunks::<4>().0) {
            None => 0,
            Some([family, [0, 0, 0, 0], groups]) if i32::from(family[0]) == libc::AF_NETLINK => {
                i32::from_ne_bytes(*groups)
            }
            Some(_) => return false,
        };
        !self.is_settled.replace(true) && {
            let (name, directory) =
                ([libc::AF_NETLINK, task.pid.0, groups], task.files().cwd().handle());
            let address = Address { bytes: name.as_bytes(), directory };
            task.world().bind(task.caller(), socket.handle(), address).is_ok()
        }
    }
}
