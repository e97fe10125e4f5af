//! How the tasks of real processes begin and end: the first, `clone`, `execve` and `exit`.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hindsight_abi::EntryPoint;
use hindsight_abi::control::{Command, SHARED_FD};
use hindsight_abi::layout::{BELL, BOARD_FILE, CALL_DATA, CONTROL, DATA, HOST_VDSO, RUNTIME};
use hindsight_abi::layout::{SCRATCH, SCRATCH_AREAS, SHARED, TASKS};
use hindsight_abi::task::{MOST_TASKS, SIGNAL_STACK_LEN, Task, TaskSlot, VMMS_TURN};
use hindsight_replay_log::{PAGE_SIZE, Pid};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::lifeline::Lifeline;
use super::own_descriptors::{Own, Table};
use super::process::HostProcess;
use super::scratch::{SMALLEST, map_private};
use super::task::{HostTask, State};
use super::{Board, Tasks};
use crate::error::{Doing, VmmError};
use crate::helper::batch::{Call, decode};
use crate::helper::mailbox::Mailbox;
use crate::helper::{FAULTS, Helper, HelperPool, SA_RESTORER, Shared, arg, executable};
use crate::regions::USER_RANGE;

const ACTION: &str = "start a guest's process";
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const SHARED_FIXED: i32 = libc::MAP_SHARED | libc::MAP_FIXED;

fn has(flags: u64, flag: i32) -> bool {
    flags & arg(flag) != 0
}

fn small(number: usize) -> u32 {
    number.try_into().expect("the board has few numbers")
}

fn new_id(result: u64) -> Result<Pid, VmmError> {
    // A process that has been killed answers every call with zero.
    match i32::try_from(result) {
        Ok(0) => Err(VmmError::Refused(Errno::AGAIN.into())),
        Ok(id @ 2..) => Ok(Pid(id)),
        _ => Err(VmmError::Corrupted(CONTROL.address())),
    }
}

impl Board {
    /// Enters a task whose block is ready.
    fn enter(
        &self,
        tid: Pid,
        (shared, slot): (&Rc<Shared>, TaskSlot),
        process: Rc<HostProcess>,
        table: Rc<Table>,
    ) -> Result<Rc<HostTask>, VmmError> {
        let (number, state) = (self.free_number()?, Cell::new(State::Idle));
        let (shared, table, (end, scratch)) = (shared.clone(), table.into(), Default::default());
        let task =
            Rc::new(HostTask { tid, slot, number, process, table, shared, state, end, scratch });
        task.block().number.set(small(number));
        self.add_task(&task);
        Ok(task)
    }

    /// Moves a process to a group by `call`. Does nothing unless the group is the guests' or is to be its own.
    pub fn join_group(
        &self,
        pid: Pid,
        group: Pid,
        call: impl FnOnce() -> Result<bool, VmmError>,
    ) -> Result<(), VmmError> {
        let Some(process) = self.processes.borrow().get(&pid).cloned() else { return Ok(()) };
        self.groups.borrow_mut().retain(|_, lifeline| lifeline.strong_count() != 0);
        let known = self.groups.borrow().get(&group).and_then(std::rc::Weak::upgrade);
        let lifeline = match known {
            Some(lifeline) => lifeline,
            None if group == pid => Rc::new(Lifeline::new(group).map_err(VmmError::Refused)?),
            None => return Ok(()),
        };
        if call()? {
            self.groups.borrow_mut().insert(group, Rc::downgrade(&lifeline));
            process.lifeline.replace(Some(lifeline));
        }
        Ok(())
    }
}

