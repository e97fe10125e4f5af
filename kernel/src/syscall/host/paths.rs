//! The paths of a call that a real process makes.
//!
//! The host would show a guest the runtime's `/proc/self`, and the recorder's as the first process's. So a
//! path that leads through a guest's part of `/proc` is walked here. If it ends at something that is made up,
//! the kernel answers the call. If it leads out again, the host is given another path to the same place.

use hindsight_abi::call::{Arg, Follow, Outcome, Shape, int};
use hindsight_vmm::{RawSyscall, Stream, UserAddr};
use libc::{
    AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, O_CREAT, O_EXCL, O_NOFOLLOW, O_PATH, O_TRUNC,
};
use syscalls::Sysno;

use super::words::{Fd, PATH};
use super::{HostCall, by_row, forward, landlock};
use crate::errno::Errno;
use crate::error::{SysResult, tolerate};
use crate::file::Root;
use crate::file::kinds::open_named;
use crate::file::path::{GuestPath, Target};
use crate::file::world_file::OWN_TERMINAL;
use crate::procfs::tree;
use crate::syscall::emulate;
use crate::task::Task;
use crate::user::PATH_MAX;
use crate::world::{Location, Stat};

#[derive(Default)]
pub struct Paths {
    /// The arguments that the host gets other paths for.
    pub replaced: Vec<(usize, Vec<u8>)>,
    /// The same for every attempt. The kernel too goes by such a path.
    pub given: Vec<(usize, Vec<u8>)>,
    /// The argument that the host gets another directory for.
    pub directory: Option<(usize, u64)>,
    pub is_past_model: bool,
    /// The host has ended up in `/proc`, through a link that gave no sign of that.
    pub must_walk: bool,
    /// The call cuts a regular file short, which nobody may map meanwhile.
    pub truncates: bool,
    /// The output that the path is a name for, as `/dev/stderr` is.
    pub stream: Option<Stream>,
    is_logged: bool,
    is_holding: bool,
}

/// Those of `open`, if the call has any.
pub fn open_flags(call: RawSyscall, shape: &Shape) -> i32 {
    let flags = shape.position(Arg::OpenFlags).map_or(0, |index| int(call.args[index]));
    if flags & O_PATH == 0 { flags } else { flags & (O_PATH | O_NOFOLLOW) }
}

/// The path in argument `index`, whose bytes are `text`.
fn guest_path(
    task: &Task,
    call: RawSyscall,
    shape: &Shape,
    index: usize,
    text: Vec<u8>,
) -> Result<GuestPath, Errno> {
    let has = |flags: u8, flag| int(call.args[usize::from(flags)]) & flag != 0;
    let flags = open_flags(call, shape);
    let follows = match shape.args[index] {
        _ if flags & O_NOFOLLOW != 0 || flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => false,
        Arg::Path(Follow::ByDefault(flags)) => !has(flags, AT_SYMLINK_NOFOLLOW),
        Arg::Path(Follow::OnRequest(flags)) => has(flags, libc::AT_SYMLINK_FOLLOW),
        arg => arg == PATH,
    };
    let directory = index.checked_sub(1).filter(|&before| shape.args[before] == Arg::Dir);
    let at_flags = AT_EMPTY_PATH | if follows { 0 } else { AT_SYMLINK_NOFOLLOW };
    GuestPath::new(
        task,
        directory.map_or(AT_FDCWD, |before| int(call.args[before])),
        text,
        at_flags,
    )
}

fn status(task: &Task, target: &Target) -> Option<Stat> {
    task.world().stat(task.caller(), target.location()).ok()
}

