//! Finding the pages of a file's code that hold no [hazard](crate::Hazard), and so may run directly.
//!
//! An instruction could start at any byte. In a function that decodes cleanly from end to end, only those of that
//! **sweep** count, and those to which a direct branch leads. Elsewhere the hazard at every byte does. An indirect branch into
//! the middle of an instruction is not foreseen.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{DecoderError, Instruction, Mnemonic as M};

use crate::classify::{LONGEST_INSTRUCTION, decoder};
use crate::cpu::VirtualCpu;
use crate::hazard::{Hazard, Kind, Kinds};

const PAGE: u64 = 4096;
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
}

/// What is known of a file's code. Addresses are the file's own.
pub struct Survey {
    /// Whole pages.
    range: Range<u64>,
    /// All that the file has in memory.
    image: Range<u64>,
    /// Each ends where the next starts.
    pieces: Vec<Piece>,
    /// A bit for each byte at which an instruction starts whose hazard is accounted for.
    starts: Vec<u64>,
    hazards: BTreeMap<u64, Hazard>,
    kinds: Kinds,
}

/// What the instructions of a piece may do.
#[derive(Default)]
struct Findings {
    hazards: Vec<(u64, Hazard)>,
    /// The source and the target of each.
    branches: Vec<(u64, u64)>,
}

impl Findings {
    fn add(&mut self, instruction: &Instruction, kind: Kind) {
        let (rip, hazard) = (instruction.ip(), kind.hazard(instruction));
        self.hazards.extend((hazard != Hazard::None).then_some((rip, hazard)));
        self.branches.extend((kind == Kind::Branch).then(|| (rip, instruction.near_branch64())));
    }
}