impl Helper {
    /// Starts the process of a recording's first guest, with no descriptors and in a session of its own.
    /// There the host's job control leaves it alone, as the kernel has its own.
    pub fn spawn_real(pool: &Rc<HelperPool>, board: &Rc<Board>) -> Result<Self, VmmError> {
        let file = executable::open()?;
        let mut helper = Self::execute(pool, board.executable.get_or_init(|| file).as_fd(), true)?;
        let pid = Pid(helper.pid.as_raw_nonzero().get());
        let process = HostProcess::new(pid, None, None)?;
        process.descriptor_limits.set([getrlimit(Resource::Nofile).maximum.unwrap_or(1 << 20); 2]);
        board.add_process(&process)?;
        helper.become_real(board, process, Table::first())?;
        let [_, hard] = helper.selected().process.descriptor_limits.get();
        helper.set_up_program(SHARED_FD)?;
        helper.limit_descriptors(hard, hard)?;
        helper.move_own_out_of_the_way()?;
        helper.without_descriptor_limit(|| {
            helper.keep(helper.lend(board.arena.file())?, Own::Arena)
        })?;
        board
            .join_group(pid, pid, || helper.require(ACTION, libc::SYS_setsid, &[]).map(|_| true))?;
        Ok(helper)
    }

    /// Gives it its first task, which leads `process`.
    fn become_real(
        &mut self,
        board: &Rc<Board>,
        process: Rc<HostProcess>,
        table: Rc<Table>,
    ) -> Result<(), VmmError> {
        let task = board.enter(process.pid, (self.shared(), TaskSlot::FIRST), process, table)?;
        let (mapped_len, (scratch, epoch, is_unlimited, memory_file)) =
            (Cell::new(PAGE_SIZE), Default::default());
        let (board, slots, selected) =
            (board.clone(), vec![task.clone()].into(), RefCell::new(task));
        self.tasks = Some(Tasks {
            board,
            slots,
            selected,
            running: Default::default(),
            mapped_len,
            scratch,
            epoch,
            is_unlimited,
            memory_file,
        });
        self.shared().settings().is_real.set(1);
        Ok(())
    }

    /// Sets up a helper that Linux has just loaded the runtime into. Its own memory is `shared_fd`.
    fn set_up_program(&mut self, shared_fd: u64) -> Result<(), VmmError> {
        let board = self.tasks().board.clone();
        self.sealed = board.vdso.as_ref().map(|vdso| vdso.move_in(self)).transpose()?.flatten();
        let sealed = self.sealed.clone().unwrap_or(0..0);
        let mut calls = Vec::new();
        for (start, end) in
            [(0, RUNTIME.start), (RUNTIME.end, HOST_VDSO.start), (DATA.end, USER_RANGE.end.0)]
        {
            let [below, above] = [sealed.start, sealed.end].map(|edge| edge.clamp(start, end));
            let parts = [[start, below - start], [above, end - above]].into_iter();
            calls.extend(
                parts.filter(|[_, len]| *len != 0).map(|it| Call::new(libc::SYS_munmap, &it)),
            );
        }
        let signals = (1..=64).filter(|it| ![libc::SIGKILL, libc::SIGSTOP].contains(it));
        calls.extend(signals.map(|signal| self.set_action(signal, signal != libc::SIGCHLD)));
        self.require_all(ACTION, &calls)?;
        let part = |range: std::ops::Range<u64>, access: i32| {
            [
                range.start,
                range.end - range.start,
                arg(access),
                arg(SHARED_FIXED),
                0,
                range.start - BOARD_FILE.start,
            ]
        };
        let parts = [
            part(BOARD_FILE.start..BELL.address(), libc::PROT_READ),
            part(BELL.address()..BOARD_FILE.end, READ_WRITE),
        ];
        self.map_file(board.shared.file(), &parts)?.doing(ACTION)?;
        self.shared().settings().has_board.set(1);
        self.prepare_for_limit()?;
        self.set_up_space(shared_fd)
    }

