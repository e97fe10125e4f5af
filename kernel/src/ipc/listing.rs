//! The tables under `/proc/sysvipc`, which `ipcs` reads.

use super::Table;
use crate::kernel::Kernel;

pub type Listing = fn(&mut Kernel) -> String;

pub fn listing(name: &[u8]) -> Option<Listing> {
    match name {
        b"shm" => Some(segments),
        b"sem" => Some(semaphores),
        b"msg" => Some(queues),
        _ => None,
    }
}

/// `columns` gives the fields of a line that come before the owners, and those after them.
fn list<T>(table: &Table<T>, heading: &str, columns: impl Fn(&T, u64) -> [String; 2]) -> String {
    let lines = table.iter().map(|(id, entry)| {
        let (permissions, [before, after]) =
            (entry.permissions, columns(&entry.object, entry.changed));
        let [uid, gid, creator_uid, creator_gid] = permissions.owners();
        let (key, mode) = (permissions.key, permissions.mode);
        format!("{key} {id} {mode:o} {before} {uid} {gid} {creator_uid} {creator_gid} {after}\n")
    });
    std::iter::once(format!("{heading}\n")).chain(lines).collect()
}

fn segments(kernel: &mut Kernel) -> String {
    kernel.ipc.segments.forget_dead(&kernel.machine);
    let heading =
        "key shmid perms size cpid lpid nattch uid gid cuid cgid atime dtime ctime rss swap";
    list(&kernel.ipc.segments, heading, |it, changed| {
        [
            format!(
                "{} {} {} {}",
                it.len,
                it.creator,
                it.last_user,
                kernel.spaces.attachments(&kernel.machine, it.object)
            ),
            format!("{} {} {changed} {} 0", it.attached, it.detached, it.len),
        ]
    })
}

fn semaphores(kernel: &mut Kernel) -> String {
    let heading = "key semid perms nsems uid gid cuid cgid otime ctime";
    list(&kernel.ipc.semaphores, heading, |it, changed| {
        [it.semaphores.len().to_string(), format!("{} {changed}", it.operated)]
    })
}

fn queues(kernel: &mut Kernel) -> String {
    let heading = "key msqid perms cbytes qnum lspid lrpid uid gid cuid cgid stime rtime ctime";
    list(&kernel.ipc.queues, heading, |it, changed| {
        [
            format!("{} {} {} {}", it.bytes(), it.messages.len(), it.sent.1, it.received.1),
            format!("{} {} {changed}", it.sent.0, it.received.0),
        ]
    })
}
