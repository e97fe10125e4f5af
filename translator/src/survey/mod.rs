//! Finding the pages of a file's code that hold no [hazard](crate::Hazard), and so may run directly.
//!
//! An instruction could start at any byte. In a function that decodes cleanly from end to end, only those of that
//! **sweep** count, and those to which a direct branch leads. Elsewhere the hazard at every byte does. An indirect branch into
//! the middle of an instruction is not foreseen.

mod forms;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{DecoderError, FlowControl, Instruction, Mnemonic as M};

use self::forms::Forms;
use crate::classify::{LONGEST_INSTRUCTION, decoder};
use crate::cpu::VirtualCpu;
use crate::hazard::{Hazard, Kind, Kinds};

const PAGE: u64 = 4096;
/// How far past its first byte an instruction can reach.
const REACH: u64 = LONGEST_INSTRUCTION as u64 - 1;
/// A branch off the sweep must be back on it within so many instructions, as one that skips a prefix is.
const LONGEST_DETOUR: usize = 8;
/// Code without unwind tables is swept too if it is this short, as the few functions are that every program is linked with.
const SHORT: u64 = 1024;
const LONGEST_FUNCTION: u64 = 16 << 20;

/// Fills the bytes with those that the file has for this address, and with zeros past its end.
pub type ReadCode<'a> = &'a mut dyn FnMut(u64, &mut [u8]);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Unread,
    /// Its starts are known.
    Swept,
    /// Its hazards are known too.
    Examined,
}

/// A function, or some of what lies between two.
#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    is_function: bool,
    progress: Progress,
    /// As far as is known, only the instructions of a sweep can run in it, so no two overlap.
    is_clean: bool,
}

/// What a file's own tables say of its code.
#[derive(Default)]
pub struct Outline {
    /// Its first and last pages may also have the loader's tables, or the ends of other segments. Nothing runs those.
    pub code: Range<u64>,
    /// They may be in any order, and may overlap.
    pub functions: Vec<Range<u64>>,
}

/// What is known of a file's code. Addresses are the file's own.
pub struct Survey {
    /// Whole pages.
    range: Range<u64>,
    /// All that the file has in memory.
    image: Range<u64>,
    /// See [`Outline::code`].
    code: Range<u64>,
    /// They fill that. Each ends where the next starts.
    pieces: Vec<Piece>,
    /// A bit for each byte at which an instruction starts whose hazard is accounted for.
    starts: Vec<u64>,
    /// By their addresses. A piece that is not clean has one for each of its pages, where it starts on that.
    hazards: BTreeMap<u64, Hazard>,
    kinds: Kinds,
    forms: Forms,
}

/// What the instructions of a piece may do.
#[derive(Default)]
struct Findings {
    hazards: Vec<(u64, Hazard)>,
    /// The source and the target of each.
    branches: Vec<(u64, u64)>,
    is_clean: bool,
    /// It has an indirect jump, which may pass over data and leave the sweep out of step.
    may_hide_code: bool,
}

impl Findings {
    fn add(&mut self, instruction: &Instruction, kind: Kind) {
        let (rip, hazard) = (instruction.ip(), kind.hazard(instruction));
        self.hazards.extend((hazard != Hazard::None).then_some((rip, hazard)));
        self.branches.extend((kind == Kind::Branch).then(|| (rip, instruction.near_branch64())));
    }
}

impl Survey {
    pub fn new(cpu: &VirtualCpu, range: Range<u64>, image: Range<u64>, outline: Outline) -> Self {
        let Outline { code, mut functions } = outline;
        let is_inside = range.start <= code.start && code.start < code.end && code.end <= range.end;
        let code = if is_inside { code } else { range.clone() };
        functions.retain(|it| code.start <= it.start && it.start < it.end && it.end <= code.end);
        functions.retain(|it| it.end - it.start <= LONGEST_FUNCTION);
        functions.sort_unstable_by_key(|it| (it.start, u64::MAX - it.end));
        let (mut pieces, mut next) = (Vec::new(), code.start);
        let mut add = |start, is_function| {
            pieces.push(Piece { start, is_function, progress: Progress::Unread, is_clean: true })
        };
        for function in functions.into_iter().chain(std::iter::once(code.end..code.end)) {
            if function.start >= next {
                let is_long = function.start - next > SHORT;
                let pages =
                    ((next + 1).next_multiple_of(PAGE)..function.start).step_by(index(PAGE));
                let gaps = (next < function.start).then_some(next).into_iter();
                gaps.chain(pages.filter(|_| is_long)).for_each(|start| add(start, false));
                add(function.start, true);
                next = function.end;
            }
        }
        let starts = vec![0; index((range.end - range.start).div_ceil(64))];
        let (hazards, forms) = Default::default();
        Self { range, image, code, pieces, starts, hazards, kinds: Kinds::new(cpu), forms }
    }

