//! Following a value backward, through registers, copies and memory, to where it was made.
//!
//! A register is followed through the thread's instructions, a stretch of them at a time. Memory is followed through those too
//! while no event lies between, and otherwise by a watchpoint, which also sees other threads and system calls.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_symbols::{Search as SymbolSearch, Symbols};
use hindsight_timeline::{
    BreakpointSet, Observer, Reverse, StopReason, ThreadState, Timeline, Writer,
};
use hindsight_vmm::{
    AddrRange, Decoded, Flow, LONGEST_INSTRUCTION, Moment, Registers, ReplayError, Storage,
    ThreadInfo, UserAddr,
};

use crate::DescribeWriter;
use crate::error::Result;
use crate::failure::scene;
use crate::report::Hop;
use crate::writers::{Search, Witness, last_writers};

/// How far a search goes, in instructions that it looks at and in watchpoints that it sets.
const MOST_STEPS: usize = 100_000;
const MOST_WATCHES: usize = 64;
/// The work of the first stretch of instructions, and of the longest.
const STRETCH: std::ops::Range<u64> = 1 << 6..1 << 13;
/// So many places are kept from either end of the way.
const MOST_AT_EACH_END: usize = 16;

/// Where `ucontext_t` has each general register.
const IN_UCONTEXT: [u64; 16] =
    [144, 152, 136, 128, 160, 120, 112, 104, 40, 48, 56, 64, 72, 80, 88, 96];

/// An instruction or an event that has moved or made the value.
struct Step {
    moment: Moment,
    thread: ThreadInfo,
    /// Where it has left it.
    storage: Storage,
    by: Writer,
}

struct Walk<'a, 'b> {
    timeline: &'a mut Timeline,
    witness: Witness<'b>,
    thread: ThreadInfo,
    /// The value is in `storage` before this.
    here: ThreadState,
    storage: Storage,
    /// Those just before `here`, in order.
    states: Vec<ThreadState>,
    stretch: u64,
    code: BTreeMap<u64, Option<Decoded>>,
    steps: Vec<Step>,
    /// The register that `storage` keeps, if that is in a signal's frame.
    saved: Option<Storage>,
}

/// The places, latest first and one for each line, by which the value has come to the thread at which the timeline stands.
/// `storages` are those that may hold it. The timeline is left where it was. `None` if it is interrupted.
pub fn origin(
    timeline: &mut Timeline,
    (thread, storages): (&ThreadInfo, &[Storage]),
    (search, describe): (&SymbolSearch, DescribeWriter),
    observer: &mut dyn Observer,
) -> Result<Option<Vec<Hop>>> {
    let here = ThreadState { mark: timeline.mark(), registers: timeline.registers(thread.id)? };
    timeline.excursion(|timeline| {
        let (states, code, steps) = Default::default();
        let (witness, thread, storage) = (Witness::new(observer), thread.clone(), Storage::Rip);
        let mut walk = Walk {
            timeline,
            witness,
            thread,
            here,
            storage,
            states,
            stretch: STRETCH.start,
            code,
            steps,
            saved: None,
        };
        let Some(first) = walk.choose(storages) else { return Ok(Ok(Some(Vec::new()))) };
        walk.storage = first;
        Ok(if walk.go()?.is_some() { walk.describe(search, describe) } else { Ok(None) })
    })?
}

/// What holds the value that has made the thread's next instruction fault, at `address` if the processor has named one. A
/// function such as `memcpy` that has run out of its memory was given a bad length, so the timeline goes back to its call.
pub(crate) fn suspects(
    timeline: &mut Timeline,
    thread: &ThreadInfo,
    address: Option<u64>,
    observer: &mut dyn Observer,
) -> Search<Vec<Storage>> {
    let registers = timeline.registers(thread.id).map_err(ReplayError::Machine)?;
    let Some(decoded) =
        decode(timeline, thread, registers.rip).filter(|_| address != Some(registers.rip))
    else {
        return Ok(Some(vec![Storage::Rip]));
    };
    let suspects = decoded.suspects(&registers, address);
    let regions = timeline.regions(thread.space).map_err(ReplayError::Machine)?;
    let object =
        regions.find(UserAddr(registers.rip)).and_then(|it| timeline.object(it.object()?.0).ok());
    let is_libc = object.is_some_and(|it| hindsight_symbols::is_c_library(it.name));
    let (Some(address), true, Some(slot)) =
        (address, is_libc, AddrRange::at(UserAddr(registers.rsp), 8))
    else {
        return Ok(Some(suspects));
    };
    let fault = timeline.mark();
    let Some(calls) =
        last_writers(timeline, thread.space, &[slot], fault, &mut Witness::new(observer))?
    else {
        return Ok(None);
    };
    timeline.replace_breakpoints(BreakpointSet::default());
    if let Some(call) = calls.first().filter(|call| call.thread.id == thread.id) {
        timeline.seek(call.moment, observer)?;
        let Registers { rdi, rsi, rdx, .. } =
            timeline.registers(thread.id).map_err(ReplayError::Machine)?;
        let is_left =
            |start: u64| is_mapped(timeline, thread, start) && address.wrapping_sub(start) < rdx;
        if is_mapped(timeline, thread, rdi) && (is_left(rdi) || is_left(rsi))
            || rdx > u64::MAX >> 1 && is_mapped(timeline, thread, rdi)
        {
            return Ok(Some(vec![Storage::General(2)]));
        }
    }
    Ok(timeline.go_to(fault, observer)?.then_some(suspects))
}

