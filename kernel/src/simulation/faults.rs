//! Faults. Each happens as a thread enters a system call that is a chance for it.

use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{Fact, InjectedFault, RawSyscall, UserAddr};

use super::Simulator;
use super::chances::{Call, is_allocation};
use super::choice::is_choice;
use super::plan::{Decision, Fault, FaultsFrom, log_uniform, some_time};
use super::timetable::Timetable;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::syscall::class::Class;
use crate::syscall::class_of;
use crate::task::Task;
use crate::world::{Kind, Node, nanos};
use crate::{syscall, wait};

const MILLISECOND: Duration = Duration::from_millis(1);
/// `malloc` tries one way after another, so this many requests in a row are refused with the first.
const FURTHER_REFUSALS: u8 = 7;

/// What becomes of the call.
enum Effect {
    GoesOn(RawSyscall),
    Fails(Errno),
    Waits(Duration),
    /// Its thread is gone.
    Ends,
}

/// Whether the thread is running the dynamic loader, whose failures say nothing about the program.
pub fn is_in_loader(task: &mut Task) -> bool {
    let base = task.address_space().auxv.iter().find(|it| it.0 == libc::AT_BASE).map(|it| it.1);
    let object = |addr| Some(task.regions().ok()?.find(UserAddr(addr))?.object()?.0);
    let loader = base.and_then(object);
    loader.is_some() && loader == task.registers().ok().and_then(|it| object(it.rip))
}

/// `brk` fails by giving the old break.
fn refuse_memory(raw: RawSyscall) -> Effect {
    match class_of(raw.number) == Class::MovesBreak {
        true => Effect::GoesOn(RawSyscall { args: [0; 6], ..raw }),
        false => Effect::Fails(Errno::ENOMEM),
    }
}

fn rounded(time: Duration) -> String {
    format!("{:.3} s", time.as_secs_f64())
}

impl Simulator {
    pub(super) fn system_call(&mut self, task: &mut Task, raw: RawSyscall) -> SysResult {
        self.watch_boot(task, raw);
        if let Some(&seed) = self.plan.branches.get(&self.system_calls) {
            self.plan.seed = seed;
            let mut timetable = Timetable::draw(&self.plan, self.nodes.count());
            timetable
                .iter_mut()
                .zip(self.time_for_faults())
                .for_each(|(it, time)| it.drop_past(time));
            self.timetable = timetable;
        }
        self.system_calls += 1;
        self.read_sdk_output();
        if is_choice(raw) {
            return self.choose(task, raw);
        }
        self.nodes.note_call(task, raw);
        match self.decide_fault(task, raw)? {
            Effect::GoesOn(raw) => syscall::dispatch(task, raw),
            Effect::Fails(errno) => Err(errno.into()),
            Effect::Waits(time) => {
                let deadline = Some(task.kernel.now() + time);
                wait::block(Vec::new(), deadline, move |task, _| syscall::dispatch(task, raw))
            }
            Effect::Ends => Err(SysError::Diverted),
        }
    }

    pub(super) fn read_sdk_output(&mut self) {
        self.sdk.add(self.world.take_tapped_lines(), self.world.elapsed());
    }

    /// `None` while they wait for the set-up.
    fn start_of_faults(&self) -> Option<Duration> {
        match self.plan.limits.from {
            Some(FaultsFrom::Time(time)) => Some(time),
            None if self.sdk.lines.is_empty() => Some(Duration::ZERO),
            Some(FaultsFrom::Setup) | None => self.sdk.setup,
        }
    }

    pub(super) fn are_faults_waiting(&self) -> bool {
        !self.plan.faults.is_empty()
            && self.plan.limits.most != Some(0)
            && self.start_of_faults().is_none()
    }

