//! A batch of generated cases, as input for `driver.c`, and the comparison of two runs of it.

use std::fmt::Write;
use std::ops::Range;

use hindsight_vmm::{CpuLevel, VirtualCpu};
use iced_x86::{Code, Decoder, FastFormatter};

use super::flow::LAST_BYTES;
use super::generator::Generator;
use super::state::{self, ADDRESS, CODE_LEN, Place, RIP, Report, SIGNAL, TRAP, TRAP_FLAG};
use crate::harness::{Build, Outcome, Program, Recording, checkout, platforms};

/// The most cases that a mismatch describes.
const MOST_DESCRIBED: usize = 6;
const PAGE_FAULT: u64 = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    ReadOnly,
    Writable,
    /// Executable at one address and writable at another.
    Aliased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Never,
    /// Signals arrive anywhere, and the case goes on.
    Interrupts,
    /// A case that takes long is ended.
    EndsCase,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub seed: u64,
    pub place: Place,
    pub mapping: Mapping,
    pub level: CpuLevel,
    pub alarm: Alarm,
    /// Cases start with the trap flag set.
    pub traced: bool,
    /// One address in this many is at an edge.
    pub fault_rarity: u32,
    pub most_turns: u64,
}

impl Options {
    /// Twelve seeds in a row have every place with every mapping.
    pub fn new(seed: u64) -> Self {
        let turn = usize::try_from(seed % 12).unwrap();
        Self {
            seed,
            place: Place::ALL[turn % 4],
            mapping: [Mapping::ReadOnly, Mapping::Writable, Mapping::Aliased][turn % 3],
            level: CpuLevel::V3,
            alarm: Alarm::Never,
            traced: false,
            fault_rarity: 30,
            most_turns: 5,
        }
    }

    pub fn cpu(&self) -> VirtualCpu {
        VirtualCpu::new(self.level)
    }
}

pub struct Case {
    /// It ends with a `ud2` at `code.end`.
    pub code: Range<u64>,
    pub initial: Vec<u64>,
}

pub struct Batch {
    pub options: Options,
    pub cases: Vec<Case>,
    code: Vec<u8>,
}

impl Batch {
    /// `write` makes the code of one case, and is given its number.
    pub fn generate(
        options: Options,
        codes: &[Code],
        count: usize,
        mut write: impl FnMut(&mut Generator, usize),
    ) -> Self {
        let (mut generator, xcr0) = (Generator::new(options, codes), options.cpu().xcr0());
        generator.twins();
        let flags = if options.traced { TRAP_FLAG } else { 0 };
        let cases = (0..count).map(|number| {
            let start = generator.here();
            generator.stack_is_lost = false;
            write(&mut generator, number);
            let code = start..generator.here();
            generator.bytes(&[0x0f, 0x0b]);
            let initial = state::initial(&mut generator.random, options.place, start, flags, xcr0);
            Case { code, initial }
        });
        let (cases, mut code) = (cases.collect(), generator.code);
        let room = usize::try_from(CODE_LEN).unwrap() - LAST_BYTES.len();
        assert!(code.len() < room, "the cases do not fit");
        code.resize(room, 0);
        code.extend(LAST_BYTES);
        Self { options, cases, code }
    }

    pub fn program(&self, driver: &Program) -> Program {
        let Options { place, mapping, alarm, level, .. } = self.options;
        let micros = if alarm == Alarm::Interrupts { 300 } else { 100_000 };
        let (count, xcr0) = (self.cases.len() as u64, self.options.cpu().xcr0());
        let header = [count, mapping as u64, alarm as u64, micros, xcr0];
        let header =
            [&header[..], &[place.code(), CODE_LEN, place.alias()], &place.pages()].concat();
        let mut input: Vec<u8> = header.into_iter().flat_map(u64::to_le_bytes).collect();
        input.extend(&self.code);
        input
            .extend(self.cases.iter().flat_map(|case| &case.initial).flat_map(|w| w.to_le_bytes()));
        driver.clone().stdin(input).record_option(match level {
            CpuLevel::V2 => "--cpu=x86-64-v2",
            CpuLevel::V3 => "--cpu=x86-64-v3",
            CpuLevel::Host => "--cpu=host",
        })
    }