    /// Gives the worst hazard of each of these pages of its range. One that straddles two is the first's.
    pub fn examine(&mut self, pages: Range<u64>, read: ReadCode<'_>) -> Vec<(u64, Hazard)> {
        for number in self.pieces_in(pages.start.saturating_sub(REACH)..pages.end) {
            if self.pieces[number].progress < Progress::Examined {
                self.examine_piece(number, read);
            }
        }
        let worst = |page| match self.pieces_in(page..page + PAGE).is_empty() {
            true => Hazard::Special,
            false => {
                self.hazards.range(page..page + PAGE).map(|it| *it.1).max().unwrap_or_default()
            }
        };
        pages.step_by(index(PAGE)).map(|page| (page, worst(page))).collect()
    }

    fn examine_piece(&mut self, number: usize, read: ReadCode<'_>) {
        let Findings { hazards, branches, is_clean, may_hide_code } = self.sweep(number, read);
        self.pieces[number].progress = Progress::Examined;
        // What looks like a hazard may then be part of another instruction.
        self.pieces[number].is_clean &= !may_hide_code || hazards.is_empty();
        hazards.into_iter().for_each(|(address, hazard)| self.add_hazard(number, address, hazard));
        for (source, target) in branches {
            if !self.is_safe_target(target, read) {
                self.doubt(source);
                // What runs there may call, and so be returned to. But most branches in unknown code are none.
                if is_clean && self.code.contains(&target) {
                    self.doubt(target);
                }
            }
        }
    }

    /// Code that no sweep has found may run at `address`.
    fn doubt(&mut self, address: u64) {
        let number = self.piece_at(address);
        self.pieces[number].is_clean = false;
        self.add_hazard(number, address, Hazard::Special);
    }

    fn add_hazard(&mut self, number: usize, address: u64, hazard: Hazard) {
        let Piece { start, is_clean, .. } = self.pieces[number];
        let place = if is_clean { address } else { start.max(address - address % PAGE) };
        let worst = self.hazards.entry(place).or_default();
        *worst = hazard.max(*worst);
    }

    /// The parts of a page that has been examined which must trap if the rest is to run: the first byte of each hazard, and all
    /// that is not clean code. There are none if some unknown instruction on the page before could have one of those bytes.
    pub fn traps_in(&self, page: u64) -> Option<Vec<Range<u16>>> {
        let pieces =
            |range: Range<u64>| self.pieces_in(range).filter(|&it| !self.pieces[it].is_clean);
        if self.pieces_in(page..page + PAGE).is_empty()
            || pieces(page.saturating_sub(REACH)..page).count() != 0
        {
            return None;
        }
        let unknown =
            pieces(page..page + PAGE).map(|it| self.pieces[it].start..self.pieces[it + 1].start);
        let hazards = self.hazards.range(page..page + PAGE).map(|(&at, _)| at..at + 1);
        let offset = |address: u64| u16::try_from(address.clamp(page, page + PAGE) - page).ok();
        let outside = [page..self.code.start, self.code.end..page + PAGE];
        let all = unknown.chain(hazards).chain(outside.into_iter().filter(|it| !it.is_empty()));
        all.map(|it| Some(offset(it.start)?..offset(it.end)?)).collect()
    }