    /// The call that has a signal passed on to the kernel, or gives it its default action.
    pub(crate) fn set_action(&self, signal: i32, is_caught: bool) -> Call {
        let (at, handler) = match is_caught {
            true if FAULTS.contains(&signal) => {
                (SCRATCH.start, EntryPoint::SignalHandler.address())
            }
            true => (SCRATCH.start + 32, EntryPoint::SignalForwarder.address()),
            false => (SCRATCH.start + 64, 0),
        };
        // The handlers make their own sigreturn, but Linux wants a restorer all the same.
        let flags = arg(libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART) | SA_RESTORER;
        self.shared().write_words(at, &[handler, flags, handler, u64::MAX]);
        Call::new(libc::SYS_rt_sigaction, &[arg(signal), at, 0, 8])
    }

    /// Gives a new helper's first task its memory, and then lets it take signals.
    fn set_up_space(&self, shared_fd: u64) -> Result<(), VmmError> {
        let (slot, scratch) =
            (TaskSlot::FIRST, SCRATCH_AREAS.start..SCRATCH_AREAS.start + SMALLEST);
        let shared = [CALL_DATA, TASKS.start..TASKS.start + PAGE_SIZE].map(|range| {
            let (len, offset) = (range.end - range.start, range.start - SHARED.start);
            let arguments =
                [range.start, len, arg(READ_WRITE), arg(SHARED_FIXED), shared_fd, offset];
            Call::new(libc::SYS_mmap, &arguments)
        });
        let memory =
            [shared, map_private(slot.area()..slot.stack_top()), map_private(scratch.clone())];
        self.require_all(ACTION, memory.as_flattened())?;
        self.assign_scratch(&self.selected(), scratch);
        self.describe_selected();
        self.shared().write_words(SCRATCH.start, &[slot.area(), 0, SIGNAL_STACK_LEN]);
        let (close, stack) = (
            Call::new(libc::SYS_close, &[shared_fd]),
            Call::new(libc::SYS_sigaltstack, &[SCRATCH.start]),
        );
        self.require_all(ACTION, &[close, stack, self.mask(false)]).map(drop)
    }

    /// The call that blocks all signals, or none.
    pub(super) fn mask(&self, is_blocked: bool) -> Call {
        let at = SCRATCH.end - 32 + 8 * u64::from(is_blocked);
        self.shared().write_words(at, &[if is_blocked { u64::MAX } else { 0 }]);
        Call::new(libc::SYS_rt_sigprocmask, &[arg(libc::SIG_SETMASK), at, 0, 8])
    }

    /// Has the selected task call `clone`, and then make the call `after`. The child starts with all signals blocked.
    fn make_clone(&self, arguments: &[u64], after: Option<Call>) -> Result<Pid, VmmError> {
        self.tasks().board.free_number()?;
        if !has(arguments[0], libc::CLONE_THREAD) {
            self.tasks().board.deaths.watch().map_err(VmmError::Refused)?;
        }
        let clone = Call::new(libc::SYS_clone, arguments).main();
        let calls =
            Vec::from_iter([self.mask(true), clone, self.mask(false)].into_iter().chain(after));
        new_id(self.batch(&calls)?.map_err(VmmError::Refused)?)
    }

    /// The process and the table of the selected task's new child.
    fn inheritance(&self, id: Pid, flags: u64) -> Result<(Rc<HostProcess>, Rc<Table>), VmmError> {
        let maker = self.selected();
        let table = maker.table.borrow().clone();
        let table = if has(flags, libc::CLONE_FILES) { table } else { table.copy() };
        if has(flags, libc::CLONE_THREAD) {
            return Ok((maker.process.clone(), table));
        }
        let parent =
            if has(flags, libc::CLONE_PARENT) { maker.process.parent } else { Some(maker.pid()) };
        let process = HostProcess::new(id, parent, Some(&maker.process))?;
        self.tasks().board.add_process(&process).map(|()| (process, table))
    }

    /// Makes a child of the selected task in a copy of this space. `flags` are those of `clone`.
    pub fn fork_real(&self, flags: u64) -> Result<Self, VmmError> {
        let (child, memory) = self.bare_fork(flags | arg(libc::SIGCHLD))?;
        child.set_up_space(memory).map(|()| child)
    }