    /// If a fault may come now: for how long they have been allowed, and for how long they are in all.
    fn time_for_faults(&self) -> Option<(Duration, Option<Duration>)> {
        let (now, start, limits) =
            (self.world.elapsed(), self.start_of_faults()?, self.plan.limits);
        let is_open = limits.until.is_none_or(|until| now < until)
            && limits.most.is_none_or(|most| (self.injected.len() as u64) < most);
        Some((
            now.checked_sub(start).filter(|_| is_open)?,
            limits.until.map(|it| it.saturating_sub(start)),
        ))
    }

    /// How long a fault lasts: from `least` up to `2^bits` times that, and never into the quiet end.
    fn outage(&self, random: &mut fastrand::Rng, least: Duration, bits: u32) -> Duration {
        let left = self.plan.limits.until.map(|until| until.saturating_sub(self.world.elapsed()));
        some_time(random, least, bits).min(left.unwrap_or(Duration::MAX))
    }

    /// For how long a node is gone. Only with a timetable are such faults few enough to outlast its peers' patience.
    fn down_time(&self, random: &mut fastrand::Rng) -> Duration {
        match self.timetable.is_some() && random.u8(..3) == 0 {
            true => self.outage(random, Duration::from_secs(1), 6),
            false => self.outage(random, MILLISECOND, 10),
        }
    }

    fn decide_fault(&mut self, task: &mut Task, raw: RawSyscall) -> SysResult<Effect> {
        let node = self.nodes.of(task.pid);
        let is_spared = node == Node::CHECKER && self.nodes.count() != 0;
        if is_spared || self.plan.faults.is_empty() || is_in_loader(task) {
            return Ok(Effect::GoesOn(raw));
        }
        if let Some(left @ 1..) = self.refusals.remove(&task.tid)
            && is_allocation(task, raw, true)
        {
            self.refusals.insert(task.tid, left - 1);
            return Ok(refuse_memory(raw));
        }
        let Some(time) = self.time_for_faults() else { return Ok(Effect::GoesOn(raw)) };
        let Some(call) = Call::new(task, raw) else { return Ok(Effect::GoesOn(raw)) };
        // Every kind counts its chance, whichever is taken.
        let mut taken = None;
        for fault in Fault::ALL {
            if self.plan.allows(fault)
                && self.nodes.count() >= fault.needed_nodes()
                && !(fault == Fault::Alloc && self.nodes.is_launcher(task))
                && call.is_chance_of(fault, task, &*self.world)
            {
                let chances = self.chances.entry((node, fault)).or_default();
                let decision =
                    Decision { fault: Some(fault), subject: node.0.into(), chance: *chances };
                *chances += 1;
                let is_due = self.timetable.as_mut().map(|it| it.takes(fault, node, time));
                taken = self
                    .plan
                    .take(decision, is_due)
                    .map(|random| (fault, decision, random))
                    .or(taken);
            }
        }
        let Some((fault, decision, mut random)) = taken else { return Ok(Effect::GoesOn(raw)) };
        let (effect, duration, description) = self.inject(task, fault, &call, &mut random)?;
        self.injected.push(decision);
        task.kernel.machine.note_fact(Fact::Fault(InjectedFault {
            kind: fault.name().to_owned(),
            decision: decision.to_string(),
            node: node.0,
            pid: task.pid,
            tid: task.tid,
            time: nanos(self.world.elapsed()),
            duration: nanos(duration),
            description,
        }))?;
        Ok(effect)
    }

