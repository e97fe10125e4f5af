//! Translation is invisible: generated code gives the same registers, flags, memory and signals
//! natively, recorded and replayed, on each platform.
//!
//! The seeds are fixed. `HINDSIGHT_TEST_SEEDS=100..200` runs each test with those seeds instead.

pub mod addresses;
pub mod flow;
pub mod generator;
pub mod instructions;
pub mod opcodes;
pub mod program;
pub mod replays;
pub mod state;

use std::ops::Range;

use crate::harness::platforms;
use generator::Generator;
use hindsight_vmm::{CpuLevel, FailureKind};
use iced_x86::{Code, Register};
use program::{Alarm, Batch, Mapping, Options, driver};
use rand::RngCore;
use replays::Session;
use state::{LOW_PAGE, MEMORY, NOT_CANONICAL, PAGE, Place, RAX, RIP, Report, SIGNAL};

const SIGILL: u64 = 4;

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("HINDSIGHT_TEST_SEEDS") else { return default };
    let range = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.expect("HINDSIGHT_TEST_SEEDS is FIRST..END")
}

fn sequences(options: Options, count: usize) -> Batch {
    let codes = opcodes::comparable(&options.cpu());
    Batch::generate(options, &codes, count, |generator, _| generator.sequence(8, 0))
}

/// One case for each `together` of the opcodes.
fn sweep(options: Options, codes: &[Code], together: usize) -> Batch {
    let chunks: Vec<_> = codes.chunks(together).collect();
    let filler = opcodes::comparable(&options.cpu());
    Batch::generate(options, &filler, chunks.len(), |generator, number| {
        for &code in chunks[number] {
            assert!(generator.instruction(code), "no operands for {code:?}");
        }
    })
}

#[test]
fn sequences_run_as_they_do_natively() {
    let driver = driver();
    for seed in seeds(0..6) {
        let batch = sequences(Options::new(seed), 100);
        let native = batch.check_against_native(&driver);
        assert!(batch.completed(&native) > 25, "too many cases end early to test much");
    }
}

#[test]
fn every_opcode_of_the_host_runs_as_it_does_natively() {
    let driver = driver();
    for seed in seeds(3..4) {
        let options = Options { level: CpuLevel::Host, fault_rarity: 400, ..Options::new(seed) };
        sweep(options, &opcodes::comparable(&options.cpu()), 8).check_against_native(&driver);
    }
}

#[test]
fn faults_are_exact() {
    let driver = driver();
    for seed in seeds(6..10) {
        let level =
            [CpuLevel::Host, CpuLevel::V2, CpuLevel::V3][usize::try_from(seed / 4 % 3).unwrap()];
        let batch = sequences(Options { level, fault_rarity: 2, ..Options::new(seed) }, 120);
        let native = batch.check_against_native(&driver);
        assert!(batch.completed(&native) < 60, "too few cases fault to test much");
    }
}

/// An address for each way in which an access can fail.
fn bad_addresses(place: Place) -> [u64; 8] {
    const UPPER_HALF: u64 = 0xffff_9000_0000_0000;
    let home = place.home_page();
    let (misaligned, read_only, unmapped) = (home + 4, home + PAGE, home + 8 * PAGE);
    let wild = [home | NOT_CANONICAL, UPPER_HALF, UPPER_HALF + 4, 0];
    [wild, [misaligned, read_only, unmapped, unmapped + 4]].as_flattened().try_into().unwrap()
}

/// One case for each opcode and the address that goes with it.
fn aimed(options: Options, cases: &[(Code, u64)]) -> Batch {
    Batch::generate(options, &[], cases.len(), |generator, number| {
        let (code, target) = cases[number];
        generator.only_target = Some(target);
        assert!(generator.instruction(code), "no operands for {code:?}");
    })
}