    /// Records it on each platform, and checks that each recording replays on each.
    pub fn record(&self, driver: &Program) -> Vec<Recording> {
        let program = self.program(driver);
        let record = |platform| {
            println!("{platform}: {:?}", self.options);
            let recording = program.record(platform);
            self.final_states(&recording.outcome);
            recording.check_replays();
            recording
        };
        platforms().into_iter().map(record).collect()
    }

    /// Checks that every report is the native one. Gives the native run.
    pub fn check_against_native(&self, driver: &Program) -> Outcome {
        let native = self.program(driver).native();
        self.final_states(&native);
        for (platform, recording) in platforms().into_iter().zip(self.record(driver)) {
            self.compare(("native", &native), (platform, &recording.outcome));
        }
        native
    }

    /// The state in which each case ended. Fails unless the run got through them all.
    pub fn final_states(&self, run: &Outcome) -> Vec<Vec<u64>> {
        let mut states: Vec<_> = self.cases.iter().map(|case| case.initial.clone()).collect();
        let reports = Report::parse_all(&run.stdout_bytes);
        reports.iter().for_each(|report| report.apply(&mut states[report.case]));
        if let Some(case) = states.iter().position(|state| state[SIGNAL] == 0) {
            panic!("{}\n{}\n{}", run.status, run.stderr, self.describe(case));
        }
        assert!(run.status.success(), "{}\n{}\n{:?}", run.status, run.stderr, self.options);
        states
    }

    /// How many cases reached their own end.
    pub fn completed(&self, run: &Outcome) -> usize {
        let states = self.final_states(run);
        self.cases.iter().zip(states).filter(|(case, state)| state[RIP] == case.code.end).count()
    }

    pub fn compare(&self, left: (&str, &Outcome), right: (&str, &Outcome)) {
        let reports = [left, right].map(|(_, run)| Report::parse_all(&run.stdout_bytes));
        let [left_cases, right_cases] =
            reports.each_ref().map(|r| r.chunk_by(|a, b| a.case == b.case));
        let differences: Vec<_> =
            left_cases.zip(right_cases).filter_map(|(a, b)| self.first_difference(a, b)).collect();
        assert!(
            differences.is_empty(),
            "{} cases differ, as {} against {}:\n\n{}",
            differences.len(),
            left.0,
            right.0,
            differences[..differences.len().min(MOST_DESCRIBED)].join("\n")
        );
    }

