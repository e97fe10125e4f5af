//! System V shared memory, semaphores and message queues, and POSIX message queues.
//!
//! These are a simulation's. They are the kernel's and not the world's, as if the guests had an IPC namespace of their own.

mod access;
pub mod listing;
pub mod messages;
pub mod named_queues;
pub mod segments;
pub mod semaphores;
mod table;

pub use self::table::{Access, Entry, Permissions, READ, Table, WRITE};

#[derive(Default)]
pub struct Ipc {
    pub segments: Table<segments::Segment>,
    pub semaphores: Table<semaphores::Set>,
    pub queues: Table<messages::Queue>,
    pub named_queues: named_queues::NamedQueues,
}