/// Eight seeds in a row give every opcode every address.
#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn every_opcode_faults_at_a_bad_address_as_it_does_natively() {
    let driver = driver();
    for seed in seeds(0..1) {
        let options = Options { level: CpuLevel::Host, ..Options::new(seed) };
        let mut codes = opcodes::comparable(&options.cpu());
        codes.retain(|&code| opcodes::can_name_memory(code));
        let addresses = bad_addresses(options.place).into_iter().cycle();
        let turn = usize::try_from(seed % 8).unwrap();
        let cases: Vec<_> = codes.into_iter().zip(addresses.skip(turn)).collect();
        aimed(options, &cases).check_against_native(&driver);
    }
}

/// Software KVM runs its emulator on an instruction that the processor has refused.
#[test]
fn moves_that_kvm_can_emulate_fault_as_they_do_natively() {
    let driver = driver();
    for seed in seeds(0..1) {
        let options = Options { level: CpuLevel::Host, ..Options::new(seed) };
        let mut codes = opcodes::comparable(&options.cpu());
        codes.retain(|&code| opcodes::can_name_memory(code) && opcodes::is_plain_move(code));
        let addresses = bad_addresses(options.place);
        let with_each = |code| addresses.map(|address| (code, address));
        let cases: Vec<_> = codes.into_iter().flat_map(with_each).collect();
        aimed(options, &cases).check_against_native(&driver);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_trap_flag_shows_the_native_state_after_every_instruction() {
    let driver = driver();
    for seed in seeds(10..12) {
        let batch = sequences(Options { traced: true, ..Options::new(seed) }, 25);
        let native = batch.check_against_native(&driver);
        assert!(Report::parse_all(&native.stdout_bytes).len() > 5 * batch.cases.len());
    }
}

#[test]
fn signals_at_any_instruction_change_nothing() {
    let driver = driver();
    for seed in seeds(12..14) {
        let options = Options { alarm: Alarm::Interrupts, fault_rarity: 400, ..Options::new(seed) };
        // Code that rewrites itself is translated again on each turn.
        let most_turns = if options.mapping == Mapping::ReadOnly { 300_000 } else { 100 };
        // A signal zeroes the empty x87 registers, and MMX code can see those.
        let mut codes = opcodes::comparable(&options.cpu());
        codes.retain(|&code| !opcodes::uses_x87_registers(code));
        let options = Options { most_turns, ..options };
        Batch::generate(options, &codes, 40, |generator, _| generator.sequence(8, 0))
            .check_against_native(&driver);
    }
}

/// Each sequence is first the body of an assertion, and then runs for real from the same state.
#[test]
fn a_sequence_in_an_assertion_leaves_no_trace() {
    let driver = driver();
    for seed in seeds(14..18) {
        let level = if seed % 2 == 0 { CpuLevel::Host } else { CpuLevel::V3 };
        let options = Options { level, ..Options::new(seed) };
        let codes = opcodes::comparable(&options.cpu());
        let batch = Batch::generate(options, &codes, 80, |generator, _| {
            generator.bytes(&[0x4f, 0x0f, 0x1f, 0x84, 0xa5, 0, 0, 0, 0]);
            generator.sequence(8, 0);
            generator.bytes(&[0x4f, 0x0f, 0x1f, 0x84, 0xa6, 0, 0, 0, 0]);
        });
        let recording = batch.program(&driver).record(platforms()[0]);
        let states = batch.final_states(&recording.outcome);
        for platform in platforms() {
            let (evaluated, failures) = Session::open(&recording, platform).finish(&batch);
            assert_eq!(evaluated, batch.cases.len() as u64);
            for (number, (case, state)) in batch.cases.iter().zip(&states).enumerate() {
                let failure = failures.iter().find(|failure| failure.site.0 == case.code.start);
                let expected = (state[RIP] != case.code.end).then_some(FailureKind::Crashed);
                let message = failure.map(|failure| String::from_utf8_lossy(&failure.message));
                let kind = failure.map(|failure| failure.kind);
                assert_eq!(kind, expected, "{message:?} in {}", batch.describe(number));
            }
        }
    }
}

#[test]
fn stepping_counts_the_ticks_of_the_definition() {
    let driver = driver();
    for seed in seeds(18..20) {
        let batch = sequences(Options { fault_rarity: 12, ..Options::new(seed) }, 40);
        let recording = batch.program(&driver).record(platforms()[0]);
        batch.final_states(&recording.outcome);
        for platform in platforms() {
            let mut session = Session::open(&recording, platform);
            let ticks: u64 =
                (0..batch.cases.len()).map(|case| session.step_through(&batch, case)).sum();
            assert!(ticks > 10, "too few branches ran to test much");
            session.finish(&batch);
        }
    }
}

/// Puts each opcode twice between other instructions, which make and use the state that it shows.
fn among_others(options: Options, traps: &[Code]) -> Batch {
    let codes = opcodes::comparable(&options.cpu());
    Batch::generate(options, &codes, 2 * traps.len(), |generator, number| {
        generator.sequence(2, 0);
        assert!(
            generator.instruction(traps[number / 2]),
            "no operands for {:?}",
            traps[number / 2]
        );
        generator.any_instruction();
    })
}

#[test]
fn instructions_that_would_show_the_host_give_the_same_on_every_platform() {
    let driver = driver();
    for seed in seeds(20..22) {
        let level = if seed % 2 == 0 { CpuLevel::Host } else { CpuLevel::V3 };
        let batch =
            among_others(Options { level, ..Options::new(seed) }, &opcodes::constant_traps());
        let recordings = batch.record(&driver);
        let names = platforms();
        for (name, recording) in names.iter().zip(&recordings).skip(1) {
            batch.compare((names[0], &recordings[0].outcome), (name, &recording.outcome));
        }
    }
}

#[test]
fn clocks_and_random_numbers_replay() {
    let driver = driver();
    for seed in seeds(22..23) {
        among_others(Options::new(seed), &opcodes::external_traps().repeat(3)).record(&driver);
    }
}

/// Runs each piece of code as a case, with `rbx` at the first page of data.
fn run_literally(place: Place, pieces: &[&[u8]], check: impl Fn(&Batch, &[Vec<u64>])) {
    let options = Options { place, ..Options::new(0) };
    let batch = Batch::generate(options, &[], pieces.len(), |generator: &mut Generator, number| {
        generator.set(Register::RBX, place.home_page());
        generator.bytes(pieces[number]);
    });
    for recording in batch.record(&driver()) {
        check(&batch, &batch.final_states(&recording.outcome));
    }
}

#[test]
fn saved_x87_state_holds_no_pointers() {
    // fninit; fld dword [rbx]; then fnstenv, fnsave or fxsave64 to [rbx]
    let saves: [&[u8]; 3] = [
        &[0xdb, 0xe3, 0xd9, 0x03, 0xd9, 0x33],
        &[0xdb, 0xe3, 0xd9, 0x03, 0xdd, 0x33],
        &[0xdb, 0xe3, 0xd9, 0x03, 0x48, 0x0f, 0xae, 0x03],
    ];
    run_literally(Place::Near, &saves, |_, states| {
        for (state, pointers) in states.iter().zip([12..26, 12..26, 6..24]) {
            let saved: Vec<u8> =
                state[MEMORY..][..4].iter().flat_map(|w| w.to_le_bytes()).collect();
            assert_eq!(saved[..2], [0x7f, 3], "the control word");
            assert!(saved[pointers].iter().all(|&byte| byte == 0), "{saved:x?}");
        }
    });
}

#[test]
fn a_comparison_before_a_return_sees_its_own_registers() {
    // mov rcx, rbx; mov byte [rbx], 7; xor eax, eax; jmp over
    // f: COMPARISON; je (never); setne al; ret; over: call f; call f
    let piece = |comparison: [u8; 3]| {
        let calls = [0xe8, 0xf2, 0xff, 0xff, 0xff, 0xe8, 0xed, 0xff, 0xff, 0xff];
        let start = [0x48, 0x89, 0xd9, 0xc6, 0x03, 7, 0x31, 0xc0, 0xeb, 9];
        [&start[..], &comparison, &[0x74, 3, 0x0f, 0x95, 0xc0, 0xc3], &calls].concat()
    };
    // test rcx, rcx, and cmp byte [rcx], 0
    let pieces = [piece([0x48, 0x85, 0xc9]), piece([0x80, 0x39, 0])];
    run_literally(Place::Near, &[&pieces[0], &pieces[1]], |batch, states| {
        for (case, state) in batch.cases.iter().zip(states) {
            assert_eq!([state[RIP], state[RAX]], [case.code.end, 1]);
        }
    });
}

#[test]
fn far_jumps_and_calls_reach_their_targets() {
    // lea rax, [the end]; mov [rbx], eax; mov word [rbx + 4], 0x33; jmp or call far [rbx]; int3
    let far = |modrm| {
        let lea = [0x48, 0x8d, 0x05, 11, 0, 0, 0];
        [&lea[..], &[0x89, 0x03, 0x66, 0xc7, 0x43, 4, 0x33, 0, 0xff, modrm, 0xcc]].concat()
    };
    run_literally(Place::Low, &[&far(0x2b), &far(0x1b)], |batch, states| {
        for (case, state) in batch.cases.iter().zip(states) {
            assert_eq!([state[RIP], state[RAX]], [case.code.end; 2]);
        }
    });
}

#[test]
fn branches_with_a_16_bit_operand_are_illegal() {
    let branches: [&[u8]; 9] = [
        &[0x66, 0xeb, 0],
        &[0x66, 0xe9, 0, 0],
        &[0x66, 0xe8, 0, 0],
        &[0x66, 0x74, 0],
        &[0x66, 0x0f, 0x85, 0, 0],
        &[0x66, 0xe2, 0],
        &[0x66, 0xff, 0xe0],
        &[0x66, 0xff, 0x13],
        &[0x66, 0xc3],
    ];
    run_literally(Place::Far, &branches, |batch, states| {
        for ((case, state), bytes) in batch.cases.iter().zip(states).zip(branches) {
            let branch = case.code.end - bytes.len() as u64;
            assert_eq!([state[SIGNAL], state[RIP]], [SIGILL, branch], "{bytes:x?}");
        }
    });
}

#[test]
fn instructions_outside_the_virtual_cpu_are_illegal() {
    for level in [CpuLevel::V2, CpuLevel::V3] {
        let options = Options { level, ..Options::new(0) };
        let codes = opcodes::withheld(&options.cpu());
        let batch = Batch::generate(options, &[], 100, |generator, _| {
            loop {
                let code = generator.pick(&codes);
                if generator.instruction(code) {
                    break;
                }
            }
        });
        for recording in batch.record(&driver()) {
            for (number, state) in batch.final_states(&recording.outcome).iter().enumerate() {
                let refused = state[SIGNAL] == SIGILL && state[RIP] < batch.cases[number].code.end;
                assert!(refused, "{}", batch.describe(number));
            }
        }
    }
}

#[test]
fn random_bytes_are_recorded_and_replayed() {
    let driver = driver();
    for seed in seeds(24..27) {
        let level = if seed % 2 == 0 { CpuLevel::Host } else { CpuLevel::V3 };
        let options = Options { level, alarm: Alarm::EndsCase, ..Options::new(seed) };
        let batch = Batch::generate(options, &[], 200, |generator, _| {
            // Most registers point at data, or few instructions would get past their operands.
            for _ in 0..24 {
                let (register, offset) = (generator.free_register(), generator.below(0x800));
                generator.set(register, LOW_PAGE + offset);
            }
            let mut bytes = [0; 48];
            generator.random.fill_bytes(&mut bytes);
            // A system call with random arguments would act on the host.
            for at in 1..bytes.len() {
                if bytes[at - 1..=at] == [0x0f, 0x05] {
                    bytes[at] = 0x1f;
                }
            }
            generator.bytes(&bytes);
        });
        batch.record(&driver);
    }
}
