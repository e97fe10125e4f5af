//! What the detectors make of one thread's records.

use hindsight_abi::trace::{Atomicity, FORWARD, Kind, Record};
use hindsight_vmm::{PAGE_SIZE, Replay};

use super::{Common, Space, Thread, lookahead};
use crate::calls::{OpenCall, Scope};
use crate::finding::{Access, Accessor, Source};
use crate::heap::{Block, Heap};
use crate::hooks::{Buffer, Family, Function, Meaning, Owner, Sync};
use crate::plan::{Plan, Zone, place_of};
use crate::races::{Accessing, Conflict, Races, Touch};
use crate::{Signature, index, span};

/// Leaks are grouped by this many callers, or more.
const LEAK_DEPTH: usize = 12;

pub struct Running<'a> {
    pub replay: &'a Replay,
    pub(super) common: &'a mut Common,
    pub(super) thread: &'a mut Thread,
    pub(super) space: &'a mut Space,
}

impl Running<'_> {
    pub fn take(&mut self, first: u64, records: &[[u64; 2]]) {
        if self.space.heap.take_is_freeing_widely() {
            let mut first = first;
            for part in lookahead::parts(records) {
                lookahead::warm(&self.space.heap, &self.common.plan, part);
                self.take_part(first, part);
                first += part.len() as u64;
            }
        } else {
            self.take_part(first, records);
        }
        if self.common.plan.wanted.races && !records.is_empty() {
            self.common.races.note_progress(self.thread.slot, first + records.len() as u64 - 1);
        }
    }

    fn take_part(&mut self, first: u64, records: &[[u64; 2]]) {
        match (self.common.plan.wanted.heap, self.common.plan.wanted.races) {
            (true, true) => self.take_for::<true, true>(first, records),
            (true, false) => self.take_for::<true, false>(first, records),
            (false, true) => self.take_for::<false, true>(first, records),
            (false, false) => self.take_for::<false, false>(first, records),
        }
    }

    fn take_for<const HEAP: bool, const RACES: bool>(&mut self, first: u64, records: &[[u64; 2]]) {
        let (mut scope, mut position) = (self.thread.calls.scope(), 0);
        // Up to here the heap has no objection.
        let mut sound_end = if HEAP { 0 } else { records.len() };
        loop {
            if HEAP && sound_end < position {
                sound_end = position;
                let rest = records.get(position..).unwrap_or_default();
                let mut accesses = rest.iter().take_while(|&&it| Record(it).is_access());
                sound_end += match scope {
                    // Calls, hooks and returns often follow each other.
                    Scope::Checked => {
                        accesses.next().map_or(0, |_| self.space.heap.count_sound(rest))
                    }
                    _ => accesses.count(),
                };
            }
            if RACES && scope <= Scope::Custom {
                let (races, by) = self.races();
                let sound = records.get(position..sound_end).unwrap_or_default();
                position += races.take_quiet(&by, first + position as u64, sound);
            } else if HEAP {
                position = sound_end;
            }
            let Some(record) = records.get(position).copied().map(Record) else { return };
            let number = first + position as u64;
            position += 1;
            if record.is_access() {
                self.access::<HEAP, RACES>(record, number, scope);
                continue;
            }
            let value = record.value();
            match record.kind() {
                Kind::Call => {
                    self.close_calls(value.wrapping_sub(8), None, number);
                    self.thread.calls.call(record);
                    // Cancellation takes the mutex again, somewhere on its way to the program's handlers.
                    if RACES && let Some(operands) = self.thread.interrupted_wait {
                        let (races, by) = self.races();
                        races.leave_sync(&by, Sync::Wait, &operands, None, number);
                    }
                }
                Kind::Return => {
                    let result = records.get(position).map(|&it| Record(it).value());
                    self.close_calls(value, result, number);
                    if self.is_in_old_frame() {
                        self.leave_old_frame(record.rip(), result, number);
                    }
                    self.thread.calls.drop_frames(value);
                    position += 1;
                }
                _ => position += self.take_other(record, number, &records[position..]),
            }
            scope = self.thread.calls.scope();
        }
    }

    #[inline(always)]
    fn access<const HEAP: bool, const RACES: bool>(
        &mut self,
        record: Record,
        number: u64,
        scope: Scope,
    ) {
        let (address, len, atomicity) = (record.value(), record.detail(), record.atomicity());
        if HEAP && scope == Scope::Checked && !self.space.heap.is_clear(address, len) {
            self.bad_instruction(record, number);
        }
        if RACES && atomicity != Atomicity::Library && scope <= Scope::Custom {
            let (races, mut by) = self.races();
            let conflict = races.access(&mut by, span(address, len), Touch::of(record, number));
            conflict.into_iter().for_each(|it| self.racing_instruction(it, record, number));
        }
    }

    #[cold]
    fn racing_instruction(&mut self, conflict: Conflict, record: Record, number: u64) {
        let (address, len, is_write) =
            (record.value(), record.detail(), record.kind() != Kind::Load);
        self.race(
            conflict,
            record.rip(),
            &Access { address, len, is_write, record: number, by: None },
        );
    }

    /// Gives the number of operands that it has taken too.
    #[inline(never)]
    fn take_other(&mut self, record: Record, number: u64, rest: &[[u64; 2]]) -> usize {
        let count =
            rest.iter().take(6).take_while(|&&it| Record(it).kind() == Kind::Operand).count();
        // To fill an array in a loop, and then copy it, would stall the processor.
        let at = |index: usize| rest[..count].get(index).map_or(0, |&it| Record(it).value());
        let operands = [at(0), at(1), at(2), at(3), at(4), at(5)];
        match record.kind() {
            Kind::Enter => self.enter(record, number, &operands),
            Kind::RepeatedLoad | Kind::RepeatedStore => {
                self.repeat(record, number, operands[0], operands[1])
            }
            Kind::Stored => self.note_stored(record.value(), operands[0]),
            Kind::Syscall => self.thread.syscall_record = number,
            _ => {}
        }
        count
    }

    #[inline]
    pub fn races(&mut self) -> (&mut Races, Accessing<'_>) {
        let Thread { space, slot, .. } = *self.thread;
        (
            &mut self.common.races,
            Accessing { replay: self.replay, space, slot, view: &mut self.space.view },
        )
    }

    pub(super) fn zone(&self, rip: u64) -> Zone {
        self.common.plan.zone(self.replay, self.thread.space, rip)
    }

    fn caller_zone(&self) -> Zone {
        self.thread.calls.callers().next().map(|frame| self.zone(frame.rip)).unwrap_or_default()
    }

    /// Whether the allocator has made the call that the thread is in, or has had the C library make it.
    pub fn is_in_allocator(&self) -> bool {
        let zones = self.thread.calls.callers().take(4).map(|frame| self.zone(frame.rip));
        self.thread.calls.scope() == Scope::Allocator
            || zones
                .take_while(|zone| zone.is_libc || zone.is_allocator)
                .any(|zone| zone.is_allocator)
    }

    #[cold]
    fn bad_instruction(&mut self, record: Record, number: u64) {
        let (address, len, zone) = (record.value(), record.detail(), self.zone(record.rip()));
        let is_write = record.kind() != Kind::Load;
        let Some(bad) = self.space.heap.first_bad(span(address, len)) else { return };
        // Such a load cannot fault, so compilers and libraries make it and ignore the bytes that are not theirs.
        let is_wide = len >= if zone.is_libc { 4 } else { 16 } && len.is_power_of_two();
        let is_partial = (address..address + len).any(|at| self.space.heap.is_clear(at, 1));
        if !is_write && is_wide && address % len == 0 && is_partial
            || zone.is_custom_library && self.space.heap.concede(address)
            || zone.is_libc && (self.is_in_allocator() || self.is_in_old_frame())
        {
            return;
        }
        self.bad_access(
            record.rip(),
            &Access { address, len, is_write, record: number, by: None },
            bad,
        );
    }

    fn bad_access(&mut self, rip: u64, access: &Access<'_>, bad: u64) {
        let stack = self.thread.calls.hash(rip, self.common.depth);
        self.common
            .findings
            .add(Source::Heap, stack, || self.space.heap.explain_access(access, bad));
    }

    #[cold]
    fn race(&mut self, conflict: Conflict, rip: u64, access: &Access<'_>) {
        let stack = self.thread.calls.hash(rip, self.common.depth);
        self.common.findings.add(Source::Races, stack, || conflict.explain(access));
    }

    /// Checks a buffer of a function or a system call against the heap.
    #[inline(always)]
    pub fn check_buffer(&mut self, rip: u64, access: &Access<'_>) {
        if self.common.plan.wanted.heap
            && self.space.heap.first_bad(span(access.address, access.len)).is_some()
        {
            self.bad_buffer(rip, access);
        }
    }

    #[cold]
    fn bad_buffer(&mut self, rip: u64, access: &Access<'_>) {
        let (is_checked, range) =
            (self.thread.calls.scope() == Scope::Checked, span(access.address, access.len));
        while is_checked && let Some(bad) = self.space.heap.first_bad(range.clone()) {
            let is_library =
                self.caller_zone().is_custom_library || self.zone(rip).is_custom_library;
            if self.zone(rip).is_loader || self.is_in_allocator() {
                break;
            }
            if !(is_library && bad == access.address && self.space.heap.concede(bad)) {
                return self.bad_access(rip, access, bad);
            }
        }
    }

    /// Checks such a buffer for races. What the C library asks for itself is its own business.
    pub fn share_buffer(&mut self, rip: u64, access: &Access<'_>, atomicity: Atomicity) {
        if self.common.plan.wanted.races
            && atomicity != Atomicity::Library
            && self.thread.calls.scope() <= Scope::Custom
        {
            let Access { address, len, is_write, record, .. } = *access;
            let (races, mut by) = self.races();
            let touch = Touch { is_load: !is_write, is_store: is_write, atomicity, record };
            races
                .access(&mut by, span(address, len), touch)
                .into_iter()
                .for_each(|it| self.race(it, rip, access));
        }
    }

    /// That of the line which has made the innermost call. A function that a library has called through a pointer may have
    /// ended with a jump. The C library calls its own that way too, but not from the root of a thread.
    pub fn caller_atomicity(&self) -> Atomicity {
        let Some(frame) = self.thread.calls.callers().next() else { return Atomicity::Unknown };
        let is_programs = frame.is_computed && self.space.knows_atomicity;
        match frame.atomicity {
            Atomicity::Unknown if is_programs => Atomicity::Plain,
            Atomicity::Library if is_programs && self.thread.calls.callers().nth(2).is_none() => {
                Atomicity::Plain
            }
            Atomicity::Atomic => Atomicity::Unknown,
            atomicity => atomicity,
        }
    }

    fn repeat(&mut self, record: Record, number: u64, count: u64, direction: u64) {
        let len = count.saturating_mul(record.detail());
        let back = if direction == FORWARD { 0 } else { len.saturating_sub(record.detail()) };
        let (address, is_write) =
            (record.value().saturating_sub(back), record.kind() == Kind::RepeatedStore);
        let access = Access { address, len, is_write, record: number, by: None };
        self.check_buffer(record.rip(), &access);
        self.share_buffer(record.rip(), &access, record.atomicity());
    }

    #[inline(always)]
    fn enter(&mut self, record: Record, number: u64, operands: &[u64; 6]) {
        let plan = self.common.plan.clone();
        let Some(entry) = plan.hooks.0.get(index(record.detail())) else { return };
        match entry.meaning {
            _ if self.thread.calls.scope() >= Scope::Bytes => {}
            Meaning::Bytes(bytes) => {
                for &Buffer { start, len, is_written } in
                    entry.buffers(bytes, operands).iter().flatten()
                {
                    let by = Some((Accessor::Function, entry.name.as_str()));
                    let access =
                        Access { address: start, len, is_write: is_written, record: number, by };
                    self.check_buffer(record.rip(), &access);
                    if plan.wanted.races {
                        self.share_buffer(record.rip(), &access, self.caller_atomicity());
                    }
                }
                self.thread.calls.open_bytes(record.value());
            }
            _ => self.open_call(&plan, record, number, *operands),
        }
    }

    #[inline(never)]
    fn open_call(&mut self, plan: &Plan, record: Record, number: u64, operands: [u64; 6]) {
        let function = index(record.detail());
        let entry = &plan.hooks.0[function];
        let mut call = OpenCall {
            slot: record.value(),
            function,
            operands,
            record: number,
            scope: Scope::Checked,
            stored: 0,
        };
        match &entry.meaning {
            // One that the user has named may call another for the same block.
            Meaning::Allocator(signature, _) if entry.owner == Owner::Custom => {
                if signature.size.or(signature.block).is_some()
                    && self.is_called_by_custom_allocation(&plan.hooks.0)
                {
                    return;
                }
                self.free_piece(record.rip(), signature, &call);
                call.scope = Scope::Custom;
            }
            Meaning::Allocator(signature, family) => {
                let family = self.family(&plan.hooks.0, &call, *family);
                signature
                    .block
                    .into_iter()
                    .for_each(|block| self.free(record.rip(), operands[block], family, number));
                call.scope = Scope::Allocator;
            }
            Meaning::UsableSize => call.scope = Scope::Allocator,
            Meaning::Operator(_) | Meaning::Bytes(_) => {}
            Meaning::Sync(sync) => {
                self.thread.interrupted_wait.take_if(|_| *sync == Sync::Unlock);
                let (races, by) = self.races();
                races.enter_sync(&by, *sync, &operands, number);
            }
            Meaning::Exit => {
                self.thread.exiting.get_or_insert((call.slot, operands));
                if plan.wanted.races {
                    // The C library calls it for the last thread that ends.
                    let is_last = !self.thread.is_first && self.caller_zone().is_libc;
                    self.common.races.exit(self.thread.slot, is_last);
                }
                return;
            }
            Meaning::AtExit => return self.common.races.register_exit(self.thread.slot, number),
            // A handler of `exit` that calls it still has its frame.
            Meaning::ExitAtOnce if self.caller_zone().is_libc => return,
            Meaning::ExitAtOnce => return self.thread.exiting = None,
        }
        self.thread.calls.open(call);
    }

    fn is_called_by_custom_allocation(&self, functions: &[Function]) -> bool {
        self.thread.calls.open_calls().iter().rev().take(8).any(|call| {
            matches!(&functions[call.function].meaning, Meaning::Allocator(it, _) if it.size.or(it.block).is_some())
        })
    }

    /// That of the outermost operator that has done nothing but lead to this call.
    fn family(&self, functions: &[Function], call: &OpenCall, mut family: Family) -> Family {
        let (calls, mut slot) = (&self.thread.calls, call.slot);
        for outer in calls.open_calls().iter().rev() {
            match functions[outer.function].meaning {
                Meaning::Operator(own) if calls.is_called_by(slot, outer) => {
                    (family, slot) = (own, outer.slot)
                }
                _ => break,
            }
        }
        family
    }

    fn free(&mut self, rip: u64, start: u64, family: Family, record: u64) {
        let (block, is_checked) =
            (self.space.heap.free(start, record), self.common.plan.wanted.heap);
        let stack = |this: &Self| this.thread.calls.hash(rip, this.common.depth);
        let Some(block) = block else {
            // glibc frees the cache of a thread, which it has allocated by another way.
            if is_checked
                && start != 0
                && !self.caller_zone().is_allocator
                && !self.space.heap.may_be_old_block(start)
            {
                self.common
                    .findings
                    .add(Source::Heap, stack(self), || self.space.heap.explain_free(start, record));
            }
            return;
        };
        if is_checked
            && block.family != family
            && !self.space.unknown_families.contains(&block.allocated)
            && !self.has_replaced_operators()
        {
            self.common.findings.add(Source::Heap, stack(self), || {
                Heap::explain_mismatch(start, block, family, record)
            });
        }
        if self.common.plan.wanted.races && self.space.view.is_threaded {
            let (races, by) = self.races();
            if let Some(conflict) = races
                .free(&by, span(start, block.len))
                .filter(|_| self.caller_atomicity() == Atomicity::Plain)
            {
                let by = Some((Accessor::Function, "free"));
                self.race(
                    conflict,
                    rip,
                    &Access { address: start, len: block.len, is_write: true, record, by },
                );
            }
        }
    }

    fn has_replaced_operators(&self) -> bool {
        let regions = self.replay.regions(self.thread.space).into_iter().flat_map(|all| all.iter());
        let code = regions.filter(|region| region.protection.execute);
        let objects = code
            .filter_map(|region| place_of(self.replay, self.thread.space, region.range.start.0));
        objects
            .filter_map(|(object, _)| self.common.plan.file(&object))
            .any(|file| file.replaces_operators)
    }

    fn free_piece(&mut self, rip: u64, signature: &Signature, call: &OpenCall) {
        let Some(start) = signature.block.map(|block| call.operands[block]) else { return };
        if !self.space.heap.free_piece(start, call.record) && self.common.plan.wanted.heap {
            let stack = self.thread.calls.hash(rip, self.common.depth);
            self.common
                .findings
                .add(Source::Heap, stack, || self.space.heap.explain_free(start, call.record));
        }
    }

    fn note_stored(&mut self, address: u64, value: u64) {
        if let Some(call) = self.thread.calls.innermost_mut()
            && let Meaning::Allocator(signature, _) =
                &self.common.plan.hooks.0[call.function].meaning
            && signature.result.is_some_and(|result| call.operands[result] == address)
        {
            call.stored = value;
        }
    }

    /// Ends the open calls at `slot` and below. Only those at `slot` have returned, if there is a `result`.
    #[inline(always)]
    fn close_calls(&mut self, slot: u64, result: Option<u64>, record: u64) {
        self.thread.calls.close_bytes(slot);
        if self.thread.calls.has_open_at(slot) {
            self.close_open_calls(slot, result, record);
        }
    }

    #[inline(never)]
    fn close_open_calls(&mut self, slot: u64, result: Option<u64>, record: u64) {
        while let Some(call) = self.thread.calls.close(slot) {
            self.leave(&call, result.filter(|_| call.slot == slot), record);
        }
    }

    fn leave(&mut self, call: &OpenCall, result: Option<u64>, record: u64) {
        let plan = self.common.plan.clone();
        let function = &plan.hooks.0[call.function];
        match (&function.meaning, result) {
            // Handlers that it has run may have allocated from the pool.
            (
                Meaning::Allocator(Signature { size: None, block: None, pool: Some(pool), .. }, _),
                _,
            ) => {
                self.space.heap.release_pool(call.operands[*pool]);
            }
            (Meaning::Allocator(signature, family), Some(result)) => {
                let start = if signature.result.is_some() { call.stored } else { result };
                let family = self.family(&plan.hooks.0, call, *family);
                self.allocate(function, signature, call, start, family);
            }
            (Meaning::UsableSize, Some(len)) => self.space.heap.resize(call.operands[0], len),
            (Meaning::Sync(sync), _) => {
                let (races, by) = self.races();
                races.leave_sync(&by, *sync, &call.operands, result, record);
            }
            _ => {}
        }
    }

    fn allocate(
        &mut self,
        function: &Function,
        signature: &Signature,
        call: &OpenCall,
        start: u64,
        family: Family,
    ) {
        let Some(mut len) = signature.bytes(&call.operands) else { return };
        let (heap, is_custom) = (&mut self.space.heap, function.owner == Owner::Custom);
        if start == 0 {
            match signature
                .block
                .map(|block| call.operands[block])
                .filter(|&old| old != 0 && len != 0)
            {
                Some(old) if is_custom => heap.restore_piece(old),
                Some(old) => heap.restore(old, call.record),
                None => {}
            }
            return;
        }
        self.common.blocks += 1;
        if is_custom {
            return heap.allocate_piece(
                start,
                len,
                signature.pool.map(|pool| call.operands[pool]),
                call.record,
            );
        }
        if function.name == "pvalloc" {
            len = len.checked_next_multiple_of(PAGE_SIZE).unwrap_or(len);
        }
        if heap.is_partial() {
            // The free of an old block has no length, and so has left its accesses behind.
            self.common.races.forget(self.thread.space, span(start, len));
        }
        if self.thread.is_old && !std::mem::replace(&mut self.thread.has_allocated, true) {
            self.space.unknown_families.push(call.record);
        }
        let stack = match self.common.plan.wanted.leaks {
            true => self.thread.calls.hash(0, self.common.depth.max(LEAK_DEPTH)),
            false => 0,
        };
        heap.allocate(
            start,
            Block { len, allocated: call.record, stack, family },
            function.owner == Owner::Libc,
        );
    }
}
