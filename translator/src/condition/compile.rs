//! Compiles the conditions of a space into the [function](hindsight_abi::layout::CONDITIONS) that the runtime calls.
//!
//! The top of an expression's stack is in `rax`, and the rest on the runtime's stack. Whatever is out of the ordinary
//! stops the thread, and is then [evaluated](super::evaluate).

use std::collections::BTreeMap;

use hindsight_abi::layout::{CONDITIONS, REGISTERS};
use iced_x86::Register::{
    self, AL, CL, EAX, EDX, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP, XMM0, XMM1,
};
use iced_x86::{Code, ConditionCode, Instruction, MemoryOperand};

use super::{DoubleOperator, EXACT_BITS, Op, Operator, general_register};
use crate::assembler::{Assembler, Label, Mem};

/// The runtime's stack has room for so many values.
const MOST_DEPTH: usize = 32;
/// In the target description.
const RIP: u16 = 16;
/// Every exception is masked, and results are rounded to the nearest.
const PLAIN_MXCSR: u32 = 0x1f80;

/// The frame, from `rbp`. It keeps the guest's state that is borrowed.
const SAVED_VECTORS: [(Register, i32); 2] = [(XMM0, -16), (XMM1, -32)];
const SAVED_MXCSR: i32 = -36;
const OWN_MXCSR: i32 = -40;
const FRAME_END: i32 = OWN_MXCSR;

macro_rules! emit {
    ($to:expr, $code:ident) => {
        $to.encode(&Instruction::with(Code::$code))
    };
    ($to:expr, $code:ident, $a:expr) => {
        $to.encode(&valid(Instruction::with1(Code::$code, $a)))
    };
    ($to:expr, $code:ident, $a:expr, $b:expr) => {
        $to.encode(&valid(Instruction::with2(Code::$code, $a, $b)))
    };
}

fn valid(instruction: Result<Instruction, iced_x86::IcedError>) -> Instruction {
    instruction.expect("the operands suit the instruction")
}

fn in_frame(offset: i32) -> MemoryOperand {
    MemoryOperand::with_base_displ(RBP, offset.into())
}

/// Each breakpoint comes with its address and its expressions. It is passed if all of those are false. One that has
/// none, or for which there is no room, is never passed.
pub fn compile<'a>(breakpoints: impl IntoIterator<Item = (u64, &'a [Vec<u8>])>) -> Vec<u8> {
    let mut code = Assembler::default();
    code.restart(CONDITIONS.start);
    let mut function = Vec::new();
    for (address, expressions) in breakpoints {
        let parsed: Option<Vec<_>> = expressions.iter().map(|it| parse(it)).collect();
        if let Some(parsed) = parsed.filter(|it| !it.is_empty()) {
            code.restart(CONDITIONS.start + function.len() as u64);
            breakpoint(&mut code, address, &parsed);
            if code.here() + (GIVE_FALSE.len() as u64) <= CONDITIONS.end {
                function.extend(code.code());
            }
        }
    }
    if !function.is_empty() {
        function.extend(GIVE_FALSE);
    }
    function
}

/// `xor eax, eax; ret`
const GIVE_FALSE: [u8; 3] = [0x31, 0xc0, 0xc3];

/// The instructions that can be reached, by their offsets. `None` unless all jumps go forward to an instruction, and the stack
/// has one depth at each.
fn parse(expression: &[u8]) -> Option<Vec<(usize, Op)>> {
    let (mut depths, mut ops) = (BTreeMap::from([(0, 0_usize)]), Vec::new());
    let mut end = 0;
    while let Some((offset, depth)) = depths.pop_first() {
        let mut rest = expression.get(offset..).filter(|_| offset >= end)?;
        let op = Op::take(&mut rest)?;
        end = expression.len() - rest.len();
        let (needed, left) = op.stack_effect();
        let depth = Some(depth.checked_sub(needed)? + left).filter(|&it| it <= MOST_DEPTH)?;
        let successors = match op {
            Op::End => [None, None],
            Op::Goto(target) => [Some(target), None],
            Op::IfGoto(target) => [Some(target), Some(end)],
            _ => [Some(end), None],
        };
        for next in successors.into_iter().flatten() {
            depths.insert(next, depth).is_none_or(|other| other == depth).then_some(())?;
        }
        ops.push((offset, op));
    }
    Some(ops)
}

