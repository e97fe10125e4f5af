//! What the debugger wants to stop for: breakpoints, watchpoints, system calls and signals.
//!
//! The replay asks about each while it runs, so one that does not count costs no word with gdb.
//! gdbstub would drop conditions and has no list of passed signals, so the packets are read here.
//!
//! While it steps or finishes, gdb sets breakpoints of its own. If one of those shares an address with a conditional one, it
//! sends nothing. So outside `continue` a condition is trusted only once gdb has gone on from a few hits, and never at a
//! return address of the stack. gdb evaluates it again at each stop anyway.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hindsight_timeline::{ReplaySession, StopReason, Watch, WatchKind};
use hindsight_vmm::condition::Subject;
use hindsight_vmm::{AddrRange, Registers, SpaceId, ThreadId, UserAddr};

use crate::agent::Condition;
use crate::debuggee::Debuggee;
use crate::{registers, signals};

/// What to add to the reply to `qSupported`.
pub(crate) const FEATURES: &str =
    ";swbreak+;hwbreak+;ConditionalBreakpoints+;QCatchSyscalls+;QPassSignals+";

/// The replay has one kind of breakpoint, which serves for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BreakpointKind {
    Software,
    Hardware,
}

const KINDS: [BreakpointKind; 2] = [BreakpointKind::Software, BreakpointKind::Hardware];
const WATCH_KINDS: [WatchKind; 3] = [WatchKind::Write, WatchKind::Read, WatchKind::Access];

const DOUBTED_HITS: u32 = 4;
/// So much of the stack is searched for return addresses.
const STACK_BYTES: usize = 1 << 16;

/// What is known of the command that gdb carries out. It ends at the next stop that the user sees.
#[derive(Default)]
struct Command {
    /// It is a `continue`, so gdb sets no breakpoint that `conditions.py` has not seen.
    is_continue: bool,
    /// From `conditions.py`: those that gdb would keep to itself.
    own_conditions: BTreeMap<UserAddr, Condition>,
    hits: BTreeMap<UserAddr, u32>,
    return_addresses: BTreeSet<UserAddr>,
}

/// Those of one address space.
#[derive(Default)]
pub(crate) struct Traps {
    breakpoints: BTreeMap<(UserAddr, BreakpointKind), Condition>,
    command: Command,
    /// gdb's bytecode for some condition is wrong, as it is for a constant with a fraction. It does not say which is whose.
    has_flaws: bool,
    /// lldb may set the same one twice.
    watches: Vec<Watch>,
    /// While calls are caught, an empty list stands for all.
    syscalls: Vec<u64>,
    /// By gdb's numbers.
    passed_signals: Vec<u64>,
}

impl Traps {
    /// The reply, if the packet sets or clears any.
    pub fn answer(
        &mut self,
        packet: &[u8],
        replay: &mut ReplaySession,
        space: SpaceId,
    ) -> Option<Vec<u8>> {
        let text = str::from_utf8(packet).ok()?;
        let done = if let [action @ (b'Z' | b'z'), kind @ b'0'..=b'4', b',', ..] = packet {
            self.change(*action == b'Z', usize::from(kind - b'0'), &text[3..], replay, space)
        } else if let Some(list) = text.strip_prefix("QCatchSyscalls:") {
            replay.catch_syscalls(list.starts_with('1'));
            numbers(list.split(';').skip(1)).map(|numbers| self.syscalls = numbers)
        } else if let Some(list) = text.strip_prefix("QHindsightConditions:") {
            self.replace_own_conditions(list, replay, space)
        } else if text == "QHindsightContinue" {
            self.command.is_continue = true;
            self.arm_all(replay, space)
        } else if let Some(flag) = text.strip_prefix("QHindsightFlaws:") {
            self.has_flaws = flag == "1";
            self.arm_all(replay, space)
        } else {
            let list = text.strip_prefix("QPassSignals:")?;
            numbers(list.split(';')).map(|numbers| self.passed_signals = numbers)
        };
        Some(if done.is_some() { b"OK".into() } else { b"E01".into() })
    }

