//! Control messages, in which descriptors and process ids are translated. See `cmsg(3)`.

use std::ops::Range;
use std::rc::Rc;

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::file::OpenFile;
use crate::file::kinds::open_file;
use crate::process::pidfd::PidFd;
use crate::socket::file::{Socket, unix_end};
use crate::socket::unix::Sender;
use crate::task::Task;
use crate::world::{ErrnoResult, Handle, Ids, Opened};

/// Linux's default `optmem_max`, which bounds the control messages of one call.
pub const MAX_LEN: usize = 128 << 10;

/// Linux's `struct cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: usize,
    level: i32,
    kind: i32,
}

const HEADER_LEN: usize = size_of::<Header>();
pub const RIGHTS: (i32, i32) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
pub const CREDENTIALS: (i32, i32) = (libc::SOL_SOCKET, libc::SCM_CREDENTIALS);

/// The level and type of a message, and where its data lies.
type Message = ((i32, i32), Range<usize>);

pub fn parse(control: &[u8]) -> ErrnoResult<Vec<Message>> {
    let (mut messages, mut start) = (Vec::new(), 0);
    while let Some(Ok((header, _))) = control.get(start..).map(Header::read_from_prefix) {
        if header.len < HEADER_LEN || header.len > control.len() - start {
            return Err(Errno::EINVAL);
        }
        messages.push(((header.level, header.kind), start + HEADER_LEN..start + header.len));
        start += header.len.next_multiple_of(8);
    }
    Ok(messages)
}

/// Makes the guest's messages fit for the world. The files must be kept until they are sent.
/// Also gives the credentials that the messages claim.
pub fn export(
    task: &mut Task,
    control: &mut [u8],
) -> ErrnoResult<(Vec<Rc<OpenFile>>, Option<Sender>)> {
    let (mut files, mut claimed) = (Vec::new(), None);
    for (kind, data) in parse(control)? {
        let (ints, _) = control[data].as_chunks_mut();
        match (kind, ints) {
            (RIGHTS, fds) => {
                for fd in fds {
                    let file = task.any_file(i32::from_ne_bytes(*fd))?;
                    task.model().map_or(Ok(()), |model| model.export(file.handle()))?;
                    *fd = file.handle().0.to_ne_bytes();
                    task.note_passed(&file);
                    files.push(file);
                }
            }
            (CREDENTIALS, [pid, uid, gid]) => {
                let sender: Sender = zerocopy::transmute!([*pid, *uid, *gid]);
                check_claim(task, sender)?;
                claimed = Some(sender);
                if task.kernel.processes.any(Pid(sender.pid)).is_some() {
                    *pid = task.kernel.first_pid().0.to_ne_bytes();
                }
            }
            _ => {}
        }
    }
    Ok((files, claimed))
}

/// `unix(7)`: only the privileged may claim what is not theirs.
fn check_claim(task: &Task, Sender { pid, uid, gid }: Sender) -> ErrnoResult<()> {
    let process = task.process();
    let holds = |ids: Ids, id| [ids.real, ids.effective, ids.saved].contains(&id);
    let allowed = (pid == task.pid.0 || process.is_capable(Capability::SysAdmin))
        && (holds(process.credentials.uid, uid) || process.is_capable(Capability::SetUid))
        && (holds(process.credentials.gid, gid) || process.is_capable(Capability::SetGid));
    if allowed { Ok(()) } else { Err(Errno::EPERM) }
}

/// Names the guest that sent `bytes`, where the model's messages name the first process.
pub fn name_sender(task: &Task, socket: &OpenFile, control: &mut [u8], bytes: &[u8], peeked: bool) {
    for (kind, data) in parse(control).unwrap_or_default() {
        if kind == CREDENTIALS
            && Sender::read_from_bytes(&control[data.clone()])
                .is_ok_and(|sender| sender.pid == task.kernel.first_pid().0)
            && let Some(sender) = task.sender_of(socket, bytes, peeked)
        {
            control[data].copy_from_slice(sender.as_bytes());
        }
    }
}

/// Gives descriptors to the files in the world's messages, and says whether all of them got one.
/// `flags` are those of `recvmsg`.
pub fn import(
    task: &mut Task,
    socket: &OpenFile,
    control: &mut Vec<u8>,
    flags: i32,
) -> ErrnoResult<bool> {
    let mut complete = true;
    // Linux puts at most one such message in a call, after all the others.
    let Some((_, data)) = parse(control)?.into_iter().find(|(kind, _)| *kind == RIGHTS) else {
        return Ok(complete);
    };
    let close_on_exec = if flags & libc::MSG_CMSG_CLOEXEC == 0 { 0 } else { libc::O_CLOEXEC };
    // A message that is only peeked at arrives again.
    let mut copy = (flags & libc::MSG_PEEK != 0).then(|| task.kernel.passed_outputs.clone());
    let mut fds = Vec::new();
    for &handle in control[data.clone()].as_chunks().0 {
        let opened = task.world().import(Handle(i32::from_ne_bytes(handle)));
        let file = opened.map(|opened| {
            let outputs = copy.as_mut().unwrap_or(&mut task.kernel.passed_outputs);
            let opened = outputs.recognise(opened, unix_end(socket));
            received_file(task, opened)
        });
        match file.and_then(|file| task.add_descriptor(file, close_on_exec)) {
            Ok(fd) => fds.push(fd),
            Err(_) => complete = false,
        }
    }
    let (start, len) = (data.start - HEADER_LEN, HEADER_LEN + fds.as_bytes().len());
    let message =
        [Header { len, level: RIGHTS.0, kind: RIGHTS.1 }.as_bytes(), fds.as_bytes()].concat();
    control[start..start + len].copy_from_slice(&message);
    if !complete {
        control.truncate(if fds.is_empty() { start } else { start + len });
    }
    Ok(complete)
}

/// A pidfd or a Unix socket that a guest has sent goes on as what it was.
pub fn received_file(task: &mut Task, opened: Opened) -> Rc<OpenFile> {
    let file = task.world_file(opened);
    if let Some(pid) = task.kernel.watched_process(opened.id) {
        return OpenFile::new(file, PidFd(pid));
    }
    match task.kernel.unix_sockets.take_passed(opened.id) {
        Some(end) => OpenFile::new(file, Socket::foreign(Some(end))),
        None => open_file(file),
    }
}