    /// A bit for each byte of a page that has been examined, which says whether the hazard of an instruction there counts
    /// as the page's.
    pub fn starts_in(&self, page: u64) -> Vec<u8> {
        let words = &self.starts[index((page - self.range.start) / 64)..][..index(PAGE / 64)];
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn is_start(&self, address: u64) -> bool {
        let bit = address.wrapping_sub(self.range.start);
        self.starts.get(index(bit / 64)).is_some_and(|word| word >> (bit % 64) & 1 != 0)
    }

    #[inline]
    fn mark_start(&mut self, address: u64) {
        let bit = address - self.range.start;
        self.starts[index(bit / 64)] |= 1 << (bit % 64);
    }

    fn piece_at(&self, address: u64) -> usize {
        self.pieces.partition_point(|piece| piece.start <= address) - 1
    }

    /// The numbers of those that have some of `range`.
    fn pieces_in(&self, range: Range<u64>) -> Range<usize> {
        let (start, end) = (range.start.max(self.code.start), range.end.min(self.code.end));
        if start < end { self.piece_at(start)..self.piece_at(end - 1) + 1 } else { 0..0 }
    }

    fn sweep(&mut self, number: usize, read: ReadCode<'_>) -> Findings {
        let (Piece { start, is_function, progress, .. }, end) =
            (self.pieces[number], self.pieces[number + 1].start);
        self.pieces[number].progress = progress.max(Progress::Swept);
        let mut bytes = vec![0; index(end - start) + LONGEST_INSTRUCTION];
        read(start, &mut bytes);
        // Where a long gap has been cut, it may start in the middle of an instruction.
        let is_in_step = is_function || number == 0 || self.pieces[number - 1].is_function;
        let swept = match is_function {
            true => self.sweep_function(start..end, &bytes),
            false => is_in_step.then(|| self.sweep_padding(number, &bytes, read)).flatten(),
        };
        let findings = swept.unwrap_or_else(|| self.try_every_byte(start..end, &bytes, is_in_step));
        self.pieces[number].is_clean &= findings.is_clean;
        findings
    }

    /// Gives `None` unless it decodes cleanly.
    fn sweep_function(&mut self, range: Range<u64>, bytes: &[u8]) -> Option<Findings> {
        let (mut findings, mut rip) = (Findings::default(), range.start);
        while rip < range.end {
            let (start, rest) = (rip, &bytes[index(rip - range.start)..]);
            let first = *rest.first_chunk().expect("the longest instruction's bytes follow");
            if let Some(form) = self.forms.get(first) {
                rip += u64::from(form.len);
                if let Some(distance) = form.distance(rest) {
                    findings.branches.push((start, rip.wrapping_add_signed(distance)));
                }
            } else {
                let instruction =
                    Some(decoder(rest, rip).decode()).filter(|it| !it.is_invalid())?;
                let kind = self.kinds.of(&instruction);
                self.forms.learn(first, &instruction, kind);
                findings.add(&instruction, kind);
                findings.may_hide_code |= instruction.is_jmp_near_indirect();
                // An address in the function itself is most likely one to jump to.
                let label = label_of(&instruction).filter(|it| range.contains(it));
                findings.branches.extend(label.map(|target| (start, target)));
                rip = instruction.next_ip();
            }
            if rip > range.end {
                return None;
            }
            self.mark_start(start);
        }
        Some(Findings { is_clean: true, ..findings })
    }

    /// Gives `None` unless it has only what an assembler pads with, and then the zeros of a linker.
    fn sweep_padding(
        &mut self,
        number: usize,
        bytes: &[u8],
        read: ReadCode<'_>,
    ) -> Option<Findings> {
        let range = self.pieces[number].start..self.pieces[number + 1].start;
        let bytes = &bytes[..index(range.end - range.start)];
        let zeros = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let (mut decoder, mut starts) = (decoder(bytes, range.start), Vec::new());
        while decoder.position() < zeros {
            let instruction = decoder.decode();
            let skips_rest =
                instruction.is_jmp_short_or_near() && instruction.near_branch64() == range.end;
            let is_filler = skips_rest || matches!(instruction.mnemonic(), M::Nop | M::Int3);
            starts.push(is_filler.then(|| instruction.ip())?);
        }
        // The last of an odd number would be an instruction with the next function's first byte.
        if (bytes.len() - decoder.position()) % 2 == 1 && self.is_run_into(number, read) {
            return None;
        }
        starts.into_iter().for_each(|start| self.mark_start(start));
        Some(Findings { is_clean: true, ..Findings::default() })
    }

    /// Whether the function before this piece may run on past its end. If that is a call, it is one that does not return.
    fn is_run_into(&mut self, number: usize, read: ReadCode<'_>) -> bool {
        let Some(before) = number.checked_sub(1) else { return false };
        if self.pieces[before].progress == Progress::Unread {
            self.sweep(before, read);
        }
        let mut addresses = self.pieces[before].start..self.pieces[number].start;
        let last = addresses.rfind(|&it| self.is_start(it));
        last.is_none_or(|last| {
            let flow = decode_at(last, read).flow_control();
            matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch)
        })
    }