    /// `fields` are `ADDRESS,LENGTH` and any conditions. Setting a breakpoint again replaces those.
    fn change(
        &mut self,
        sets: bool,
        kind: usize,
        fields: &str,
        replay: &mut ReplaySession,
        space: SpaceId,
    ) -> Option<()> {
        let (place, conditions) = fields.split_once(';').unwrap_or((fields, ""));
        let [addr, len] = numbers(place.split(','))?[..] else { return None };
        let addr = UserAddr(addr);
        if let Some(&kind) = KINDS.get(kind) {
            match sets {
                true => self.breakpoints.insert((addr, kind), Condition::parse(conditions)?),
                false => self.breakpoints.remove(&(addr, kind)),
            };
            return self.arm(replay, space, addr);
        }
        let (range, kind) = (AddrRange::at(addr, len)?, WATCH_KINDS[kind - KINDS.len()]);
        let watch = Watch { space, range, kind };
        if sets {
            self.watches.push(watch);
        } else if let Some(index) = self.watches.iter().position(|&each| each == watch) {
            self.watches.swap_remove(index);
        }
        replay.set_watch(watch, self.watches.contains(&watch));
        Some(())
    }

    /// `list` has an `ADDRESS;Xlength,bytes` for each, with colons between.
    fn replace_own_conditions(
        &mut self,
        list: &str,
        replay: &mut ReplaySession,
        space: SpaceId,
    ) -> Option<()> {
        let parse = |item: &str| {
            let (addr, condition) = item.split_once(';')?;
            Some((UserAddr(u64::from_str_radix(addr, 16).ok()?), Condition::parse(condition)?))
        };
        self.command.own_conditions =
            list.split_terminator(':').map(parse).collect::<Option<_>>()?;
        self.arm_all(replay, space)
    }

    /// gdb asks for the threads whenever it shows a stop.
    pub fn end_command(&mut self) {
        self.command = Command::default();
    }

    /// gdb has the program go on from a stop of this thread.
    pub fn prepare_run(
        &mut self,
        replay: &mut ReplaySession,
        space: SpaceId,
        thread: Option<ThreadId>,
    ) {
        if self.command.is_continue {
            return;
        }
        let mut all = self.breakpoints.values().chain(self.command.own_conditions.values());
        let has_conditions = all.any(|it| !it.0.is_empty());
        if let Some(registers) =
            thread.and_then(|it| replay.registers(it).ok()).filter(|_| has_conditions)
        {
            let mut stack = vec![0; STACK_BYTES];
            let len = replay.read(space, UserAddr(registers.rsp), &mut stack).unwrap_or(0);
            let words =
                stack[..len].as_chunks().0.iter().map(|&word| UserAddr(u64::from_le_bytes(word)));
            let found = Vec::from_iter(words.filter(|&it| self.kind_at(it).is_some()));
            self.command.return_addresses.extend(found);
        }
        self.arm_all(replay, space);
    }

    /// gdb is told of a breakpoint there.
    pub fn note_hit(&mut self, addr: UserAddr) {
        *self.command.hits.entry(addr).or_default() += 1;
    }

    /// That of each breakpoint at the address.
    fn conditions_at(&self, addr: UserAddr) -> impl Iterator<Item = &Condition> {
        static ALWAYS: Condition = Condition(Vec::new());
        let Command { is_continue, own_conditions, hits, return_addresses } = &self.command;
        let is_trusted = *is_continue
            || hits.get(&addr) >= Some(&DOUBTED_HITS) && !return_addresses.contains(&addr);
        let sent = KINDS.iter().filter_map(move |&kind| self.breakpoints.get(&(addr, kind)));
        let usable = sent.map(|it| if self.has_flaws { &ALWAYS } else { it });
        usable.map(
            move |it| if is_trusted { own_conditions.get(&addr).unwrap_or(it) } else { &ALWAYS },
        )
    }

    fn arm_all(&self, replay: &mut ReplaySession, space: SpaceId) -> Option<()> {
        self.breakpoints.keys().try_for_each(|&(addr, _)| self.arm(replay, space, addr))
    }

