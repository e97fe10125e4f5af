//! What the detectors make of events: system calls, signals, and the lives of threads and mappings.

use std::ops::Range;

use hindsight_abi::call::int;
use hindsight_abi::trace::Atomicity;
use hindsight_replay_log::{Cause, Effect, Event, Register};
use hindsight_vmm::{
    AddrRange, PAGE_SIZE, Protection, Registers, Replay, SpaceId, ThreadId, UserAddr,
};

use super::running::Running;
use super::{Detector, Space, Thread, Unchecked};
use crate::finding::{Access, Accessor, Finding, Problem, Source};
use crate::heap::Roots;
use crate::hooks::{Buffer, Meaning, Sync};
use crate::races::{MOST_RECORDS, Syscall};
use crate::{ToolError, syscalls};

/// A function may keep data this far below `rsp`.
const RED_ZONE: u64 = 128;
/// The part of a control block that has its thread's argument and result. Before it is the pointer to the DTV, which is kept.
const THREAD_BLOCK: Range<u64> = 16..0x900;
const BY_SYSCALL: Option<(Accessor, &str)> = Some((Accessor::Syscall, "a system call"));

fn numbers(range: AddrRange) -> Range<u64> {
    crate::span(range.start.0, range.len())
}

/// The start of the stack that has this address, if it is a mapping of its own: one with a guard or nothing below it.
fn stack_start(replay: &Replay, space: SpaceId, address: u64) -> Option<u64> {
    let regions = replay.regions(space).ok()?;
    let stack = regions.find(UserAddr(address)).filter(|region| region.object().is_none())?;
    let is_main = stack.range.end.0 >= hindsight_vmm::USER_RANGE.end.0 - PAGE_SIZE;
    let below = regions.find(UserAddr(stack.range.start.0.checked_sub(1)?));
    below.map_or(is_main, |it| it.protection == Protection::NONE).then_some(stack.range.start.0)
}

impl Detector {
    pub(super) fn before_event(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        if self.common.plan.wanted.races && self.latest >= MOST_RECORDS {
            return Err(ToolError::TooLong(MOST_RECORDS));
        }
        let (Registers { rsp, fs_base, .. }, shape_of) =
            (replay.registers(event.thread)?, self.shape_of);
        if let Some(mut running) = self.running(replay, event.thread) {
            running.thread.rsp = rsp;
            if std::mem::replace(&mut running.thread.fs_base, fs_base) != fs_base
                && running.common.plan.wanted.races
            {
                running.common.races.name_thread(running.thread.slot, fs_base);
            }
            if let Cause::Syscall { number, args } = event.cause {
                running.enter_syscall(
                    event,
                    Syscall { number: number.cast_signed(), args, shape: shape_of(number, args) },
                );
            }
        }
        // A space also ends when its process executes another program.
        let is_exit =
            event.effects.iter().any(|effect| matches!(effect, Effect::EndProcess { .. }));
        for effect in event.effects.iter().filter(|_| is_exit) {
            if let Effect::EndSpace { space, .. } = *effect {
                self.find_leaks(replay, space)?;
            }
        }
        Ok(())
    }