fn is_mapped(timeline: &Timeline, thread: &ThreadInfo, address: u64) -> bool {
    timeline
        .regions(thread.space)
        .is_ok_and(|all| all.find(UserAddr(address)).is_some_and(|it| it.protection.allows_loads()))
}

fn decode(timeline: &Timeline, thread: &ThreadInfo, rip: u64) -> Option<Decoded> {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let len = timeline.read(thread.space, UserAddr(rip), &mut bytes).ok()?;
    Decoded::from_bytes(&bytes[..len], rip)
}

impl Walk<'_, '_> {
    /// Of a pointer and an offset, the pointer is to blame only if it leads nowhere.
    fn choose(&self, sources: &[Storage]) -> Option<Storage> {
        let is_pointer = |storage: &Storage| match *storage {
            Storage::General(number) => {
                is_mapped(self.timeline, &self.thread, self.here.registers.to_array()[number])
            }
            _ => false,
        };
        sources.iter().find(|it| !is_pointer(it)).or(sources.first()).copied()
    }

    /// Until the value is made, or the search has gone as far as it does.
    fn go(&mut self) -> Search<()> {
        let mut watches = 0;
        for _ in 0..MOST_STEPS {
            let is_unbroken = self
                .states
                .last()
                .is_some_and(|it| it.mark.moment.event == self.here.mark.moment.event);
            let goes_on = match self.storage {
                Storage::Memory { .. } if !is_unbroken && watches == MOST_WATCHES => Some(false),
                Storage::Memory { address, len } if !is_unbroken => {
                    watches += 1;
                    self.go_to_writer(AddrRange::new(address, address.saturating_add(len)))?
                }
                _ => self.step_back()?,
            };
            match goes_on {
                Some(true) => {}
                other => return Ok(other.map(drop)),
            }
        }
        Ok(Some(()))
    }

    fn step_back(&mut self) -> Search<bool> {
        if self.states.is_empty() {
            let Some(states) = self.timeline.states_before(
                self.here.mark,
                self.thread.id,
                self.stretch,
                &mut self.witness,
            )?
            else {
                return Ok(None);
            };
            (self.states, self.stretch) = (states, (4 * self.stretch).min(STRETCH.end));
        }
        let before = match self.states.pop() {
            Some(before) => before,
            // Other threads have run meanwhile.
            None if !self.timeline.go_to(self.here.mark, &mut self.witness)? => return Ok(None),
            None => {
                match self.timeline.reverse(Reverse::Step(self.thread.id), &mut self.witness)? {
                    StopReason::Interrupted => return Ok(None),
                    StopReason::FirstMoment => return Ok(Some(false)),
                    _ => self.state()?,
                }
            }
        };
        let after = std::mem::replace(&mut self.here, before).registers;
        Ok(Some(self.follow(&after, false)))
    }

    fn state(&self) -> Result<ThreadState, ReplayError> {
        let registers = self.timeline.registers(self.thread.id).map_err(ReplayError::Machine)?;
        Ok(ThreadState { mark: self.timeline.mark(), registers })
    }

    fn go_to_writer(&mut self, range: AddrRange) -> Search<bool> {
        let writes = last_writers(
            self.timeline,
            self.thread.space,
            &[range],
            self.here.mark,
            &mut self.witness,
        )?;
        self.timeline.replace_breakpoints(BreakpointSet::default());
        let Some(write) = writes.map(|mut all| all.pop()) else { return Ok(None) };
        let Some(write) = write else { return Ok(Some(false)) };
        let saved = self.saved.take().filter(|_| matches!(write.by, Writer::Signal(_)));
        if write.by != Writer::Instruction && saved.is_none() {
            self.steps.push(Step {
                moment: write.moment,
                thread: write.thread,
                storage: self.storage,
                by: write.by,
            });
            return Ok(Some(false));
        }
        if self.timeline.seek(write.moment, &mut self.witness)? == StopReason::Interrupted {
            return Ok(None);
        }
        if write.thread.space != self.thread.space {
            self.code.clear();
        }
        (self.thread, self.states, self.stretch) = (write.thread, Vec::new(), STRETCH.start);
        self.here = self.state()?;
        if let Some(register) = saved {
            self.storage = register;
            return Ok(Some(true));
        }
        Ok(Some(self.follow(&self.here.registers.clone(), true)))
    }