/// Returns from the function if `rdi` is the address, and otherwise goes on after its own end.
fn breakpoint(code: &mut Assembler, address: u64, expressions: &[Vec<(usize, Op)>]) {
    let uses_vectors = expressions.iter().flatten().any(|(_, op)| {
        use Op::{Double, IntegerToDouble, RoundToSingle, SingleToDouble, Vector};
        matches!(
            op,
            Vector(_) | Double(_) | IntegerToDouble { .. } | SingleToDouble | RoundToSingle
        )
    });
    code.mov_imm(RAX, address);
    emit!(code, Cmp_r64_rm64, RAX, RDI);
    let is_other = code.jcc_forward(ConditionCode::ne);
    emit!(code, Push_r64, RBX);
    emit!(code, Push_r64, RBP);
    emit!(code, Mov_r64_rm64, RBP, RSP);
    emit!(code, Mov_r64_rm64, RBX, RSI);
    code.lea(RSP, Mem::Offset(RBP, FRAME_END));
    if uses_vectors {
        for (register, offset) in SAVED_VECTORS {
            emit!(code, Movups_xmmm128_xmm, in_frame(offset), register);
        }
        emit!(code, Stmxcsr_m32, in_frame(SAVED_MXCSR));
        code.store_imm32(Mem::Offset(RBP, OWN_MXCSR), PLAIN_MXCSR);
        emit!(code, Ldmxcsr_m32, in_frame(OWN_MXCSR));
    }

    let mut compiler = Compiler { code, address, stops: Vec::new() };
    expressions.iter().for_each(|it| compiler.expression(it));
    let stops = compiler.stops;

    code.mov_imm(RAX, 1);
    let is_passed = code.jmp_short();
    stops.into_iter().for_each(|it| code.bind(it));
    code.mov_imm(RAX, 0);
    code.bind(is_passed);
    if uses_vectors {
        for (register, offset) in SAVED_VECTORS {
            emit!(code, Movups_xmm_xmmm128, register, in_frame(offset));
        }
        emit!(code, Ldmxcsr_m32, in_frame(SAVED_MXCSR));
    }
    emit!(code, Leaveq);
    emit!(code, Pop_r64, RBX);
    emit!(code, Retnq);
    code.bind(is_other);
}

struct Compiler<'a> {
    code: &'a mut Assembler,
    address: u64,
    /// The branches by which the thread is to stop.
    stops: Vec<Label>,
}

