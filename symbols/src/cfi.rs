//! Unwinding one frame by the call frame information in `.eh_frame` or `.debug_frame`.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EvaluationResult, FrameDescriptionEntry,
    Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value, X86_64,
};

use crate::module::{Bytes, Elf};
use crate::unwind::{Activation, Memory};

/// DWARF expressions can loop.
const MAX_OPERATIONS: u32 = 1000;

pub(crate) const CALLEE_SAVED: [Register; 6] =
    [X86_64::RBX, X86_64::RBP, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];

pub(crate) enum Unwound {
    Caller(Box<Activation>),
    /// The information says that nothing called this frame.
    Outermost,
}

pub(crate) struct CallFrames {
    eh_frame: Table<EhFrame<Bytes>>,
    debug_frame: Table<DebugFrame<Bytes>>,
}

impl CallFrames {
    pub fn new(elf: &Elf) -> Self {
        let bases = BaseAddresses::default()
            .set_eh_frame(elf.address(".eh_frame"))
            .set_text(elf.address(".text"))
            .set_got(elf.address(".got"));
        Self {
            eh_frame: Table::new(elf.section(".eh_frame").into(), bases.clone()),
            debug_frame: Table::new(elf.section(".debug_frame").into(), bases),
        }
    }

    pub fn covers(&self, address: u64) -> bool {
        self.eh_frame.entry(address).is_some() || self.debug_frame.entry(address).is_some()
    }

    /// None if nothing usable describes the code that the linker put at `address`.
    pub fn unwind(&self, address: u64, frame: &Activation, memory: &mut Memory) -> Option<Unwound> {
        (self.eh_frame.unwind(address, frame, memory))
            .or_else(|| self.debug_frame.unwind(address, frame, memory))
    }
}

/// A section with an index of its own, since static programs have no `.eh_frame_hdr`.
struct Table<S> {
    section: S,
    bases: BaseAddresses,
    /// Each entry's first address and its offset in the section, sorted.
    index: Vec<(u64, usize)>,
}

impl<S: UnwindSection<Bytes>> Table<S> {
    fn new(section: S, bases: BaseAddresses) -> Self {
        let mut index = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(S::cie_from_offset)
                && entry.len() > 0
            {
                index.push((entry.initial_address(), entry.offset()));
            }
        }
        index.sort_unstable();
        Self { section, bases, index }
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Bytes>> {
        let after = self.index.partition_point(|&(start, _)| start <= address);
        let &(_, offset) = self.index[..after].last()?;
        let entry = self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset);
        entry.ok().filter(|entry| entry.contains(address))
    }

    fn unwind(&self, address: u64, frame: &Activation, memory: &mut Memory) -> Option<Unwound> {
        let entry = self.entry(address)?;
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&self.section, &self.bases, &mut context, address)
            .ok()?;
        let mut rules =
            Rules { section: &self.section, encoding: entry.cie().encoding(), frame, memory };
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                frame.get(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => rules.evaluate(expression, None)?,
        };

        let return_column = entry.cie().return_address_register();
        let pc = match row.register(return_column) {
            None | Some(RegisterRule::Undefined) => return Some(Unwound::Outermost),
            Some(rule) => rules.apply(&rule, return_column, cfa)?,
        };
        let mut caller = Activation::at(pc, cfa);
        caller.interrupted = entry.is_signal_trampoline();
        for register in CALLEE_SAVED {
            caller.set(register, frame.get(register));
        }
        for (register, rule) in row.registers() {
            caller.set(*register, rules.apply(rule, *register, cfa));
        }
        Some(Unwound::Caller(Box::new(caller)))
    }
}

/// What the rules of one row are applied to.
struct Rules<'a, 'm, S> {
    section: &'a S,
    encoding: gimli::Encoding,
    frame: &'a Activation,
    memory: &'a mut Memory<'m>,
}

impl<S: UnwindSection<Bytes>> Rules<'_, '_, S> {
    fn apply(&mut self, rule: &RegisterRule<usize>, register: Register, cfa: u64) -> Option<u64> {
        match *rule {
            RegisterRule::SameValue => self.frame.get(register),
            RegisterRule::Register(other) => self.frame.get(other),
            RegisterRule::Offset(offset) => self.memory.word(cfa.wrapping_add_signed(offset)),
            RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
            RegisterRule::Expression(expression) => {
                let address = self.evaluate(expression, Some(cfa))?;
                self.memory.word(address)
            }
            RegisterRule::ValExpression(expression) => self.evaluate(expression, Some(cfa)),
            RegisterRule::Constant(value) => Some(value),
            RegisterRule::Undefined | RegisterRule::Architectural => None,
        }
    }

    fn evaluate(&mut self, expression: UnwindExpression<usize>, cfa: Option<u64>) -> Option<u64> {
        let mut evaluation = expression.get(self.section).ok()?.evaluation(self.encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate().ok()?;
        loop {
            state = match state {
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.frame.get(register)?))
                }
                EvaluationResult::RequiresMemory { address, size, .. } => {
                    let value = self.memory.number(address, size.into())?;
                    evaluation.resume_with_memory(Value::Generic(value))
                }
                _ => return None,
            }
            .ok()?;
        }
    }
}