    fn first_difference(&self, left: &[Report], right: &[Report]) -> Option<String> {
        let case = left[0].case;
        let (mut ours, mut theirs) =
            (self.cases[case].initial.clone(), self.cases[case].initial.clone());
        for step in 0..left.len().max(right.len()) {
            let from = ours[RIP];
            left.get(step).inspect(|report| report.apply(&mut ours));
            right.get(step).inspect(|report| report.apply(&mut theirs));
            // A host with 57-bit addresses has page faults where the virtual CPU's are not canonical.
            if ours[ADDRESS].wrapping_add(1 << 47) >> 48 != 0 {
                return None;
            }
            // The vendors differ on how fs or gs with an offset that leads to the upper half faults.
            let prefix = self.instruction_at(ours[RIP]).segment_prefix();
            let is_based = matches!(prefix, iced_x86::Register::FS | iced_x86::Register::GS);
            if is_based
                && theirs[ADDRESS] >> 63 != 0
                && (ours[SIGNAL], ours[RIP]) == (theirs[SIGNAL], theirs[RIP])
            {
                return None;
            }
            // The x87 environment is accessed in pieces, in an order that is the processor's own.
            if theirs[ADDRESS] == ours[ADDRESS] & !0xfff && self.moves_x87_environment(ours[RIP]) {
                ours[ADDRESS] = theirs[ADDRESS];
            }
            // So are the elements of an operand that has an opmask.
            let has_opmask = self.instruction_at(ours[RIP]).op_mask() != iced_x86::Register::None;
            if has_opmask && theirs[ADDRESS] >> 12 == ours[ADDRESS] >> 12 {
                ours[ADDRESS] = theirs[ADDRESS];
            }
            // A store of one that faults leaves zeros for the pointers, whatever was there.
            for address in self.pointers_of_faulting_x87_store(&ours) {
                let Some(word) = self.options.place.word_at(address) else { continue };
                let byte = 0xff << (address % 8 * 8);
                if theirs[word] & byte == 0 {
                    ours[word] &= !byte;
                }
            }
            if ours != theirs || left.get(step).is_none() || right.get(step).is_none() {
                let mut text = self.describe(case);
                let (signal, rip) = (ours[SIGNAL], ours[RIP]);
                writeln!(text, "report {step}: from {from:#x}, signal {signal} at {rip:#x}")
                    .unwrap();
                let words = ours.iter().zip(&theirs).enumerate().filter(|(_, (a, b))| a != b);
                for (index, (a, b)) in words.take(12) {
                    writeln!(text, "  {}: {a:#x} against {b:#x}", self.options.place.name(index))
                        .unwrap();
                }
                return Some(text);
            }
        }
        None
    }

    fn moves_x87_environment(&self, rip: u64) -> bool {
        use iced_x86::MemorySize::{FpuEnv14, FpuEnv28, FpuState94, FpuState108};
        [FpuEnv14, FpuEnv28, FpuState94, FpuState108]
            .contains(&self.instruction_at(rip).memory_size())
    }

    /// The addresses of the pointers, if `state` is at a page fault of `fnstenv` or `fnsave`.
    fn pointers_of_faulting_x87_store(&self, state: &[u64]) -> Range<u64> {
        let instruction = self.instruction_at(state[RIP]);
        let offsets = match instruction.code() {
            _ if state[TRAP] != PAGE_FAULT => return 0..0,
            Code::Fnstenv_m28byte | Code::Fnsave_m108byte => 12..26,
            Code::Fnstenv_m14byte | Code::Fnsave_m94byte => 6..14,
            _ => return 0..0,
        };
        let value = |register, _, _| Some(state::register(state, register));
        let operand = instruction.virtual_address(0, 0, value).unwrap();
        operand.wrapping_add(offsets.start)..operand.wrapping_add(offsets.end)
    }

    fn instruction_at(&self, rip: u64) -> iced_x86::Instruction {
        let offset = usize::try_from(rip.wrapping_sub(self.options.place.code())).unwrap();
        Decoder::with_ip(64, self.code.get(offset..).unwrap_or_default(), rip, 0).decode()
    }

    /// The options, the case's number and its disassembly.
    pub fn describe(&self, case: usize) -> String {
        let Range { start, end } = self.cases[case].code;
        let offset = |address| usize::try_from(address - self.options.place.code()).unwrap();
        let mut text = format!("case {case} of {:?}\n", self.options);
        for instruction in Decoder::with_ip(64, &self.code[offset(start)..offset(end)], start, 0) {
            let bytes = &self.code[offset(instruction.ip())..offset(instruction.next_ip())];
            let bytes: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            write!(text, "  {:#x}  {bytes:24} ", instruction.ip()).unwrap();
            FastFormatter::new().format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}

/// It is linked far from any address that a case is likely to compute.
pub fn driver() -> Program {
    let freestanding = ["-ffreestanding", "-nostdlib", "-static", "-fPIE", "-fno-stack-protector"];
    let flags = ["-fno-strict-aliasing", "-mno-red-zone", "-Wl,-Ttext-segment=0x4a5b00000000"];
    Build::new(checkout("tests/translator/driver.c")).flags(freestanding).flags(flags).finish()
}