    pub(super) fn after_event(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        let is_mapping =
            |effect: &Effect| matches!(effect, Effect::Map { .. } | Effect::Move { .. });
        let mut is_allocators = false;
        if let Some(mut running) = self.running(replay, event.thread) {
            // jemalloc starts threads.
            let is_stack = matches!(event.cause, Cause::Syscall { number, args } if number.cast_signed() == libc::SYS_mmap && int(args[3]) & libc::MAP_STACK != 0);
            is_allocators =
                !is_stack && event.effects.iter().any(is_mapping) && running.is_in_allocator();
            running.go_on_after(event);
        }
        let creator = self.threads.get(&event.thread).map(|thread| thread.slot);
        for effect in &event.effects {
            match *effect {
                Effect::Map { space, range, .. } => {
                    self.remap(space, numbers(range), Some(is_allocators))
                }
                Effect::Unmap { space, range } => self.remap(space, numbers(range), None),
                Effect::Move { space, range, to } => {
                    self.remap(space, numbers(range), None);
                    self.remap(space, crate::span(to.0, range.len()), Some(is_allocators));
                }
                Effect::Protect { space, .. } => self.spaces.entry(space).or_default().view.flush(),
                Effect::ForkSpace { space, parent } => {
                    let Space { heap, dead_stacks, unknown_families, .. } =
                        self.spaces.entry(parent).or_default();
                    let child = Space {
                        heap: heap.fork(self.latest + 1),
                        dead_stacks: dead_stacks.clone(),
                        unknown_families: unknown_families.clone(),
                        ..Space::default()
                    };
                    self.spaces.insert(space, child);
                }
                Effect::EndSpace { space, .. } | Effect::LoseSpace { space } => {
                    self.spaces.remove(&space);
                    self.common.races.forget(space, 0..u64::MAX);
                }
                Effect::Program { space, .. } => self.note_program(replay, space),
                Effect::StartProcess { pid, parent } => {
                    self.common.races.start_process(pid, parent)
                }
                Effect::EndProcess { pid, .. } => self.common.races.end_process(pid),
                Effect::CreateThread { thread, parent, .. } => {
                    self.start_thread(replay, thread, creator)?;
                    self.inherit_calls(replay, thread, parent);
                }
                Effect::EndThread { thread } => self.end_thread(replay, thread),
                _ => {}
            }
        }
        Ok(())
    }

    /// `is_allocators` is `None` if nothing is mapped there now. A freed block that was there stays poisoned.
    fn remap(&mut self, id: SpaceId, range: Range<u64>, is_allocators: Option<bool>) {
        let space = self.spaces.entry(id).or_default();
        is_allocators
            .into_iter()
            .for_each(|is_allocators| space.heap.map(range.clone(), is_allocators));
        space.dead_stacks.retain(|stack| stack.end <= range.start || range.end <= stack.start);
        space.view.flush();
        self.common.races.forget(id, range);
    }

    pub(super) fn note_program(&mut self, replay: &Replay, space: SpaceId) {
        let file = self.program(replay, space);
        let lacking = file.filter(|it| {
            it.layout.interpreter.is_none()
                && !it.has_allocator
                && !it.is_loader
                && !it.has_libc
                && !it.has_foreign_allocator
        });
        self.unchecked.extend(lacking.map(|file| Unchecked::NoAllocator(file.name.clone())));
    }

    fn program(
        &self,
        replay: &Replay,
        space: SpaceId,
    ) -> Option<std::rc::Rc<crate::plan::FilePlan>> {
        self.common.plan.file(&replay.object(replay.program(space)?.object).ok()?)
    }

    pub(super) fn start_thread(
        &mut self,
        replay: &Replay,
        id: ThreadId,
        creator: Option<usize>,
    ) -> Result<(), ToolError> {
        // The event that has made it may have ended it too.
        let (Some(info), Ok(registers)) = (replay.thread(id), replay.registers(id)) else {
            return Ok(());
        };
        let mut thread = Thread {
            space: info.space,
            rsp: registers.rsp,
            fs_base: registers.fs_base,
            is_first: info.tid == info.pid,
            ..Thread::default()
        };
        let is_sibling = |other: &ThreadId| {
            replay.thread(*other).is_some_and(|it| (it.space, it.pid) == (info.space, info.pid))
        };
        let space = self.spaces.entry(info.space).or_default();
        let stack = stack_start(replay, info.space, registers.rsp);
        let end = registers.fs_base.clamp(registers.rsp, registers.rsp.saturating_add(1 << 24));
        let own = stack.map(|start| start..=end.saturating_add(THREAD_BLOCK.start));
        space.dead_stacks.retain(|dead| own.as_ref().is_none_or(|own| !own.contains(&dead.start)));
        if self.common.plan.wanted.races {
            thread.slot = self.common.races.start_thread(
                creator,
                info.pid,
                (info.space, registers.fs_base),
            )?;
            if self.threads.keys().any(is_sibling) {
                // Its stack and its thread-local variables may have been another's.
                stack
                    .into_iter()
                    .for_each(|start| self.common.races.forget(info.space, start..end));
                space.view.is_threaded = true;
                space.view.flush();
                let bare = self.program(replay, info.space).filter(|file| !file.knows_atomicity());
                self.spaces.entry(info.space).or_default().knows_atomicity = bare.is_none();
                self.unchecked.extend(bare.map(|file| Unchecked::NoLines(file.name.clone())));
            }
        }
        self.threads.insert(id, thread);
        Ok(())
    }