    /// Takes the value back over the instruction at `here`. Says false if that has made it.
    fn follow(&mut self, after: &Registers, is_known_to_write: bool) -> bool {
        let ThreadState { mark, registers } = self.here;
        let decoded = *self
            .code
            .entry(registers.rip)
            .or_insert_with(|| decode(self.timeline, &self.thread, registers.rip));
        if let (Storage::General(number), true) = (self.storage, self.is_at_sigreturn()) {
            self.saved = Some(self.storage);
            self.storage = Storage::Memory {
                address: registers.rsp.wrapping_add(IN_UCONTEXT[number]),
                len: 8,
            };
            return true;
        }
        let source =
            match decoded.map_or(Flow::Untouched, |it| it.flow(self.storage, &registers, after)) {
                Flow::Untouched if !is_known_to_write => return true,
                Flow::From(sources) => self.choose(&sources),
                _ => None,
            };
        let is_passing = decoded.is_some_and(|it| it.is_push_or_pop())
            || matches!(self.storage, Storage::Vector { .. } | Storage::Rip | Storage::Canary);
        if source.is_none() || !is_passing {
            self.steps.push(Step {
                moment: mark.moment,
                thread: self.thread.clone(),
                storage: self.storage,
                by: Writer::Instruction,
            });
        }
        source.map(|source| self.storage = source).is_some()
    }

    fn is_at_sigreturn(&self) -> bool {
        let (Registers { rax, rip, .. }, mut code) = (self.here.registers, [0; 2]);
        rax.cast_signed() == libc::SYS_rt_sigreturn
            && self.timeline.read(self.thread.space, UserAddr(rip), &mut code).is_ok()
            && code == [0x0f, 0x05]
    }

    fn describe(
        mut self,
        search: &SymbolSearch,
        describe: DescribeWriter,
    ) -> Result<Option<Vec<Hop>>> {
        // A loop counts once, by its first round.
        let mut seen = BTreeSet::new();
        let mut steps: Vec<Step> = std::mem::take(&mut self.steps)
            .into_iter()
            .rev()
            .filter(|it| seen.insert(it.moment.rip))
            .collect();
        steps.drain(
            MOST_AT_EACH_END.min(steps.len())
                ..steps
                    .len()
                    .saturating_sub(MOST_AT_EACH_END)
                    .max(MOST_AT_EACH_END.min(steps.len())),
        );
        let (mut symbols, mut hops) = (Symbols::new(search.clone()), Vec::<Hop>::new());
        for Step { moment, thread, storage, by } in steps {
            if self.timeline.seek(moment, &mut self.witness)? == StopReason::Interrupted {
                return Ok(None);
            }
            let scene = scene(self.timeline, &mut symbols, &thread)?;
            let line = |scene: &crate::report::Scene| {
                scene
                    .own_frame()
                    .map(|it| (scene.tid, it.file.clone(), it.line, it.function.clone()))
            };
            let is_same_line = hops.last().is_some_and(|last| line(&last.scene) == line(&scene));
            self.timeline.step_quietly(thread.id, &mut self.witness)?;
            let value = format!("{:#x}", self.value(&thread, storage));
            match &mut hops[..] {
                // A line on the way has the value that it passes on.
                [_, .., last] if is_same_line => last.value = value,
                _ if is_same_line => {}
                _ => hops.push(Hop { value, by: describe(by).by, scene }),
            }
        }
        hops.reverse();
        Ok(Some(hops))
    }

    /// Its first eight bytes.
    fn value(&mut self, thread: &ThreadInfo, storage: Storage) -> u64 {
        let mut bytes = [0; 8];
        let part = |len: u64| ..usize::try_from(len.min(8)).expect("it is short");
        match storage {
            Storage::General(number) => {
                return self.timeline.registers(thread.id).map_or(0, |it| it.to_array()[number]);
            }
            Storage::Memory { address, len } => {
                drop(self.timeline.read(thread.space, UserAddr(address), &mut bytes[part(len)]))
            }
            Storage::Vector { number, offset, len } => {
                /// Where an XSAVE area has `xmm0`.
                const XMM: usize = 160;
                let image = self.timeline.vector_state(thread.id).unwrap_or_default();
                let lane = image
                    .iter()
                    .skip(XMM + 16 * number + usize::try_from(offset % 16).expect("it is small"));
                bytes[part(len)].iter_mut().zip(lane).for_each(|(byte, &held)| *byte = held);
            }
            Storage::Rip | Storage::Canary => return self.timeline.moment().rip.0,
        }
        u64::from_le_bytes(bytes)
    }
}