    fn try_every_byte(&mut self, range: Range<u64>, bytes: &[u8], is_in_step: bool) -> Findings {
        let (mut findings, mut operands) = (Findings::default(), Vec::new());
        let swept = is_in_step.then(|| decode_all(&range, bytes)).flatten();
        if let Some(instructions) = &swept {
            // Bytes that were no instruction would hardly be the distance to something in this very file.
            let is_convincing = |it: &&(Instruction, Option<u64>)| {
                let near = Some(it.0.near_branch_target()).filter(|&target| target != 0);
                self.image.contains(&near.unwrap_or_else(|| it.0.ip_rel_memory_address()))
            };
            let distances = instructions.iter().filter(is_convincing).filter_map(|it| it.1);
            operands.extend(distances.flat_map(|start| start..start + 4));
        }
        let is_in_one_page = range.start / PAGE == (range.end - 1) / PAGE;
        for address in range.clone().filter(|address| !operands.contains(address)) {
            // Off a clean sweep a byte's own hazard counts. A direct branch to it is followed from where that is.
            let is_start = swept
                .as_ref()
                .is_none_or(|all| all.binary_search_by_key(&address, |it| it.0.ip()).is_ok());
            if is_start {
                self.mark_start(address);
            }
            if is_in_one_page && findings.hazards.last().is_some_and(|it| it.1 == Hazard::Special) {
                continue;
            }
            let instruction = decoder(&bytes[index(address - range.start)..], address).decode();
            let kind = self.kinds.of(&instruction);
            if is_start || kind != Kind::Branch {
                findings.add(&instruction, kind);
            }
            // It may run on into the middle of a function's first instruction.
            let overshoots =
                swept.is_none() && kind != Kind::End && instruction.next_ip() > range.end;
            findings.branches.extend(overshoots.then(|| (address, instruction.next_ip())));
        }
        findings
    }

    /// Whether a branch to `target` comes to no instruction whose hazard is not accounted for.
    fn is_safe_target(&mut self, target: u64, read: ReadCode<'_>) -> bool {
        let mut next = target;
        for _ in 0..LONGEST_DETOUR {
            if self.is_start(next) || !self.range.contains(&next) {
                return true;
            }
            if !self.code.contains(&next) {
                return false;
            }
            let number = self.piece_at(next);
            if self.pieces[number].start == next {
                return true;
            }
            if self.pieces[number].progress == Progress::Unread {
                self.sweep(number, read);
                continue;
            }
            let instruction = decode_at(next, read);
            // The first byte of another instruction may come to be replaced.
            let covers_start = instruction.next_ip() > self.pieces[number + 1].start
                || (next + 1..instruction.next_ip()).any(|it| self.is_start(it));
            match self.kinds.of(&instruction) {
                _ if covers_start => return false,
                Kind::End => return true,
                Kind::Plain => next = instruction.next_ip(),
                _ => return false,
            }
        }
        false
    }
}

fn decode_at(address: u64, read: ReadCode<'_>) -> Instruction {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    read(address, &mut bytes);
    decoder(&bytes, address).decode()
}

/// The address that it takes relative to `rip`, if it is such a `lea`.
fn label_of(instruction: &Instruction) -> Option<u64> {
    (instruction.mnemonic() == M::Lea && instruction.is_ip_rel_memory_operand())
        .then(|| instruction.ip_rel_memory_address())
}

/// The instructions that fill `range`, if they do and are [`SHORT`], each with the address of its 32-bit distance if it
/// has one. Zeros that no instruction runs on into are a linker's padding between sections.
fn decode_all(range: &Range<u64>, bytes: &[u8]) -> Option<Vec<(Instruction, Option<u64>)>> {
    let bytes = &bytes[..index(range.end - range.start)];
    let (mut decoder, mut all) = (decoder(bytes, range.start), Vec::new());
    let (mut room, mut runs_on) = (SHORT, true);
    loop {
        let rest = bytes[decoder.position()..].iter();
        let next = decoder.position() + rest.take_while(|&&byte| byte == 0 && !runs_on).count();
        if next == bytes.len() {
            return Some(all);
        }
        decoder.set_position(next).ok()?;
        decoder.set_ip(range.start + next as u64);
        let instruction = decoder.decode();
        room = room.checked_sub(instruction.len() as u64)?;
        runs_on = !matches!(instruction.mnemonic(), M::Ret | M::Jmp);
        if decoder.last_error() != DecoderError::None {
            return None;
        }
        let offsets = decoder.get_constant_offsets(&instruction);
        let offset = match () {
            () if instruction.is_ip_rel_memory_operand() => Some(offsets.displacement_offset()),
            () if instruction.near_branch_target() != 0 && offsets.immediate_size() == 4 => {
                Some(offsets.immediate_offset())
            }
            () => None,
        };
        all.push((instruction, offset.map(|offset| instruction.ip() + offset as u64)));
    }
}

fn index(value: u64) -> usize {
    usize::try_from(value).expect("pointers have 64 bits")
}
