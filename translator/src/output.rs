//! Translated code on its way into the cache, with what the cache must know about it.

use hindsight_abi::{Answered, Routine, Slot};
use iced_x86::ConditionCode;
use iced_x86::Register::{RAX, RCX};

use crate::assembler::Assembler;
use crate::exit::{Exit, ExitKind, Mode, Point, Spilled};
use crate::link::Link;
use crate::linkage;

/// Its buffers serve block after block.
#[derive(Default)]
pub struct Output {
    /// The code that usually runs.
    pub hot: Assembler,
    /// Slow paths, and the stubs by which the hot code leaves the cache.
    pub cold: Assembler,
    /// The number of the first of `exits`.
    first_exit: u32,
    pub exits: Vec<Exit>,
    /// The recovery points of the hot code, in order of address.
    pub points: Vec<Point>,
    /// The branches that the cache must still retarget, each with the guest code that it leads to.
    pub links: Vec<(Link, Mode, u64)>,
}

impl Output {
    /// Empties it, for code at these two addresses whose exits are numbered from `first_exit`.
    pub fn restart(&mut self, hot: u64, cold: u64, first_exit: u32) {
        self.hot.restart(hot);
        self.cold.restart(cold);
        self.first_exit = first_exit;
        self.exits.clear();
        self.points.clear();
        self.links.clear();
    }

    /// Writes cold code that leaves the cache, and gives its address.
    pub fn stub(&mut self, exit: Exit) -> u64 {
        let (start, number) = (self.cold.here(), self.add_exit(exit));
        linkage::leave(&mut self.cold, number, Routine::Exit);
        start
    }

    /// Writes hot code that leaves the cache through `routine`.
    pub fn leave(&mut self, exit: Exit, routine: Routine) {
        let number = self.add_exit(exit);
        linkage::leave(&mut self.hot, number, routine);
    }

    /// Writes hot code for a system call or the like, which leaves the cache by `exit` unless the runtime answers it.
    pub fn syscall(&mut self, exit: Exit, instruction: Answered, offset: u8) {
        let number = self.add_exit(exit);
        linkage::syscall(&mut self.hot, number, exit.rip, instruction, offset);
    }

    /// Writes a branch to the translation of `rip`. With no condition it is a `jmp`.
    pub fn link(&mut self, condition: Option<ConditionCode>, mode: Mode, rip: u64) {
        // A site's branch has a fixed length, and a body runs only while nothing else does.
        let emit = if mode == Mode::Body { Link::emit } else { Link::emit_patchable };
        let link = emit(&mut self.hot, condition, Routine::Exit.address());
        self.links.push((link, mode, rip));
    }

    /// Writes the code to which a lookup table sends a branch to `rip`, and gives its address.
    pub fn indirect_entry(&mut self, mode: Mode, rip: u64) -> u64 {
        let start = self.hot.here();
        self.hot.load(RCX, Slot::SpilledRcx);
        self.link(None, mode, rip);
        start
    }

    /// Writes code that goes to `rip` through the lookup table, and gives its address.
    pub fn trampoline(&mut self, mode: Mode, rip: u64) -> u64 {
        let (start, Self { hot, cold, .. }) = (self.hot.here(), &mut *self);
        linkage::spill(hot, Spilled::RAX_RCX);
        hot.mov_imm(RAX, rip);
        linkage::look_up(hot, cold, mode, RAX);
        linkage::table_index(hot, mode, RAX);
        hot.load(RAX, Slot::SpilledRax);
        linkage::jump_through_table(hot);

        // `rip` is not canonical, as code ran off the end of the lower half. The fetch then faults.
        linkage::restore(cold, Spilled::RAX_RCX);
        self.stub(Exit { mode, rip, kind: ExitKind::Continue });
        start
    }

    fn add_exit(&mut self, exit: Exit) -> u32 {
        let index = u32::try_from(self.exits.len()).expect("a block has few exits");
        self.exits.push(exit);
        self.first_exit + index
    }
}