    /// Tells the replay what is at the address now.
    fn arm(&self, replay: &mut ReplaySession, space: SpaceId, addr: UserAddr) -> Option<()> {
        let is_set = self.kind_at(addr).is_some();
        replay.set_breakpoint(space, addr, is_set).ok()?;
        if is_set && self.conditions_at(addr).all(|it| !it.0.is_empty()) {
            replay.set_condition(
                space,
                addr,
                self.conditions_at(addr).flat_map(|it| it.0.clone()).collect(),
            );
        }
        Some(())
    }

    /// Drops those that name addresses. The space may live on, as that of a vfork child's parent.
    pub fn clear(&mut self, replay: &mut ReplaySession, space: SpaceId) {
        for (addr, _) in std::mem::take(&mut self.breakpoints).into_keys() {
            let _ = replay.set_breakpoint(space, addr, false);
        }
        self.end_command();
        self.watches.drain(..).for_each(|watch| replay.set_watch(watch, false));
    }

    /// Moves them to a space that has the same program.
    pub fn carry(&mut self, replay: &mut ReplaySession, from: SpaceId, to: SpaceId) {
        for &(addr, _) in self.breakpoints.keys() {
            let _ = replay.set_breakpoint(from, addr, false);
            self.arm(replay, to, addr);
        }
        for watch in &mut self.watches {
            replay.set_watch(*watch, false);
            watch.space = to;
            replay.set_watch(*watch, true);
        }
    }

    pub fn kind_at(&self, addr: UserAddr) -> Option<BreakpointKind> {
        KINDS.into_iter().find(|&kind| self.breakpoints.contains_key(&(addr, kind)))
    }

    /// Whether the thread stands at a breakpoint whose condition holds.
    pub fn is_hit(&self, replay: &mut ReplaySession, space: SpaceId, thread: ThreadId) -> bool {
        let Ok(registers) = replay.registers(thread) else { return false };
        let addr = UserAddr(registers.rip);
        let mut stopped = Stopped { replay, space, thread, registers };
        self.conditions_at(addr).any(|condition| condition.holds(&mut stopped))
    }

    /// Whether a pause of `thread`, which runs in `space`, is one that the debugger asked for.
    pub fn wants(
        &self,
        replay: &mut ReplaySession,
        space: SpaceId,
        thread: ThreadId,
        reason: &StopReason,
    ) -> bool {
        match *reason {
            StopReason::Breakpoint => self.is_hit(replay, space, thread),
            StopReason::Signal(signal) => {
                !self.passed_signals.contains(&signals::from_linux(signal).0.into())
            }
            StopReason::SyscallEntry(number) | StopReason::SyscallReturn(number) => {
                self.syscalls.is_empty() || self.syscalls.contains(&number)
            }
            _ => true,
        }
    }
}

fn numbers<'a>(fields: impl Iterator<Item = &'a str>) -> Option<Vec<u64>> {
    let fields = fields.filter(|digits| !digits.is_empty());
    fields.map(|digits| u64::from_str_radix(digits, 16).ok()).collect()
}

struct Stopped<'a> {
    replay: &'a mut ReplaySession,
    space: SpaceId,
    thread: ThreadId,
    registers: Registers,
}

impl Subject for Stopped<'_> {
    fn register(&mut self, number: u16) -> Option<u64> {
        registers::by_number(&self.registers, number)
    }

    fn vector(&mut self, number: u8) -> Option<u64> {
        const XMM_REGISTERS: Range<usize> = 160..416;
        let image = self.replay.vector_state(self.thread).ok()?;
        let register = image.get(XMM_REGISTERS)?.chunks(16).nth(number.into())?;
        register.first_chunk().copied().map(u64::from_le_bytes)
    }

    fn load(&mut self, address: u64, len: u8) -> Option<u64> {
        let mut bytes = [0; 8];
        let is_read = self.replay.read_all(self.space, address, &mut bytes[..len.into()]);
        is_read.then(|| u64::from_le_bytes(bytes))
    }
}
