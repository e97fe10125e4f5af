use hindsight_abi::Slot;
use hindsight_abi::layout::{COLD, HOT, NEAR};
use iced_x86::{Code, Instruction, Mnemonic as M, Register};

use super::early_tick::Rerun;
use super::{BlockTranslator, Probe, Request, analyse};
use crate::cpu::{CpuLevel, VirtualCpu};
use crate::exit::{ExitKind, Mode};
use crate::listing::{decode, listing};
use crate::output::Output;

const RIP: u64 = 0x40_0000;

const MOV: &[u8] = &[0x48, 0x89, 0xd8]; // mov rax, rbx
const LOAD: &[u8] = &[0x48, 0x8b, 0x03]; // mov rax, [rbx]
const STORE: &[u8] = &[0x64, 0x48, 0x89, 0x03]; // mov fs:[rbx], rax
const WIDE_STORE: &[u8] = &[0x0f, 0x11, 0x03]; // movups [rbx], xmm0
const COMPARE: &[u8] = &[0x48, 0x39, 0xd8]; // cmp rax, rbx
const COMPARE_MEMORY: &[u8] = &[0x48, 0x39, 0x03]; // cmp [rbx], rax
const INC: &[u8] = &[0xff, 0xc0]; // inc eax
const FREE_STACK: &[u8] = &[0x48, 0x83, 0xc4, 0x18]; // add rsp, 24
const POP: &[u8] = &[0x5b]; // pop rbx
const POP_RCX: &[u8] = &[0x59];
const JNE_FORWARD: &[u8] = &[0x75, 0x40];
const JNE_BACK: &[u8] = &[0x75, 0xc0];
const LOOP_BACK: &[u8] = &[0xe2, 0xc0];
const JMP_R12: &[u8] = &[0x41, 0xff, 0xe4];
const RET: &[u8] = &[0xc3];
const SYSCALL: &[u8] = &[0x0f, 0x05];
const SITE: &[u8] = &[0x4f, 0x0f, 0x1f, 0x84, 0xa5, 0x40, 0, 0, 0];