impl Paths {
    /// Readies the paths for an attempt. False if the call is the kernel's to answer.
    pub fn resolve(&mut self, task: &mut Task, call: RawSyscall, shape: &Shape) -> SysResult<bool> {
        let mut texts = Vec::new();
        (self.replaced, self.directory) = (self.given.clone(), None);
        for (index, &arg) in
            shape.args.iter().enumerate().filter(|it| matches!(it.1, Arg::Path(_) | Arg::Name))
        {
            let addr = UserAddr(call.args[index]);
            let text = if addr.0 == 0 { Vec::new() } else { task.read_string(addr, PATH_MAX)? };
            texts.extend((addr.0 != 0).then(|| (addr, text.clone())));
            let text = self.given.iter().find(|it| it.0 == index).map_or(text, |it| it.1.clone());
            if task.kernel.machine.is_shadowed(task.space, addr, text.len() as u64 + 1) {
                self.replaced.push((index, text.clone()));
            }
            if arg == Arg::Name || text.len() == PATH_MAX {
                continue;
            }
            let path = guest_path(task, call, shape, index, text)?;
            // Any link on the way may lead to the first process's part of `/proc`.
            let target = if self.must_walk || shape.outcome == Outcome::Opened {
                path.walk(task)
            } else {
                path.resolve(task)
            }?;
            let target = match target.made_up_path() {
                None => target,
                Some(path) if self.is_past_model => Target {
                    path: tree::hosts_path(task, path),
                    made_up: None,
                    is_through_proc: true,
                    ..target
                },
                Some(_) if shape.outcome == Outcome::Opened => {
                    return landlock::check_open(
                        task,
                        AT_FDCWD.cast_unsigned().into(),
                        b"/proc/self/stat",
                        0,
                    )
                    .map(|()| false);
                }
                Some(_) => return Ok(false),
            };
            if open_flags(call, shape) & O_TRUNC != 0 {
                self.prepare_truncation(task, &target)?;
            }
            if target.is_through_proc {
                self.stream = target.base.stream().filter(|_| target.path.is_empty());
                let path = match task.sees_proc() {
                    true => Some(self.name_for_host(task, target)?),
                    // The host has no name for it.
                    false if target.path.is_empty() && !self.is_past_model => return Ok(false),
                    false => self.name_from_directory(
                        task,
                        target,
                        index.checked_sub(1).filter(|&it| shape.args[it] == Arg::Dir),
                    )?,
                };
                self.replaced.extend(path.map(|path| (index, path)));
            }
        }
        if !std::mem::replace(&mut self.is_logged, true) {
            texts.iter().try_for_each(|(addr, text)| task.kernel.machine.note_text(*addr, text))?;
        }
        Ok(true)
    }

    fn prepare_truncation(&mut self, task: &mut Task, target: &Target) -> SysResult<()> {
        let found = status(task, target).filter(|found| task.kernel.objects.is_shared(found.id()));
        self.truncates = found.is_some();
        let Some(found) = found else { return Ok(()) };
        task.check_not_running(&found, target.location())?;
        Ok(task.kernel.mapped_files().file_will_change(found.id(), 0..u64::MAX)?)
    }

    fn name_for_host(
        &mut self,
        task: &Task,
        Target { base, path, .. }: Target,
    ) -> SysResult<Vec<u8>> {
        if path.starts_with(b"/") {
            return Ok(path);
        }
        let start = if self.is_holding && !self.replaced.is_empty() {
            task.path_in_root(&base, base.path()?).ok_or(Errno::EXDEV)?
        } else {
            format!("/proc/thread-self/fd/{}", self.hold(task, Location::of(base.handle()))?)
                .into_bytes()
        };
        Ok(if path.is_empty() { start } else { [&start[..], b"/", &path].concat() })
    }

    /// A task with no `/proc` under its root has come there from a descriptor, which is in this argument. Without
    /// another name, the guest's own is right for all but the ids in it.
    fn name_from_directory(
        &mut self,
        task: &Task,
        target: Target,
        index: Option<usize>,
    ) -> SysResult<Option<Vec<u8>>> {
        let Some(index) = index.filter(|_| !target.path.is_empty() && !self.is_holding) else {
            return Ok(None);
        };
        let (start, path) = match target.path.strip_prefix(b"/proc") {
            Some(rest) => (Location::new(b"/proc"), [b".", rest].concat()),
            None => (Location::of(target.base.handle()), target.path.clone()),
        };
        self.directory = Some((index, self.hold(task, start)?));
        Ok(Some(path))
    }