    /// Also says for how long the fault lasts, and describes it.
    fn inject(
        &mut self,
        task: &mut Task,
        fault: Fault,
        call: &Call,
        random: &mut fastrand::Rng,
    ) -> SysResult<(Effect, Duration, String)> {
        let (node, what, world) =
            (self.nodes.of(task.pid), call.to_string(), Rc::clone(&self.world));
        let (goes_on, socket) = (Effect::GoesOn(call.raw), call.handle_of(Kind::Socket));
        let mut lasts = Duration::ZERO;
        let (effect, description) = match fault {
            Fault::Alloc => {
                self.refusals.insert(task.tid, FURTHER_REFUSALS);
                (refuse_memory(call.raw), format!("{what} finds no memory"))
            }
            Fault::Eio => (Effect::Fails(Errno::EIO), format!("{what} fails with EIO")),
            Fault::Enospc => (Effect::Fails(Errno::ENOSPC), format!("{what} fails with ENOSPC")),
            Fault::ShortIo => {
                let (mut raw, asked) = (call.raw, call.raw.args[2]);
                let bits = asked.ilog2().min(20);
                raw.args[2] = log_uniform(random, bits).clamp(1, asked - 1);
                let unit = if call.takes_vectors() { "buffers" } else { "bytes" };
                (
                    Effect::GoesOn(raw),
                    format!("{what} is cut from {asked} {unit} to {}", raw.args[2]),
                )
            }
            Fault::Delay => {
                lasts = self.outage(random, MILLISECOND, 12);
                socket.inspect(|&socket| world.delay(socket, lasts));
                let effect = if socket.is_some() { goes_on } else { Effect::Waits(lasts) };
                (effect, format!("{what} is delayed by {}", rounded(lasts)))
            }
            Fault::Reset => {
                socket.inspect(|&socket| world.reset(socket));
                (goes_on, format!("{what} finds its connection reset"))
            }
            Fault::Partition => {
                let side = self.nodes.choose_side(random);
                lasts = self.outage(random, 50 * MILLISECOND, 10);
                world.partition(side, lasts);
                let names = self.nodes.names_in(side);
                (goes_on, format!("{names} cut off from the other nodes for {}", rounded(lasts)))
            }
            Fault::Clock => {
                let (time, forward) = (some_time(random, MILLISECOND, 22), random.bool());
                let nanos = i64::try_from(time.as_nanos()).unwrap_or(i64::MAX);
                world.skew_clock(node, if forward { nanos } else { -nanos });
                let direction = if forward { "forward" } else { "back" };
                (goes_on, format!("the wall clock jumps {direction} by {}", rounded(time)))
            }
            Fault::Pause => {
                lasts = self.down_time(random);
                self.pauses.insert(node, task.kernel.now() + lasts);
                (Effect::Waits(lasts), format!("paused for {} before {what}", rounded(lasts)))
            }
            Fault::Corrupt => {
                let file = call.handle_of(Kind::Regular).ok_or(Errno::EBADF)?;
                let (id, offset, byte) = world.flip_bit(file, random)?;
                task.kernel.mapped_files().file_written(id, offset, &[byte])?;
                (goes_on, format!("a bit of byte {offset} flips before {what}"))
            }
            Fault::Kill | Fault::PowerLoss => {
                lasts = self.down_time(random);
                self.pauses.remove(&node);
                let losses = match fault {
                    Fault::PowerLoss => self.cut_power(task, node, lasts, random)?,
                    _ => String::new(),
                };
                self.nodes.bring_down(task.kernel, node, lasts)?;
                (Effect::Ends, format!("down for {} before {what}{losses}", rounded(lasts)))
            }
        };
        Ok((effect, lasts, description))
    }

    /// Cuts the node's power, and describes what the disk has lost.
    fn cut_power(
        &self,
        task: &mut Task,
        node: Node,
        time: Duration,
        random: &mut fastrand::Rng,
    ) -> SysResult<String> {
        let kernel = &mut *task.kernel;
        let damage = self.world.cut_power(node, time, random, &|id| kernel.objects.is_shared(id));
        let action = "undo the writes that were not synced";
        let damage = damage.map_err(|errno| crate::RunError::World { action, errno })?;
        for (id, bytes) in &damage.contents {
            kernel.mapped_files().file_resized(*id, bytes.len() as u64)?;
            kernel.mapped_files().file_written(*id, 0, bytes)?;
        }
        Ok(format!(
            "; writes dropped: {}, torn: {}; directory changes undone: {}",
            damage.dropped_writes, damage.torn_writes, damage.undone_entries
        ))
    }
}