/// Calls `then` with a request for these instructions, with no instrumentation.
fn with_request<T>(instructions: &[&[u8]], then: impl FnOnce(Request<'_>) -> T) -> T {
    then(Request {
        relay: crate::Relay::Off,
        mode: Mode::Normal,
        rip: RIP,
        bytes: &instructions.concat(),
        volatile: false,
        counts_runs: false,
        cpu: &VirtualCpu::new(CpuLevel::V2),
        assertions: true,
        stops_at: &|_| false,
        checks: &[],
        anchor: None,
        most_instructions: usize::MAX,
        is_step: false,
        logs_stores: false,
        probe: Probe::None,
        tracing: &|_| crate::Tracing::default(),
        is_library: false,
    })
}

/// Gives the output, and the number of guest instructions in it.
fn translate(instructions: &[&[u8]], change: impl FnOnce(&mut Request<'_>)) -> (Output, u32) {
    let mut out = Output::default();
    out.restart(HOT.start, COLD.start, 0);
    let extent = with_request(instructions, |mut request| {
        change(&mut request);
        BlockTranslator::new().translate(&request, &mut out)
    });
    (out, extent.map_or(0, |extent| extent.instructions))
}

fn mnemonics(out: &Output) -> Vec<M> {
    decode(&out.hot).iter().map(Instruction::mnemonic).collect()
}

#[test]
fn a_block_goes_through_forward_branches_and_ends_at_a_tick_or_an_exit() {
    let count = |instructions: &[&[u8]]| translate(instructions, |_| {}).1;
    assert_eq!(count(&[MOV, JNE_FORWARD, MOV, JNE_BACK, MOV]), 4);
    assert_eq!(count(&[MOV, SYSCALL, MOV]), 2);
    assert_eq!(count(&[MOV, &MOV[..2]]), 1);
    assert_eq!(count(&[&MOV[..2]]), 0);
    assert_eq!(translate(&[MOV, JNE_FORWARD, MOV], |it| it.is_step = true).1, 2);
    assert_eq!(translate(&[MOV, MOV, MOV], |it| it.stops_at = &|rip| rip != RIP + 3).1, 2);
}

#[test]
fn plain_instructions_are_copied_and_share_a_recovery_point() {
    let (out, _) = translate(&[MOV, LOAD, STORE, SYSCALL], |_| {});
    assert!(out.hot.code().starts_with(&[MOV, LOAD, STORE].concat()));
    assert_eq!(out.points.len(), 1);
    let exits: Vec<_> = out.exits.iter().map(|exit| (exit.rip, exit.kind)).collect();
    assert_eq!(exits, [(RIP + 10, ExitKind::Syscall { len: 2 })]);
}

#[test]
fn a_rip_relative_operand_keeps_its_address_from_near_and_far() {
    const LOAD_NEXT: &[u8] = &[0x48, 0x8b, 0x05, 0, 0, 0, 0]; // mov rax, [rip]
    let at = |rip| listing(&translate(&[LOAD_NEXT], |it| it.rip = rip).0.hot);
    assert_eq!(at(NEAR.start)[0], format!("mov rax, qword [{:#x}]", NEAR.start + 7));
    assert_eq!(at(RIP)[0], "mov rax, qword [0x400007]");
    let slot = format!("qword [{:#x}]", Slot::SpilledOther.address());
    let (spill, restore) = (format!("mov {slot}, rsi"), format!("mov rsi, {slot}"));
    let expected = [&spill, "mov rsi, 0x100000007", "mov rax, qword [rsi]", &restore];
    assert_eq!(at(1 << 32)[..4], expected);
}

#[test]
fn a_return_address_is_pushed_by_one_instruction() {
    const CALL_NEXT: &[u8] = &[0xe8, 0, 0, 0, 0];
    assert_eq!(listing(&translate(&[CALL_NEXT], |_| {}).0.hot)[0], "push 0x400005");
    let (out, _) = translate(&[CALL_NEXT], |it| it.rip = NEAR.start);
    let push = decode(&out.hot)[0];
    assert_eq!((push.code(), push.ip_rel_memory_address()), (Code::Push_rm64, out.hot.here() - 8));
    assert!(out.hot.code().ends_with(&(NEAR.start + 5).to_le_bytes()));
}

#[test]
fn only_a_branch_that_could_move_backward_ticks() {
    let (forward, _) = translate(&[COMPARE, JNE_FORWARD], |_| {});
    assert_eq!(mnemonics(&forward), [M::Cmp, M::Jne, M::Jmp]);
    let (backward, _) = translate(&[COMPARE, JNE_BACK], |_| {});
    assert_eq!(mnemonics(&backward), [M::Dec, M::Je, M::Cmp, M::Jne, M::Jmp]);
    assert_eq!((backward.exits[0].rip, backward.exits[0].kind), (RIP + 3, ExitKind::TicksSpent));
    let targets: Vec<u64> = backward.links.iter().map(|&(_, _, rip)| rip).collect();
    assert_eq!(targets, [RIP + 5 - 0x40, RIP + 5]);
}

#[test]
fn a_fault_after_an_early_charge_gives_the_tick_back() {
    let (out, _) = translate(&[LOAD, COMPARE, LOAD, JNE_BACK], |_| {});
    let points: Vec<_> =
        out.points.iter().map(|it| (it.recovery.rip, it.recovery.ticked)).collect();
    assert_eq!(points, [(RIP, false), (RIP + 3, true)]);
}

/// Where the tick is charged, whether the setter runs again, and where the return address lies.
fn early_tick(instructions: &[&[u8]], probe: Probe) -> Option<(usize, Rerun, Option<i32>)> {
    with_request(instructions, |request| {
        let request = Request { probe, ..request };
        let BlockTranslator { mut block, mut info, .. } = BlockTranslator::new();
        block.decode(&request, &mut info);
        let found = analyse::analyse(&request, &block.ops, &mut info).early_tick?;
        Some((found.before, found.rerun, found.return_address_offset))
    })
}

#[test]
fn a_tick_is_charged_early_only_where_the_flags_are_dead() {
    let find = |instructions: &[&[u8]]| early_tick(instructions, Probe::None);
    assert_eq!(find(&[MOV, JNE_BACK]), None);
    assert_eq!(find(&[INC, COMPARE, LOAD, JNE_BACK]), Some((1, Rerun::No, None)));
    assert_eq!(find(&[COMPARE_MEMORY, JNE_BACK]), Some((0, Rerun::BeforeCharge, None)));
    assert_eq!(find(&[COMPARE, JNE_FORWARD, JNE_BACK]), Some((2, Rerun::AfterCharge, None)));
    assert_eq!(find(&[INC, JNE_FORWARD, JNE_BACK]), None);
    assert_eq!(early_tick(&[COMPARE, LOAD, JNE_BACK], Probe::Accesses), None);
}

#[test]
fn a_return_is_looked_up_early_only_if_its_address_stays_put() {
    let offset = |instructions: &[&[u8]]| early_tick(instructions, Probe::None).unwrap().2;
    assert_eq!(offset(&[FREE_STACK, POP, LOAD, RET]), Some(32));
    assert_eq!(offset(&[FREE_STACK, STORE, RET]), None);
    assert_eq!(offset(&[FREE_STACK, POP_RCX, RET]), None);
    assert_eq!(offset(&[INC, RET]), None);
}

#[test]
fn instrumentation_leaves_the_flags_and_the_stack_alone() {
    let changes: [fn(&mut Request<'_>); 6] = [
        |_| {},
        |it| (it.volatile, it.counts_runs) = (true, true),
        |it| (it.probe, it.checks) = (Probe::Accesses, &[0]),
        |it| (it.is_step, it.assertions) = (true, false),
        |it| (it.mode, it.logs_stores) = (Mode::Body, true),
        |it| (it.mode, it.probe) = (Mode::Body, Probe::BodyLoads),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        for branch in [JNE_BACK, LOOP_BACK, JMP_R12] {
            let (out, count) = translate(&[LOAD, STORE, SITE, WIDE_STORE, branch], change);
            assert_eq!(count, 5);
            for instruction in decode(&out.hot) {
                let is_harmless = !instruction.is_invalid()
                    && instruction.rflags_modified() == 0
                    && !instruction.is_stack_instruction()
                    && (instruction.memory_base() != Register::RSP
                        || instruction.mnemonic() == M::Lea);
                assert!(is_harmless, "{number}: {:#?}", listing(&out.hot));
            }
        }
    }
}

#[test]
fn volatile_code_is_validated_again_after_each_store() {
    let (out, _) = translate(&[LOAD, STORE, MOV, SYSCALL], |it| it.volatile = true);
    let stale = out.exits.iter().filter(|exit| exit.kind == ExitKind::Stale);
    assert_eq!(stale.map(|exit| exit.rip).collect::<Vec<_>>(), [RIP, RIP + 7]);
}

#[test]
fn a_store_that_cannot_be_logged_in_line_leaves_the_cache_first() {
    const REP_STOSB: &[u8] = &[0xf3, 0xaa];
    let body = |it: &mut Request<'_>| (it.mode, it.logs_stores) = (Mode::Body, true);
    let (out, _) = translate(&[MOV, REP_STOSB, MOV], body);
    assert_eq!((out.exits[0].rip, out.exits[0].kind), (RIP + 3, ExitKind::Unlogged));
    assert!(!mnemonics(&out).contains(&M::Stosb));
}
