//! What the kernel knows of sockets beyond what the world does.

pub mod file;
pub mod netlink;
pub mod passed_outputs;
mod peers;
pub mod unix;
