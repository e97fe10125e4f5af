//! Translates one block: straight-line code, through forward conditional branches, up to the first
//! instruction that ticks or leaves.
//!
//! The result is code for two areas (the block itself, and the stubs by which it leaves the cache),
//! the direct branches that the cache must aim, and the points from which a fault is undone.

mod ahead;
mod branches;
mod clock;
mod guards;
mod plain;
mod probes;

use iced_x86::{ConstantOffsets, DecoderError, Instruction, InstructionInfoFactory};

use self::ahead::Done;
use crate::assembler::{Assembler, Link};
use crate::cache::Probe;
use crate::classify::{Class, classify, decoder, is_integer_only};
use crate::cpu::VirtualCpu;
use crate::exit::{Exit, ExitKind, Hypercall, Mode, Phase, Point, Recovery, Spilled};
use crate::layout::{Routine, Slot, Spot};
use crate::operands::LONGEST_INSTRUCTION;
use crate::stores::{Stores, stores};

pub const MOST_INSTRUCTIONS: usize = 64;
/// The length of the code that [`Output::leave`] writes.
pub const LEAVE_LEN: u64 = 15;

/// What to translate, and how.
pub struct Request<'a> {
    pub mode: Mode,
    pub rip: u64,
    pub bytes: &'a [u8],
    /// The bytes may change without notice, so the code must check them as it runs.
    pub volatile: bool,
    /// Now and then such a check ends in [`ExitKind::Hot`].
    pub reports: bool,
    pub cpu: &'a VirtualCpu,
    pub assertions: bool,
    /// The block ends before any later instruction for which this holds.
    pub stops_at: &'a dyn Fn(u64) -> bool,
    /// Those to evaluate before the first instruction.
    pub checks: &'a [u16],
    pub most_instructions: usize,
    /// The code runs once, to its end or to its first branch, and then leaves the cache.
    pub once: bool,
    /// Whether stores save their old bytes.
    pub logs_stores: bool,
    pub probe: Probe,
    /// Its undo entries get [`crate::layout::LIBRARY_MARK`].
    pub is_library: bool,
}

/// One decoded instruction.
struct Item {
    instruction: Instruction,
    /// Worked out only for a `rip`-relative operand.
    offsets: ConstantOffsets,
    class: Class,
    /// Worked out only where the translation needs it.
    stores: Stores,
}

/// An address that a block can lead to.
#[derive(Clone, Copy)]
pub struct Successor {
    pub rip: u64,
    /// It is reached through the lookup table.
    pub indirect: bool,
    /// No conditional branch has to be taken to get there.
    pub likely: bool,
}

/// The translation of one block. It is reused from block to block.
pub struct Output {
    pub hot: Assembler,
    pub cold: Assembler,
    /// The number that the first of `exits` will have.
    first_exit: u32,
    pub exits: Vec<Exit>,
    pub points: Vec<Point>,
    pub links: Vec<(Link, Mode, u64)>,
    pub successors: Vec<Successor>,
    /// The guest's code has the site of an assertion.
    pub has_sites: bool,
    /// The one that the last tick was charged to.
    counter: u8,
    info: InstructionInfoFactory,
}

impl Output {
    pub fn new() -> Self {
        Self {
            hot: Assembler::default(),
            cold: Assembler::default(),
            first_exit: 0,
            exits: Vec::new(),
            points: Vec::new(),
            links: Vec::new(),
            successors: Vec::new(),
            has_sites: false,
            counter: 0,
            info: InstructionInfoFactory::new(),
        }
    }

    pub fn restart(&mut self, hot: u64, cold: u64, first_exit: u32) {
        self.hot.restart(hot);
        self.cold.restart(cold);
        self.first_exit = first_exit;
        self.exits.clear();
        self.points.clear();
        self.links.clear();
        self.successors.clear();
        self.has_sites = false;
    }

    /// Writes the end of a stub, and gives its address.
    pub fn stub(&mut self, exit: Exit) -> u64 {
        let start = self.cold.here();
        let number = self.number(exit);
        leave(&mut self.cold, number, Routine::Exit);
        start
    }

    /// Leaves the cache from the block itself.
    pub fn leave(&mut self, exit: Exit) {
        let number = self.number(exit);
        leave(&mut self.hot, number, Routine::Exit);
    }