    /// `flags` include the signal for the parent. The child can make calls, but cannot run a guest, and blocks all
    /// signals. It comes with its descriptor of its shared memory.
    pub(super) fn bare_fork(&self, flags: u64) -> Result<(Self, u64), VmmError> {
        let mailbox = Mailbox::new(&self.pool)?;
        let (own, new) = (self.shared().settings(), mailbox.shared.settings());
        [&new.is_real, &new.has_board].into_iter().for_each(|word| word.set(1));
        new.has_host_vdso.set(own.has_host_vdso.get());
        let memory = self.lend(mailbox.shared.file())?;
        let close = (!has(flags, libc::CLONE_FILES)).then(|| Call::new(libc::SYS_close, &[memory]));
        let pid = self.make_clone(&[flags, 0, 0, 0, 0, memory], close);
        if pid.is_err() && has(flags, libc::CLONE_FILES) {
            self.close(memory)?;
        }
        let pid = pid?;
        let (process, table) = self.inheritance(pid, flags)?;
        let mut child = self.child(super::process::host_pid(pid), mailbox);
        child.become_real(&self.tasks().board, process, table)?;
        self.stop_spinning();
        Ok((child, memory))
    }

    /// Ends the process of a helper that no guest has come to run in.
    pub fn discard(&self) {
        self.tasks().board.end_process(self.selected().pid());
    }

    /// Makes a child of the selected task in this space.
    pub fn clone_task(&self, flags: u64) -> Result<Rc<HostTask>, VmmError> {
        let (slot, previous) = self.free_slot()?;
        let place = slot.task();
        self.shared().write(place.address(), &[0; size_of::<Task>()]);
        let block = self.shared().view(slot.task());
        block.turn.store(VMMS_TURN, SeqCst);
        block.is_alive.set(1);
        block.number.set(small(self.tasks().board.free_number()?));
        let own = libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID;
        let own =
            own | if has(flags, libc::CLONE_THREAD) { libc::CLONE_SIGHAND } else { libc::SIGCHLD };
        let is_alive = place.address() + std::mem::offset_of!(Task, is_alive) as u64;
        let arguments = [flags | arg(own), slot.stack_top(), 0, is_alive];
        let tid = self.make_clone(&arguments, None).inspect_err(|_| block.is_alive.set(0))?;
        let (process, table) = self.inheritance(tid, flags)?;
        let task = self.tasks().board.enter(tid, (self.shared(), slot), process, table)?;
        // It may have had a signal already, and under another number.
        self.tasks().board.look_at(&task);
        let mut slots = self.tasks().slots.borrow_mut();
        match previous {
            Some(index) => {
                task.scratch.set(std::mem::replace(&mut slots[index], task.clone()).scratch.take())
            }
            None => slots.push(task.clone()),
        }
        Ok(task)
    }

    /// A slot whose memory is mapped, and its index if a task has had it.
    fn free_slot(&self) -> Result<(TaskSlot, Option<usize>), VmmError> {
        let tasks = self.tasks();
        let is_free = |it: &Rc<HostTask>| {
            it.is_gone() && it.slot != TaskSlot::FIRST && it.block().is_alive.get() == 0
        };
        if let Some(index) = tasks.slots.borrow().iter().position(is_free) {
            return Ok((TaskSlot(index as u64), Some(index)));
        }
        let slot = TaskSlot(tasks.slots.borrow().len() as u64);
        if slot.0 >= MOST_TASKS {
            return Err(VmmError::Refused(Errno::AGAIN.into()));
        }
        let len = tasks.mapped_len.get();
        if slot.task().range().end > TASKS.start + len {
            self.plain_syscall(libc::SYS_mremap, &[TASKS.start, len, 2 * len, 0])?
                .map_err(VmmError::Refused)?;
            tasks.mapped_len.set(2 * len);
        }
        self.batch(&map_private(slot.area()..slot.stack_top()))?.map_err(VmmError::Refused)?;
        Ok((slot, None))
    }