    /// A child that goes on where its parent was returns through the same frames.
    fn inherit_calls(&mut self, replay: &Replay, child: ThreadId, parent: Option<ThreadId>) {
        let rsp = replay.registers(child).map(|registers| registers.rsp).ok();
        let calls = parent
            .and_then(|it| self.threads.get(&it))
            .filter(|it| Some(it.rsp) == rsp)
            .map(|it| (it.calls.clone(), it.is_old));
        self.threads
            .get_mut(&child)
            .zip(calls)
            .into_iter()
            .for_each(|(child, calls)| (child.calls, child.is_old) = calls);
    }

    fn end_thread(&mut self, replay: &Replay, id: ThreadId) {
        let Some(Thread { space, slot, rsp, fs_base, .. }) = self.threads.remove(&id) else {
            return;
        };
        if self.common.plan.wanted.races {
            self.common.races.end_thread(slot);
        }
        // A child of `vfork` has only borrowed its stack.
        let start = stack_start(replay, space, rsp);
        let is_borrowed =
            |it: &Thread| it.space == space && stack_start(replay, space, it.rsp) == start;
        if let Some(start) = start.filter(|_| !self.threads.values().any(is_borrowed)) {
            // glibc keeps the stack for another thread. Its top has the thread-local variables, and then the control block.
            let end = replay
                .regions(space)
                .ok()
                .and_then(|all| all.find(UserAddr(rsp)))
                .map_or(rsp, |it| it.range.end.0);
            let dead = &mut self.spaces.entry(space).or_default().dead_stacks;
            match (rsp..end).contains(&fs_base) {
                true => dead.extend([
                    start..fs_base,
                    fs_base + THREAD_BLOCK.start..end.min(fs_base + THREAD_BLOCK.end),
                ]),
                false => dead.push(start..rsp),
            }
        }
    }

    fn find_leaks(&mut self, replay: &Replay, id: SpaceId) -> Result<(), ToolError> {
        let Some(space) = self.spaces.get_mut(&id).filter(|_| self.common.plan.wanted.leaks) else {
            return Ok(());
        };
        let mut roots = Roots { dead: space.dead_stacks.clone(), ..Roots::default() };
        for (&thread, Thread { exiting, .. }) in
            self.threads.iter().filter(|(_, it)| it.space == id)
        {
            // What `exit` and its handlers have left on the stack is mostly what earlier calls did.
            let registers = replay.registers(thread)?;
            let (rsp, values) = match exiting {
                Some((rsp, kept)) => (*rsp, kept.to_vec()),
                None => (registers.rsp.saturating_sub(RED_ZONE), registers.to_array().to_vec()),
            };
            roots.registers.extend(values.into_iter().chain([registers.fs_base]));
            roots.dead.extend(stack_start(replay, id, rsp).map(|start| start..rsp));
        }
        let objects = replay
            .regions(id)?
            .iter()
            .filter(|it| it.protection.execute)
            .filter_map(|it| Some(it.object()?.0));
        let is_libc = |&object: &_| {
            replay
                .object(object)
                .ok()
                .and_then(|it| self.common.plan.file(&it))
                .is_some_and(|file| file.has_libc)
        };
        roots.libc = objects.filter(is_libc).collect();
        for leak in space.heap.find_leaks(replay, id, &roots)? {
            let first = || Finding {
                problem: Problem::Leak { bytes: 0, indirect: 0 },
                record: leak.block.allocated,
                accessor: Accessor::Function,
                message: String::new(),
                related: Vec::new(),
                count: 0,
            };
            if let Problem::Leak { bytes, indirect } =
                &mut self.common.findings.add(Source::Leaks, leak.block.stack, first).problem
            {
                (*bytes, *indirect) =
                    (bytes.saturating_add(leak.block.len), indirect.saturating_add(leak.indirect));
            }
        }
        Ok(())
    }
}

