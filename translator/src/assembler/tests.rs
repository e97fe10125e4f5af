use iced_x86::Register::{self, R9, R12, RAX, RCX, RDX, RSP};
use iced_x86::{Code, ConditionCode, Instruction};

use super::{Assembler, JMP_LEN, Mem, NOP5, Size};
use crate::listing::{decode, listing};

const ORIGIN: u64 = 0x1000;

fn assemble(write: impl FnOnce(&mut Assembler)) -> Assembler {
    let mut code = Assembler::default();
    code.restart(ORIGIN);
    write(&mut code);
    code
}

fn only_instruction(write: impl FnOnce(&mut Assembler)) -> Instruction {
    let decoded = decode(&assemble(write));
    assert_eq!(decoded.len(), 1, "{decoded:?}");
    decoded[0]
}

fn registers() -> impl Iterator<Item = Register> {
    Register::values().filter(|register| register.is_gpr64())
}

#[test]
fn each_instruction_is_what_its_name_says() {
    type Write = fn(&mut Assembler);
    const MEMORY: Mem = Mem::Base(RDX);
    let cases: &[(Write, &str)] = &[
        (|c| c.load(R9, MEMORY), "mov r9, qword [rdx]"),
        (|c| c.load16(R9, MEMORY), "mov r9w, word [rdx]"),
        (|c| c.load_zero_extended(RAX, Size::Byte, MEMORY), "movzx eax, byte [rdx]"),
        (|c| c.load_zero_extended(R9, Size::Word, MEMORY), "movzx r9d, word [rdx]"),
        (|c| c.load_zero_extended(RAX, Size::Dword, MEMORY), "mov eax, dword [rdx]"),
        (|c| c.load_zero_extended(RAX, Size::Qword, MEMORY), "mov rax, qword [rdx]"),
        (|c| c.store(MEMORY, R12), "mov qword [rdx], r12"),
        (|c| c.store_low(Size::Dword, MEMORY, RCX), "mov dword [rdx], ecx"),
        (|c| c.store_imm8(Mem::At(0x800), 0x81), "mov byte [0x800], 0x81"),
        (|c| c.store_imm32(Mem::At(0x2000), 0x1234), "mov dword [0x2000], 0x1234"),
        (|c| c.mov_imm(RCX, 0xffff_ffff), "mov ecx, 0xffffffff"),
        (|c| c.mov_imm(R9, 0x10), "mov r9d, 0x10"),
        (|c| c.mov_imm(R12, 1 << 32), "mov r12, 0x100000000"),
        (|c| c.mov16(RCX, RAX), "mov cx, ax"),
        (|c| c.mov16_rex(RCX, RAX), "mov cx, ax"),
        (|c| c.mov16_rex(R9, R12), "mov r9w, r12w"),
        (|c| c.movzx16(RCX, R9), "movzx ecx, r9w"),
        (|c| c.bswap(R9), "bswap r9"),
        (|c| c.lea(RSP, Mem::stack(0x10)), "lea rsp, [rsp+0x10]"),
        (|c| c.add(RCX, Mem::stack(0)), "add rcx, qword [rsp]"),
        (|c| c.dec(Size::Dword, MEMORY), "dec dword [rdx]"),
        (|c| c.dec(Size::Qword, MEMORY), "dec qword [rdx]"),
        (|c| c.rdfsbase(RCX), "rdfsbase rcx"),
        (|c| c.rdgsbase(R9), "rdgsbase r9"),
        (|c| c.push_imm(0x1234), "push 0x1234"),
        (|c| c.jmp_indirect(Mem::Times8(RCX, 0)), "jmp qword [rcx*8]"),
    ];
    for &(write, expected) in cases {
        assert_eq!(listing(&assemble(write)), [expected]);
    }
}

#[test]
fn every_register_serves_in_every_form_of_address() {
    let check = |memory, base, index, scale, displacement: i32| {
        for register in [RAX, R12] {
            let load = only_instruction(|code| code.load(register, memory));
            assert_eq!((load.code(), load.op0_register()), (Code::Mov_r64_rm64, register));
            let found = (load.memory_base(), load.memory_index(), load.memory_index_scale());
            assert_eq!(found, (base, index, scale), "{memory:?}");
            assert_eq!(load.memory_displacement64().cast_signed(), displacement.into());
        }
    };
    let displacements = [0, 1, -128, 127, 128, -129, i32::MIN, i32::MAX];
    for base in registers() {
        check(Mem::Base(base), base, Register::None, 1, 0);
        for by in displacements {
            check(Mem::Offset(base, by), base, Register::None, 1, by);
        }
        for index in registers().filter(|&index| index != RSP) {
            check(Mem::Sum(base, index), base, index, 1, 0);
            for by in displacements {
                check(Mem::SumOffset(base, index, by), base, index, 1, by);
                check(Mem::Times8(index, by), Register::None, index, 8, by);
            }
        }
    }
}

#[test]
fn branches_reach_backward_and_forward_on_every_condition() {
    for target in [0, ORIGIN, 0x7fff_0000] {
        let jump = only_instruction(|code| code.jmp(target));
        assert_eq!((jump.code(), jump.near_branch64()), (Code::Jmp_rel32_64, target));
        for condition in ConditionCode::values().filter(|&it| it != ConditionCode::None) {
            let branch = only_instruction(|code| code.jcc(condition, target));
            assert_eq!((branch.condition_code(), branch.near_branch64()), (condition, target));
        }
    }
}

#[test]
fn a_nop_can_take_the_place_of_a_jump() {
    let nop = only_instruction(|code| code.bytes(&NOP5));
    assert_eq!((nop.code(), nop.next_ip()), (Code::Nop_rm32, ORIGIN + JMP_LEN));
    assert_eq!(only_instruction(|code| code.jmp(0)).next_ip(), ORIGIN + JMP_LEN);
}

#[test]
fn each_kind_of_label_leads_to_where_it_is_bound() {
    let mut end = 0;
    let code = assemble(|code| {
        let labels = [
            code.jrcxz(),
            code.jmp_short(),
            code.copy_short_branch(&[0x67, 0xe2, 0x80]), // loop, on ecx
            code.lea_label(RCX),
            code.push_from_label(),
            code.store_label_offset(Mem::Base(RAX), 0x100),
        ];
        end = code.here();
        labels.into_iter().for_each(|label| code.bind(label));
    });
    let [jrcxz, jmp, r#loop, lea, push, store] = decode(&code)[..] else { panic!("too many") };
    assert_eq!([jrcxz, jmp, r#loop].map(|it| it.near_branch64()), [end; 3]);
    assert_eq!([jrcxz.code(), jmp.code()], [Code::Jrcxz_rel8_64, Code::Jmp_rel8_64]);
    assert_eq!([lea, push].map(|it| it.ip_rel_memory_address()), [end; 2]);
    assert_eq!(push.code(), Code::Push_rm64);
    assert_eq!(u64::from(store.immediate32()), end - 0x100);
}

#[test]
fn a_length_is_split_into_the_fewest_operands() {
    let split = |len| Size::split(len).collect::<Vec<_>>();
    assert_eq!(split(0), []);
    assert_eq!(split(16), [(0, Size::Qword), (8, Size::Qword)]);
    assert_eq!(split(7), [(0, Size::Dword), (4, Size::Word), (6, Size::Byte)]);
}