    fn number(&mut self, exit: Exit) -> u32 {
        let index = u32::try_from(self.exits.len()).expect("a block has few exits");
        self.exits.push(exit);
        self.first_exit + index
    }
}

fn leave(assembler: &mut Assembler, exit: u32, by: Routine) {
    assembler.relative(&[0xc7, 0x05], Slot::Exit.address(), &exit.to_le_bytes());
    assembler.jump(by.address());
}

/// How much of the guest's code a block covers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Covered {
    pub instructions: u32,
    pub end: u64,
}

/// Gives `None` if the bytes do not hold one whole instruction.
pub fn translate(request: &Request<'_>, out: &mut Output) -> Option<Covered> {
    let mut builder =
        Builder { request, out, literal: None, switches_stack: false, done: Done::Nothing };
    let items = builder.decode();
    builder.switches_stack = request.mode == Mode::Body && branches::switches_stack(&items);
    let end = items.last()?.instruction.next_ip();
    builder.emit(&items);
    // Code that may be in the middle of being written is left until it runs.
    if !request.volatile {
        items.iter().for_each(|item| item.add_successors(end, &mut out.successors));
    }
    Some(Covered { instructions: u32::try_from(items.len()).expect("a block is short"), end })
}

impl Item {
    /// `end` is the end of its block.
    fn add_successors(&self, end: u64, successors: &mut Vec<Successor>) {
        let (next, target) = (self.instruction.next_ip(), self.instruction.near_branch64());
        let mut add = |rip, indirect, likely| successors.push(Successor { rip, indirect, likely });
        match self.class {
            Class::Call | Class::IndirectCall => add(next, true, true),
            Class::Jump
            | Class::IndirectJump
            | Class::Return
            | Class::Hypercall(_)
            | Class::Emulated => {}
            _ if next == end => add(next, false, true),
            _ => {}
        }
        match self.class {
            Class::Call | Class::Jump => add(target, false, true),
            Class::Conditional | Class::Counted => add(target, false, false),
            _ => {}
        }
    }
}

struct Builder<'a> {
    request: &'a Request<'a>,
    out: &'a mut Output,
    /// A return address to put after the block, and the end of the instruction that reads it.
    literal: Option<(u64, u64)>,
    /// The last change of `rsp` in the block is a move into it, as `longjmp` makes.
    switches_stack: bool,
    done: Done,
}

impl<'a> Builder<'a> {
    fn decode(&mut self) -> Vec<Item> {
        let request = self.request;
        let mut decoder = decoder(request.bytes, request.rip);
        let mut items: Vec<Item> = Vec::with_capacity(12);
        while items.len() < request.most_instructions.min(MOST_INSTRUCTIONS) {
            if items
                .last()
                .is_some_and(|last| self.ends_block(last) || (request.stops_at)(decoder.ip()))
            {
                break;
            }
            let left = request.bytes.len() - decoder.position();
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes && left < LONGEST_INSTRUCTION {
                break;
            }
            let class = match classify(&instruction, self.bytes(&instruction), request.cpu) {
                Class::Site { .. } if request.mode == Mode::Body || !request.assertions => {
                    self.out.has_sites = true;
                    Class::Nothing
                }
                Class::Hypercall(_) if request.mode == Mode::Normal => Class::Nothing,
                class => class,
            };
            let stores = match class {
                Class::Emulated => Stores::None,
                _ if request.volatile || self.request.logs_stores => {
                    stores(&instruction, self.out.info.info(&instruction))
                }
                _ => Stores::None,
            };
            let offsets = match instruction.is_ip_rel_memory_operand() {
                true => decoder.get_constant_offsets(&instruction),
                false => ConstantOffsets::default(),
            };
            items.push(Item { instruction, offsets, class, stores });
        }
        items
    }

    fn ends_block(&self, item: &Item) -> bool {
        match item.class {
            // It may change what follows, and where a step ends must not depend on when that is seen.
            _ if self.request.once
                && self.request.volatile
                && !matches!(item.stores, Stores::None) =>
            {
                true
            }
            _ if self.request.logs_stores && matches!(item.stores, Stores::Irregular) => true,
            Class::Plain | Class::Replaced(_) | Class::X87Environment { .. } | Class::Nothing => {
                false
            }
            Class::Site { .. } => self.request.once,
            Class::Conditional => self.request.once || branches::goes_backward(&item.instruction),
            _ => true,
        }
    }