impl Survey {
    /// `functions` may be in any order, and may overlap.
    pub fn new(
        cpu: &VirtualCpu,
        range: Range<u64>,
        image: Range<u64>,
        mut functions: Vec<Range<u64>>,
    ) -> Self {
        functions.retain(|it| range.start <= it.start && it.start < it.end && it.end <= range.end);
        functions.retain(|it| it.end - it.start <= LONGEST_FUNCTION);
        functions.sort_unstable_by_key(|it| (it.start, u64::MAX - it.end));
        let (mut pieces, mut next) = (Vec::new(), range.start);
        let mut add = |start, is_function| {
            pieces.push(Piece { start, is_function, progress: Progress::Unread })
        };
        for function in functions.into_iter().chain(std::iter::once(range.end..range.end)) {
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
        Self { range, image, pieces, starts, hazards: BTreeMap::new(), kinds: Kinds::new(cpu) }
    }

    /// Gives the worst hazard of each of these pages of its range. One that straddles two is the first's.
    pub fn examine(&mut self, pages: Range<u64>, read: ReadCode<'_>) -> Vec<(u64, Hazard)> {
        for number in self.piece_at(pages.start)..=self.piece_at(pages.end - 1) {
            if self.pieces[number].progress < Progress::Examined {
                let Findings { mut hazards, branches } = self.sweep(number, read);
                self.pieces[number].progress = Progress::Examined;
                for (source, target) in branches {
                    if !self.is_safe_target(target, read) {
                        hazards.push((source, Hazard::Special));
                    }
                }
                for (address, hazard) in hazards {
                    let worst = self.hazards.entry(address - address % PAGE).or_default();
                    *worst = hazard.max(*worst);
                }
            }
        }
        let worst = |page| (page, self.hazards.get(&page).copied().unwrap_or_default());
        pages.step_by(index(PAGE)).map(worst).collect()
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

    fn sweep(&mut self, number: usize, read: ReadCode<'_>) -> Findings {
        let (Piece { start, is_function, progress }, end) =
            (self.pieces[number], self.pieces[number + 1].start);
        self.pieces[number].progress = progress.max(Progress::Swept);
        let mut bytes = vec![0; index(end - start) + LONGEST_INSTRUCTION];
        read(start, &mut bytes);
        let swept = is_function.then(|| self.sweep_function(start..end, &bytes)).flatten();
        // Where a long gap has been cut, it may start in the middle of an instruction.
        let is_in_step = is_function || number == 0 || self.pieces[number - 1].is_function;
        swept.unwrap_or_else(|| self.try_every_byte(start..end, &bytes, is_in_step))
    }

    /// Gives `None` unless it decodes cleanly.
    fn sweep_function(&mut self, range: Range<u64>, bytes: &[u8]) -> Option<Findings> {
        let mut decoder = decoder(&bytes[..index(range.end - range.start)], range.start);
        let (mut findings, mut instruction) = (Findings::default(), Instruction::default());
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            if instruction.is_invalid() {
                return None;
            }
            self.mark_start(instruction.ip());
            match self.kinds.of(&instruction) {
                Kind::Plain | Kind::End => {}
                kind => findings.add(&instruction, kind),
            }
        }
        Some(findings)
    }

    fn try_every_byte(&mut self, range: Range<u64>, bytes: &[u8], is_in_step: bool) -> Findings {
        let (mut findings, mut operands) = (Findings::default(), Vec::new());
        let swept = is_in_step.then(|| decode_all(&range, bytes)).flatten();
        if let Some(instructions) = &swept {
            let len: usize = instructions.iter().map(|it| it.0.len()).sum();
            let is_filled = len as u64 == range.end - range.start;
            if is_filled
                && instructions.iter().all(|it| matches!(it.0.mnemonic(), M::Nop | M::Int3))
            {
                instructions.iter().for_each(|it| self.mark_start(it.0.ip()));
                return findings;
            }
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
            let number = self.piece_at(next);
            if self.pieces[number].start == next {
                return true;
            }
            if self.pieces[number].progress == Progress::Unread {
                self.sweep(number, read);
                continue;
            }
            let mut bytes = [0; LONGEST_INSTRUCTION];
            read(next, &mut bytes);
            let instruction = decoder(&bytes, next).decode();
            match self.kinds.of(&instruction) {
                Kind::End => return true,
                Kind::Plain => next = instruction.next_ip(),
                _ => return false,
            }
        }
        false
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuLevel;

    const START: u64 = 0x1_0000;
    /// `mov eax, 0x90c3a20f`, in which `cpuid` and `ret` are hidden.
    const HIDING: [u8; 5] = [0xb8, 0x0f, 0xa2, 0xc3, 0x90];

    /// The hazards of two pages of `int3`, with these bytes at these offsets. Each is a function if it says so.
    fn hazards(parts: &[(u64, &[u8], bool)]) -> Vec<Hazard> {
        let (mut file, range) = (vec![0xcc; 3 * index(PAGE)], START..START + 2 * PAGE);
        let mut functions = Vec::new();
        for &(offset, bytes, is_function) in parts {
            file[index(offset)..][..bytes.len()].copy_from_slice(bytes);
            let start = START + offset;
            functions.extend(is_function.then_some(start..start + bytes.len() as u64));
        }
        let cpu = VirtualCpu::new(CpuLevel::V2);
        let mut survey = Survey::new(&cpu, range.clone(), range.clone(), functions);
        let read = &mut |at: u64, bytes: &mut [u8]| {
            bytes.copy_from_slice(&file[index(at - START)..][..bytes.len()]);
        };
        survey.examine(range, read).into_iter().map(|(_, hazard)| hazard).collect()
    }

    #[test]
    fn an_instruction_counts_for_the_page_of_its_first_byte() {
        for (bytes, hazard) in [
            (&[0x0f, 0xa2][..], Hazard::Special),   // cpuid
            (&[0xc5, 0xf8, 0x77], Hazard::Special), // vzeroupper, which this level lacks
            (&[0x66, 0x0f, 0x05], Hazard::Special), // syscall, with a prefix
            (&[0x0f, 0x31], Hazard::Timestamp),
            (&[0x0f, 0x05, 0x0f, 0x0b, 0xf4], Hazard::None), // syscall, ud2 and hlt
        ] {
            assert_eq!(hazards(&[(PAGE - 1, bytes, true)]), [hazard, Hazard::None], "{bytes:x?}");
        }
    }

    #[test]
    fn a_hidden_instruction_is_dismissed_only_by_a_clean_sweep() {
        assert_eq!(hazards(&[(16, &HIDING, true)])[0], Hazard::None);
        assert_eq!(hazards(&[(16, &HIDING, false)])[0], Hazard::Special);
        assert_eq!(hazards(&[(16, &HIDING[..4], true)])[0], Hazard::Special);
    }

    #[test]
    fn padding_with_zeros_does_not_make_a_hazard_of_a_distance() {
        let load = [0x48, 0x8b, 0x05, 0xca, 0x01, 0, 0, 0xc3]; // mov rax, [rip + 0x1ca]; ret
        let (padded, end) = ([&load[..], &[0; 3], &load, &[0; 2001]].concat(), 2020);
        assert_eq!(hazards(&[(0, &padded, false), (end, &[0xc3], true)])[0], Hazard::None);
        let hidden = [&HIDING[..], &padded[5..]].concat();
        assert_eq!(hazards(&[(0, &hidden, false), (end, &[0xc3], true)])[0], Hazard::Special);
    }

    #[test]
    fn a_branch_that_is_hidden_in_clean_code_counts_only_if_another_leads_to_it() {
        let hiding = [0xb8, 0xeb, 0x2e, 0x90, 0x90, 0xc3]; // mov eax, with `jmp 65` in it; ret
        let (code, target) = ((16, &hiding[..], false), (64, &HIDING[..], true));
        let (before, after) = ((15, &[0xc3][..], true), (22, &[0xc3][..], true));
        assert_eq!(hazards(&[before, code, after, target])[0], Hazard::None);
        let jump = (14, &[0xeb, 1][..], true);
        assert_eq!(hazards(&[jump, code, after, target])[0], Hazard::Special);
    }

    #[test]
    fn code_with_no_unwind_table_may_skip_into_a_function() {
        let skip = [0x3c]; // cmp al, with the next byte
        assert_eq!(hazards(&[(15, &skip, false), (16, &HIDING, true)])[0], Hazard::Special);
    }

    #[test]
    fn a_branch_off_the_sweep_is_a_hazard_unless_it_only_skips_a_prefix() {
        let jump = |to: u64| {
            let distance = u32::try_from(to - 21).unwrap().to_le_bytes();
            [&[0xe9][..], &distance].concat()
        };
        let locked = [0xf0, 0xff, 0x00, 0xc3]; // lock inc dword [rax]; ret
        for (target, offset, hazard) in [
            (&HIDING[..], 0, Hazard::None),
            (&HIDING[..], 1, Hazard::Special),
            (&locked[..], 1, Hazard::None),
        ] {
            let parts = [(16, &jump(PAGE + 64 + offset)[..], true), (PAGE + 64, target, true)];
            assert_eq!(hazards(&parts), [hazard, Hazard::None]);
        }
    }
}
