//! Faults. Each happens as a thread enters a system call that is a chance for it.

use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{RawSyscall, UserAddr};

use super::chances::{Call, is_allocation};
use super::choice::is_choice;
use super::plan::{Decision, Fault, log_uniform, some_time};
use super::{Injected, Simulator};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::syscall::class::Class;
use crate::syscall::class_of;
use crate::task::Task;
use crate::world::{Kind, Node};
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
        self.system_calls += 1;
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
                taken = self.plan.take(decision).map(|random| (fault, decision, random)).or(taken);
            }
        }
        let Some((fault, decision, mut random)) = taken else { return Ok(Effect::GoesOn(raw)) };
        let (effect, description) = self.inject(task, fault, &call, &mut random)?;
        self.injected.push(Injected {
            decision,
            fault,
            node: self.nodes.name(node).to_owned(),
            pid: task.pid,
            tid: task.tid,
            system_call: self.system_calls - 1,
            time: self.world.elapsed(),
            description,
        });
        Ok(effect)
    }

    fn inject(
        &mut self,
        task: &mut Task,
        fault: Fault,
        call: &Call,
        random: &mut fastrand::Rng,
    ) -> SysResult<(Effect, String)> {
        let (node, what, world) =
            (self.nodes.of(task.pid), call.to_string(), Rc::clone(&self.world));
        let (goes_on, socket) = (Effect::GoesOn(call.raw), call.handle_of(Kind::Socket));
        Ok(match fault {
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
                let time = some_time(random, MILLISECOND, 12);
                socket.inspect(|&socket| world.delay(socket, time));
                let effect = if socket.is_some() { goes_on } else { Effect::Waits(time) };
                (effect, format!("{what} is delayed by {}", rounded(time)))
            }
            Fault::Reset => {
                socket.inspect(|&socket| world.reset(socket));
                (goes_on, format!("{what} finds its connection reset"))
            }
            Fault::Partition => {
                let (side, time) =
                    (self.nodes.choose_side(random), some_time(random, 50 * MILLISECOND, 10));
                world.partition(side, time);
                let names = self.nodes.names_in(side);
                (goes_on, format!("{names} cut off from the other nodes for {}", rounded(time)))
            }
            Fault::Clock => {
                let (time, forward) = (some_time(random, MILLISECOND, 22), random.bool());
                let nanos = i64::try_from(time.as_nanos()).unwrap_or(i64::MAX);
                world.skew_clock(node, if forward { nanos } else { -nanos });
                let direction = if forward { "forward" } else { "back" };
                (goes_on, format!("the wall clock jumps {direction} by {}", rounded(time)))
            }
            Fault::Kill | Fault::PowerLoss => {
                let time = some_time(random, MILLISECOND, 10);
                let losses = match fault {
                    Fault::PowerLoss => self.cut_power(task, node, time, random)?,
                    _ => String::new(),
                };
                self.nodes.bring_down(task.kernel, node, time)?;
                (Effect::Ends, format!("down for {} before {what}{losses}", rounded(time)))
            }
        })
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
