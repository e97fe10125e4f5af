//! The requests of `ioctl_tty(2)` that are about sessions, groups and signals.

use hindsight_vmm::Pid;
use libc::{TIOCGPGRP, TIOCGSID, TIOCNOTTY, TIOCSCTTY, TIOCSIG, TIOCSPGRP, TIOCSWINSZ};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::signal::Signal;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::terminal::access::TerminalUse;
use crate::terminal::{TerminalId, query};
use crate::user::UserPtr;
use crate::world::ErrnoResult;

/// Whether a background process gets `SIGTTOU` for the request.
pub fn changes_terminal(request: u32) -> bool {
    use libc::*;
    [TCSETS, TCSETSW, TCSETSF, TCSETS2, TCSETSW2, TCSETSF2, TCSETA, TCSETAW, TCSETAF]
        .into_iter()
        .chain([TCSBRK, TCSBRKP, TCXONC, TCFLSH, TIOCSBRK, TIOCCBRK, TIOCSETD])
        .any(|known| known == u64::from(request))
}

/// Answers the request, unless it is the world's to answer. `forward` hands it to the world.
pub fn control(
    task: &mut Task,
    file: &OpenFile,
    request: u32,
    argument: u64,
    forward: impl FnOnce(&mut Task) -> SysResult,
) -> SysResult {
    let request = u64::from(request);
    let is_ours = matches!(
        request,
        TIOCSCTTY | TIOCNOTTY | TIOCGPGRP | TIOCSPGRP | TIOCGSID | TIOCSWINSZ | TIOCSIG
    );
    let Some(id) = is_ours.then(|| task.kernel.terminals.terminal_of(file)).flatten() else {
        return forward(task);
    };
    task.kernel.notice_hangups();
    let (is_own, is_master) = (task.process().terminal == Some(id), file.is_terminal_master());
    let number = UserPtr::<i32>::decode(argument);
    match request {
        TIOCSCTTY => task.take_terminal(file, id, i32::decode(argument) == 1)?,
        TIOCNOTTY if is_own && !is_master => task.give_up_terminal(id),
        TIOCGPGRP if is_own || is_master => {
            task.write(
                number,
                &task.kernel.terminals.foreground(id).map_or(0, |group| task.local(group).0),
            )?;
        }
        TIOCGSID if is_own || is_master => {
            let session = task.kernel.terminals.session(id).ok_or(Errno::ENOTTY)?;
            task.write(number, &task.local(session).0)?;
        }
        TIOCSPGRP => set_foreground(task, file, id, number)?,
        TIOCSWINSZ => {
            let size = |task: &Task| query::<[u16; 4]>(task.world(), file, libc::TIOCGWINSZ);
            let old = size(task);
            forward(task)?;
            // The recorder gets the signals of its own terminal from the world.
            if id != TerminalId::Recorders && size(task) != old {
                task.kernel.signal_foreground(id, Signal::SIGWINCH);
            }
        }
        TIOCSIG => {
            forward(task)?;
            task.kernel.signal_foreground(id, Signal::new(i32::decode(argument))?);
        }
        _ => return Err(Errno::ENOTTY.into()),
    }
    Ok(0)
}

fn set_foreground(
    task: &mut Task,
    file: &OpenFile,
    id: TerminalId,
    group: UserPtr<i32>,
) -> SysResult<()> {
    task.check_terminal_access(file, TerminalUse::Change)
        .map_err(|errno| if errno == Errno::EIO { Errno::ENOTTY } else { errno })?;
    let group = Pid(task.read(group)?);
    let mut group = task.global(group);
    if group.0 < 0 {
        return Err(Errno::EINVAL.into());
    }
    if task.process().terminal != Some(id) {
        return Err(Errno::ENOTTY.into());
    }
    let session_of_process = || Some(task.kernel.processes.any(group)?.session);
    let job = task.world().inherited().group;
    match task.kernel.session_of_group(group).or_else(session_of_process) {
        Some(session) if session != task.process().session => return Err(Errno::EPERM.into()),
        Some(_) if id == TerminalId::Recorders => set_outside_foreground(task, file, job)?,
        Some(_) => {}
        None if id == TerminalId::Recorders => {
            set_outside_foreground(task, file, std::mem::replace(&mut group, job))?;
        }
        None => return Err(Errno::ESRCH.into()),
    }
    task.kernel.terminals.set_foreground(id, group);
    Ok(())
}

fn set_outside_foreground(task: &Task, file: &OpenFile, group: Pid) -> ErrnoResult<()> {
    let (request, mut group) =
        (TIOCSPGRP.try_into().or(Err(Errno::ENOTTY))?, group.0.to_ne_bytes());
    task.world().device_control(task.caller(), file.handle(), request, 0, &mut group).map(drop)
}