impl Compiler<'_> {
    fn stop_if(&mut self, condition: ConditionCode) {
        self.stops.push(self.code.jcc_forward(condition));
    }

    /// Goes on after its own end if it is false.
    fn expression(&mut self, ops: &[(usize, Op)]) {
        const END: usize = usize::MAX;
        let mut jumps: Vec<(usize, Label)> = Vec::new();
        for &(offset, op) in ops {
            jumps.extract_if(.., |it| it.0 == offset).for_each(|it| self.code.bind(it.1));
            self.instruction(op);
            jumps.extend(match op {
                Op::Goto(target) => Some((target, self.code.jmp_forward())),
                Op::IfGoto(target) => Some((target, self.code.jcc_forward(ConditionCode::ne))),
                Op::End => Some((END, self.code.jmp_forward())),
                _ => None,
            });
        }
        jumps.into_iter().for_each(|it| self.code.bind(it.1));
        self.code.lea(RSP, Mem::Offset(RBP, FRAME_END));
    }

    /// All of it but a jump.
    fn instruction(&mut self, op: Op) {
        let (needed, left) = op.stack_effect();
        if left > needed {
            emit!(self.code, Push_r64, RAX);
        }
        match op {
            Op::Constant(value) => self.code.mov_imm(RAX, value),
            Op::Register(RIP) => self.code.mov_imm(RAX, self.address),
            Op::Register(number) => match general_register(number) {
                Some(index) => self.code.load(RAX, Mem::At(REGISTERS.address() + 8 * index as u64)),
                None => self.stops.push(self.code.jmp_forward()),
            },
            Op::Vector(number) => match SAVED_VECTORS.get(usize::from(number)) {
                Some(&(_, offset)) => self.code.load(RAX, Mem::Offset(RBP, offset)),
                None => emit!(self.code, Movq_rm64_xmm, RAX, XMM0 + u32::from(number)),
            },
            Op::Load(size) => {
                emit!(self.code, Push_r64, RAX);
                emit!(self.code, Mov_r64_rm64, RDI, RAX);
                self.code.mov_imm(RSI, size as u64);
                emit!(self.code, Call_rm64, RBX);
                emit!(self.code, Test_rm8_r8, AL, AL);
                self.stop_if(ConditionCode::e);
                emit!(self.code, Pop_r64, RAX);
                self.code.load_zero_extended(RAX, size, Mem::Base(RAX));
            }
            Op::LogicalNot => {
                emit!(self.code, Test_rm64_r64, RAX, RAX);
                self.take_flag(Code::Sete_rm8);
            }
            Op::BitNot => emit!(self.code, Not_rm64, RAX),
            Op::Extend { is_signed, unused } => {
                emit!(self.code, Shl_rm64_imm8, RAX, unused);
                match is_signed {
                    true => emit!(self.code, Sar_rm64_imm8, RAX, unused),
                    false => emit!(self.code, Shr_rm64_imm8, RAX, unused),
                }
            }
            Op::Integer(operator) => self.integer(operator),
            Op::Double(operator) => self.double(operator),
            Op::IntegerToDouble { is_signed } => {
                // Only the bits that a double has no room for are left, and those must repeat the sign.
                emit!(self.code, Mov_r64_rm64, RCX, RAX);
                emit!(self.code, Sar_rm64_imm8, RCX, EXACT_BITS);
                emit!(self.code, Add_rm64_imm8, RCX, i32::from(is_signed));
                emit!(self.code, Cmp_rm64_imm8, RCX, i32::from(is_signed));
                self.stop_if(ConditionCode::a);
                emit!(self.code, Cvtsi2sd_xmm_rm64, XMM0, RAX);
                emit!(self.code, Movq_rm64_xmm, RAX, XMM0);
            }
            Op::SingleToDouble | Op::RoundToSingle => {
                emit!(self.code, Movq_xmm_rm64, XMM0, RAX);
                if matches!(op, Op::RoundToSingle) {
                    emit!(self.code, Cvtsd2ss_xmm_xmmm64, XMM0, XMM0);
                }
                emit!(self.code, Cvtss2sd_xmm_xmmm32, XMM0, XMM0);
                emit!(self.code, Movq_rm64_xmm, RAX, XMM0);
            }
            Op::Pick(below) => self.code.load(RAX, Mem::stack(8 * i32::from(below))),
            Op::Pop => emit!(self.code, Pop_r64, RAX),
            Op::Swap | Op::Rotate => {
                let is_rotation = matches!(op, Op::Rotate);
                emit!(self.code, Pop_r64, RCX);
                if is_rotation {
                    emit!(self.code, Pop_r64, RDX);
                }
                emit!(self.code, Push_r64, RAX);
                if is_rotation {
                    emit!(self.code, Push_r64, RDX);
                }
                emit!(self.code, Mov_r64_rm64, RAX, RCX);
            }
            Op::Goto(_) => {}
            Op::IfGoto(_) => {
                emit!(self.code, Test_rm64_r64, RAX, RAX);
                emit!(self.code, Pop_r64, RAX);
            }
            Op::End => {
                emit!(self.code, Test_rm64_r64, RAX, RAX);
                self.stop_if(ConditionCode::ne);
            }
        }
    }

    /// `set` is one of the `setcc`s.
    fn take_flag(&mut self, set: Code) {
        self.code.encode(&valid(Instruction::with1(set, AL)));
        emit!(self.code, Movzx_r32_rm8, EAX, AL);
    }

    fn integer(&mut self, operator: Operator) {
        emit!(self.code, Mov_r64_rm64, RCX, RAX);
        emit!(self.code, Pop_r64, RAX);
        match operator {
            Operator::Add => emit!(self.code, Add_r64_rm64, RAX, RCX),
            Operator::Subtract => emit!(self.code, Sub_r64_rm64, RAX, RCX),
            Operator::Multiply => emit!(self.code, Imul_r64_rm64, RAX, RCX),
            Operator::And => emit!(self.code, And_r64_rm64, RAX, RCX),
            Operator::Or => emit!(self.code, Or_r64_rm64, RAX, RCX),
            Operator::Xor => emit!(self.code, Xor_r64_rm64, RAX, RCX),
            Operator::Divide { is_signed } => self.divide(is_signed),
            Operator::Remainder { is_signed } => {
                self.divide(is_signed);
                emit!(self.code, Mov_r64_rm64, RAX, RDX);
            }
            Operator::ShiftLeft => self.shift(Code::Shl_rm64_CL),
            Operator::ShiftRight { is_signed: true } => self.shift(Code::Sar_rm64_CL),
            Operator::ShiftRight { is_signed: false } => self.shift(Code::Shr_rm64_CL),
            Operator::Equal => self.compare(Code::Sete_rm8),
            Operator::Less { is_signed: true } => self.compare(Code::Setl_rm8),
            Operator::Less { is_signed: false } => self.compare(Code::Setb_rm8),
        }
    }

    /// Only a divisor of 0 or -1 can fault.
    fn divide(&mut self, is_signed: bool) {
        self.code.lea(RDX, Mem::Offset(RCX, 1));
        emit!(self.code, Cmp_rm64_imm8, RDX, 1);
        self.stop_if(ConditionCode::be);
        if is_signed {
            emit!(self.code, Cqo);
            emit!(self.code, Idiv_rm64, RCX);
        } else {
            emit!(self.code, Xor_r32_rm32, EDX, EDX);
            emit!(self.code, Div_rm64, RCX);
        }
    }

    fn shift(&mut self, shift: Code) {
        emit!(self.code, Cmp_rm64_imm8, RCX, u64::BITS);
        self.stop_if(ConditionCode::ae);
        self.code.encode(&valid(Instruction::with2(shift, RAX, CL)));
    }

    fn compare(&mut self, set: Code) {
        emit!(self.code, Cmp_r64_rm64, RAX, RCX);
        self.take_flag(set);
    }

    fn double(&mut self, operator: DoubleOperator) {
        /// Predicates of `cmpsd`, which are false for a NaN.
        const EQUAL: u32 = 0;
        const LESS: u32 = 1;
        let arithmetic = |code| Instruction::with2(code, XMM0, XMM1);
        let comparison = |it| Instruction::with3(Code::Cmpsd_xmm_xmmm64_imm8, XMM0, XMM1, it);
        emit!(self.code, Movq_xmm_rm64, XMM1, RAX);
        emit!(self.code, Pop_r64, RAX);
        emit!(self.code, Movq_xmm_rm64, XMM0, RAX);
        self.code.encode(&valid(match operator {
            DoubleOperator::Add => arithmetic(Code::Addsd_xmm_xmmm64),
            DoubleOperator::Subtract => arithmetic(Code::Subsd_xmm_xmmm64),
            DoubleOperator::Multiply => arithmetic(Code::Mulsd_xmm_xmmm64),
            DoubleOperator::Divide => arithmetic(Code::Divsd_xmm_xmmm64),
            DoubleOperator::Equal => comparison(EQUAL),
            DoubleOperator::Less => comparison(LESS),
        }));
        emit!(self.code, Movq_rm64_xmm, RAX, XMM0);
        if matches!(operator, DoubleOperator::Equal | DoubleOperator::Less) {
            emit!(self.code, And_rm32_imm8, EAX, 1);
        }
    }
}