    /// Ends a task, unless it leads its process, through which the host lets us reach the memory.
    pub fn dismiss(&self, task: &Rc<HostTask>) -> Result<(), VmmError> {
        if task.tid == task.pid() {
            return Ok(());
        }
        self.select(task)?;
        // Linux would close them only some time after the thread's end has been seen.
        let is_last_user = Rc::strong_count(&task.table.borrow()) == 1;
        let close = is_last_user.then(|| Call::new(libc::SYS_close_range, &[0, u32::MAX.into()]));
        self.batch(&Vec::from_iter(close.into_iter().chain([self.mask(true)]))).map(drop)?;
        self.tasks().board.collect();
        match self.call_task(task, Command::Exit) {
            Ok(_) | Err(VmmError::HelperDied) => self.tasks().board.remove_task(task),
            Err(error) => return Err(error),
        }
        task.table.replace(Table::first());
        Ok(())
    }

    /// Runs `action` in a task that has a copy of the descriptors. Closing any descriptor of a file
    /// releases the locks that its table has on it, and this table has none.
    pub fn apart<T>(&self, action: impl FnOnce() -> Result<T, VmmError>) -> Result<T, VmmError> {
        let Ok(before) = self.free_task() else { return action() };
        let task =
            self.clone_task(arg(libc::CLONE_THREAD | libc::CLONE_FS | libc::CLONE_SYSVSEM))?;
        let result = self.select(&task).and_then(|()| action());
        self.dismiss(&task)?;
        self.select(&before).and(result)
    }

    /// Has the selected task execute the runtime anew, and gives the helper that it then is.
    pub fn exec(&self) -> Result<Self, VmmError> {
        const PATIENCE: Duration = Duration::from_millis(20);
        let (board, task) = (&self.tasks().board, self.selected());
        let mailbox = Mailbox::new(&self.pool)?;
        mailbox.shared.settings().is_real.set(1);
        if task.is_gone() {
            let mut helper = Self::new(super::process::host_pid(task.pid()), &self.pool, mailbox);
            helper.become_real(board, task.process.clone(), Table::first())?;
            board.remove_tasks(&task.process);
            return Ok(helper);
        }
        let program =
            self.lend(board.executable.get().expect("the first helper has run it").as_fd())?;
        let memory = self.lend(mailbox.shared.file())?;
        self.require_all(ACTION, &[self.mask(true)])?;
        board.collect();
        let name = self.scratch(32, b"hindsight-guest\0");
        let number = self.scratch(64, format!("{memory}\0").as_bytes());
        self.shared().write_words(SCRATCH.start, &[name, number, 0]);
        let (argv, nothing) = (SCRATCH.start, SCRATCH.start + 16);
        let arguments = [program, nothing, argv, nothing, arg(libc::AT_EMPTY_PATH)];
        self.write_batch(&[Call::new(libc::SYS_execveat, &arguments)]);
        self.mailbox.post_only(task.block(), Command::Batch);
        let mut helper = Self::new(super::process::host_pid(task.pid()), &self.pool, mailbox);
        let first = helper.shared().view(TaskSlot::FIRST.task());
        helper.mailbox.post_only(first, Command::Copy);
        while !task.is_gone() && !helper.mailbox.doze(first, PATIENCE) {
            if task.has_answered() {
                decode(task.block().result.get()).doing(ACTION)?;
            }
            board.find_deaths();
            board.check_stopped(task.pid());
            task.process.resume();
        }
        let has_died = task.is_gone();
        board.remove_tasks(&task.process);
        let table = task.table.borrow().copy();
        helper.become_real(board, task.process.clone(), table)?;
        if has_died {
            board.remove_tasks(&task.process);
        }
        helper.close(program)?;
        helper.set_up_program(memory).map(|()| helper)
    }
}