    /// Gives the task a descriptor that names the file, until the attempt is over.
    fn hold(&mut self, task: &Task, file: Location) -> SysResult {
        let name = task.world_file(task.world().open(
            task.world().inherited().caller(),
            file,
            O_PATH,
            0,
        )?);
        self.is_holding = true;
        Ok(task.host()?.hold(task.world().descriptor(name.handle())?)?)
    }

    /// The attempt is over.
    pub fn let_go(&mut self, task: &Task) -> SysResult<()> {
        Ok(if std::mem::take(&mut self.is_holding) { task.host()?.let_go() } else { Ok(()) }?)
    }
}

/// What the call's first path leads to, if that exists.
fn found(task: &mut Task, call: RawSyscall, shape: &Shape) -> SysResult<Option<(Target, Stat)>> {
    let Some(index) = shape.args.iter().position(|arg| matches!(arg, Arg::Path(_))) else {
        return Ok(None);
    };
    let text = tolerate(task.read_string(UserAddr(call.args[index]), PATH_MAX))?;
    let target =
        text.and_then(|text| guest_path(task, call, shape, index, text).ok()?.resolve(task).ok());
    Ok(target.and_then(|target| status(task, &target).map(|status| (target, status))))
}

/// Whether the call opens `/dev/tty`. To the host, no guest has a controlling terminal.
pub fn names_own_terminal(task: &mut Task, call: RawSyscall, shape: &Shape) -> SysResult<bool> {
    Ok(shape.outcome == Outcome::Opened
        && found(task, call, shape)?.is_some_and(|it| it.1.special_device == OWN_TERMINAL))
}

pub fn creat(task: &mut Task, RawSyscall { args: [path, mode, ..], .. }: RawSyscall) -> SysResult {
    let flags = (O_CREAT | libc::O_WRONLY | O_TRUNC).cast_unsigned().into();
    by_row(task, RawSyscall { number: Sysno::open as u64, args: [path, flags, mode, 0, 0, 0] })
}

pub fn truncate(task: &mut Task, call: RawSyscall) -> SysResult {
    let (shape, len) = (Shape::of(&[PATH]), call.args[1]);
    let found = found(task, call, &shape)?
        .filter(|it| task.kernel.objects.is_shared(it.1.id()) && len.cast_signed() >= 0);
    let Some((target, found)) = found else { return forward(task, call, shape) };
    task.check_not_running(&found, target.location())?;
    task.kernel.mapped_files().file_will_change(found.id(), len..u64::MAX)?;
    forward(task, call, shape)?;
    task.kernel.mapped_files().file_resized(found.id(), len)?;
    Ok(0)
}

pub fn add_watch(task: &mut Task, call: RawSyscall) -> SysResult {
    let follows = int(call.args[2]).cast_unsigned() & libc::IN_DONT_FOLLOW == 0;
    forward(task, call, Shape::of(&[Fd, if follows { PATH } else { Arg::Path(Follow::Never) }]))
}

pub fn getcwd(task: &mut Task, call: RawSyscall) -> SysResult {
    match task.files().cwd().proc_path() {
        Some(_) => emulate(task, call),
        None => super::by_row(task, call),
    }
}

/// `chdir` and `fchdir`. The kernel keeps the directory too, for the paths that it walks.
pub fn change_directory(task: &mut Task, call: RawSyscall) -> SysResult {
    let by_descriptor = call.number == Sysno::fchdir as u64;
    let directory = task.files().table.get_any(int(call.args[0])).ok().filter(|_| by_descriptor);
    if directory.is_some_and(|it| Target::of(it).made_up_path().is_some()) {
        return emulate(task, call);
    }
    let entered = |task: &mut Task, _| {
        let directory = open_named(task.borrow_directory(c".")?);
        task.files_mut().set_cwd(directory);
        Ok(0)
    };
    HostCall::new(task, call, Shape::of(&[if by_descriptor { Fd } else { PATH }]))
        .then(entered)
        .make(task)
}

pub fn chroot(task: &mut Task, call: RawSyscall) -> SysResult {
    let entered = |task: &mut Task, _| {
        let directory = open_named(task.borrow_directory(c"/")?);
        task.files_mut().set_root(Root { directory });
        Ok(0)
    };
    HostCall::new(task, call, Shape::of(&[PATH])).past_the_model().then(entered).make(task)
}