impl Running<'_> {
    fn syscall_access(&self, Buffer { start, len, is_written }: Buffer) -> Access<'static> {
        Access {
            address: start,
            len,
            is_write: is_written,
            record: self.thread.syscall_record,
            by: BY_SYSCALL,
        }
    }

    /// The C library makes most calls for whoever has called it.
    fn syscall_atomicity(&self, event: &Event) -> Atomicity {
        let zone = self.common.plan.zone(self.replay, self.thread.space, event.rip.0);
        if zone.is_libc || zone.is_loader { self.caller_atomicity() } else { Atomicity::Unknown }
    }

    fn enter_syscall(&mut self, event: &Event, call: Syscall) {
        self.thread.syscall = Some(call);
        let (rip, atomicity) = (event.rip.0, self.syscall_atomicity(event));
        let buffers =
            call.shape.map(|it| syscalls::buffers(self.replay, self.thread.space, &it, call.args));
        for buffer in buffers.unwrap_or_default() {
            let access = self.syscall_access(buffer);
            self.check_buffer(rip, &access);
            if !buffer.is_written {
                self.share_buffer(rip, &access, atomicity);
            }
        }
        if self.common.plan.wanted.races {
            self.use_futex(event, &call);
            self.common.races.enter_syscall(self.thread.slot, &call, self.thread.syscall_record);
        }
    }

    /// A program's own futex is a word that it synchronizes by, however it loads and stores it.
    fn use_futex(&mut self, event: &Event, call: &Syscall) {
        let is_wake = [libc::FUTEX_WAKE, libc::FUTEX_WAKE_BITSET]
            .contains(&(int(call.args[1]) & libc::FUTEX_CMD_MASK));
        if call.number == libc::SYS_futex && self.syscall_atomicity(event) != Atomicity::Library {
            let access =
                self.syscall_access(Buffer { start: call.args[0], len: 4, is_written: false });
            self.share_buffer(event.rip.0, &access, Atomicity::Atomic);
            if is_wake {
                self.share_buffer(
                    event.rip.0,
                    &Access { is_write: true, ..access },
                    Atomicity::Atomic,
                );
            }
        }
    }

    /// Follows the thread through an event that has been applied, and that may have ended it.
    fn go_on_after(&mut self, event: &Event) {
        let (rip, rsp) = (event.rip.0, self.replay.registers(event.thread).map(|it| it.rsp).ok());
        let has_races = self.common.plan.wanted.races;
        let is_signal =
            event.effects.iter().any(|effect| matches!(effect, Effect::SignalInfo { .. }));
        if is_signal && rsp.is_some_and(|rsp| rsp != self.thread.rsp) {
            let hooks = &self.common.plan.hooks.0;
            let wait = self
                .thread
                .calls
                .open_calls()
                .last()
                .filter(|it| matches!(hooks[it.function].meaning, Meaning::Sync(Sync::Wait)));
            self.thread.interrupted_wait =
                wait.map(|it| it.operands).or(self.thread.interrupted_wait);
            self.thread.calls.enter_handler(self.thread.rsp);
            self.thread.syscall = None;
            if has_races {
                self.common.races.take_signal(self.thread.slot);
            }
        }
        let is_call = matches!(event.cause, Cause::Syscall { .. } | Cause::SyscallEnd);
        let Some(call) = self.thread.syscall.filter(|_| is_call) else { return };
        if call.number == libc::SYS_rt_sigreturn {
            self.thread.interrupted_wait = None;
            // The call is made again if a signal has come before it began.
            let resumed = rsp.filter(|&rsp| rsp != self.thread.rsp);
            return resumed.into_iter().for_each(|rsp| self.thread.calls.leave_handler(rsp));
        }
        if let Some(result) = event.new_value(Register::Rax).filter(|_| has_races) {
            let (races, by) = self.races();
            races.leave_syscall(&by, &call, result);
            self.use_futex(event, &Syscall { args: [call.args[0], 0, 0, 0, 0, 0], ..call });
        }
        for effect in &event.effects {
            if let Effect::Write { space, addr, ref bytes } = *effect
                && space == self.thread.space
            {
                let access = self.syscall_access(Buffer {
                    start: addr.0,
                    len: bytes.len() as u64,
                    is_written: true,
                });
                if call.shape.is_none() && rsp.is_some() {
                    self.check_buffer(rip, &access);
                }
                // An ending thread's id is cleared for whoever waits on it.
                let atomicity =
                    if rsp.is_some() { self.syscall_atomicity(event) } else { Atomicity::Atomic };
                self.share_buffer(rip, &access, atomicity);
            }
        }
    }
}