    fn emit(&mut self, items: &[Item]) {
        if self.request.mode == Mode::Body
            && !items.iter().all(|item| is_integer_only(&item.instruction))
        {
            self.save_vector_state();
        }
        // A store may change the very next instruction, so each one ends a run of checked code.
        for run in items.split_inclusive(|item| !matches!(item.stores, Stores::None)) {
            if let (true, [first, ..], [.., last]) = (self.request.volatile, run, run) {
                self.check_source(first.instruction.ip(), last.instruction.next_ip());
            }
            let place = self.place_ahead(run);
            for (index, item) in run.iter().enumerate() {
                if !self.probe(item) {
                    return;
                }
                if let Some(place) = place.filter(|place| place.index() == index) {
                    self.work_ahead(run, place);
                }
                if !self.instruction(item) {
                    return self.place_literal();
                }
            }
        }
        if let Some(last) = items.last() {
            self.go_to(last.instruction.next_ip());
        }
    }

    /// Emits one instruction, and says whether the code after it can be reached.
    fn instruction(&mut self, item: &Item) -> bool {
        let (instruction, rip) = (&item.instruction, item.instruction.ip());
        if self.has_checks(item) {
            self.checks(item);
        }
        match item.stores {
            Stores::Exact(memory) if self.request.logs_stores => self.log_bytes(rip, &memory, 0),
            Stores::Irregular if self.request.logs_stores => {
                return self.exit(rip, ExitKind::Unlogged, Routine::Exit);
            }
            _ => {}
        }
        match item.class {
            Class::Nothing => {}
            Class::Plain => self.plain(item),
            Class::Replaced(code) => self.replaced(instruction, code),
            Class::X87Environment { offset, len } => self.x87_environment(item, offset, len),
            Class::Site { body } => self.site(rip, body, Routine::BeginAssertion),
            Class::Hypercall(call) => {
                let by = match call {
                    Hypercall::Held => Routine::Rewind,
                    Hypercall::Happened => Routine::RewindHappened,
                    _ => Routine::Exit,
                };
                return self.exit(rip, ExitKind::Hypercall(call), by);
            }
            Class::Syscall => {
                let len = u8::try_from(instruction.len()).expect("an instruction is short");
                return self.exit(rip, ExitKind::Syscall { len }, Routine::Exit);
            }
            Class::Emulated => return self.exit(rip, ExitKind::Emulate, Routine::Exit),
            Class::Jump | Class::Call | Class::Conditional | Class::Counted => {
                return self.direct(item);
            }
            Class::IndirectJump | Class::IndirectCall | Class::Return => {
                self.indirect(item);
                return false;
            }
        }
        true
    }

    /// Leaves the cache here. Nothing after it is reached.
    fn exit(&mut self, rip: u64, kind: ExitKind, by: Routine) -> bool {
        let number = self.out.number(Exit { mode: self.request.mode, rip, kind });
        leave(&mut self.out.hot, number, by);
        false
    }

    fn stub(&mut self, rip: u64, kind: ExitKind) -> u64 {
        self.out.stub(Exit { mode: self.request.mode, rip, kind })
    }

    /// A stub that first gives the guest its `rax` and `rcx` back.
    fn restoring_stub(&mut self, rip: u64, kind: ExitKind) -> u64 {
        let start = self.out.cold.here();
        self.out.cold.restore_rax_rcx();
        self.stub(rip, kind);
        start
    }

    /// Says how to undo a fault in the code that follows.
    fn mark(&mut self, rip: u64, phase: Phase, spilled: Spilled) {
        let ticked = self.done != Done::Nothing;
        let spilled = if self.done == Done::LookedUp { Spilled::Rcx } else { spilled };
        let recovery = Recovery { mode: self.request.mode, rip, phase, ticked, spilled };
        self.out.points.push(Point {
            host: Spot::at(self.out.hot.here()),
            recovery,
            copied: false,
        });
    }

    fn bytes(&self, instruction: &Instruction) -> &'a [u8] {
        self.source(instruction.ip(), instruction.next_ip())
    }

    fn source(&self, start: u64, end: u64) -> &'a [u8] {
        let offset =
            |address: u64| usize::try_from(address - self.request.rip).expect("it is in the block");
        &self.request.bytes[offset(start)..offset(end)]
    }
}
