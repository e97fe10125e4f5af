//! Skipping over common instructions without decoding them.
//!
//! The length and the [`Kind`] of most depend only on their **head**: one prefix, whether there is REX and that has W, the opcode,
//! and the byte after it. So the decoder is asked once for each head, and its answer is remembered.

use iced_x86::Instruction;

use crate::hazard::Kind;

const PREFIXES: [u8; 3] = [0x66, 0xf2, 0xf3];
const ESCAPE: u8 = 0x0f;
/// One for each choice of the prefix, of REX and of the escape.
const PLANES: usize = 4 * 4 * 2;

/// What all instructions with one head have in common. None of them has a hazard.
#[derive(Clone, Copy)]
pub struct Form {
    pub len: u8,
    /// A direct branch ends with a distance of so many bytes. For others it is zero.
    distance_len: u8,
}

impl Form {
    /// How far it leads from its own end, if it is a direct branch. `bytes` start with it.
    #[inline]
    pub fn distance(self, bytes: &[u8]) -> Option<i64> {
        match bytes[usize::from(self.len - self.distance_len)..usize::from(self.len)] {
            [byte] => Some(byte.cast_signed().into()),
            [a, b, c, d] => Some(i32::from_le_bytes([a, b, c, d]).into()),
            _ => None,
        }
    }
}

/// By [`Head::slot`], a length in the low four bits and that of the distance in the others, or zero. Few of its pages are touched.
pub struct Forms(Vec<u8>);

impl Default for Forms {
    fn default() -> Self {
        Self(vec![0; PLANES << 16])
    }
}

impl Forms {
    /// That of the instruction that starts with `bytes`, if it is known.
    #[inline]
    pub fn get(&self, bytes: [u8; 8]) -> Option<Form> {
        let known = self.0[Head::of(bytes)?.slot];
        (known != 0).then_some(Form { len: known & 15, distance_len: known >> 4 })
    }

    /// Remembers the valid `instruction`, which starts with `bytes`, if its head decides what it is.
    pub fn learn(&mut self, bytes: [u8; 8], instruction: &Instruction, kind: Kind) {
        let Some(Head { slot, opcode, is_escaped }) = Head::of(bytes) else { return };
        let goes_on = match is_escaped {
            true => matches!(bytes[opcode], ESCAPE | 0x38 | 0x3a),
            // Further prefixes, and those of VEX, EVEX and XOP.
            false => matches!(
                bytes[opcode],
                0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x62 | 0x64..=0x67 | 0x8f | 0xc4 | 0xc5 | 0xf0 | 0xf2 | 0xf3
            ),
        };
        let (len, rest) = (instruction.len(), instruction.len() - opcode - 1);
        let distance_len = match kind {
            // REX decides which control registers there are.
            _ if goes_on || instruction.is_privileged() => return,
            // A survey takes note of these.
            _ if instruction.is_jmp_near_indirect() || super::label_of(instruction).is_some() => {
                return;
            }
            Kind::Plain | Kind::End => 0,
            Kind::Branch => rest,
            _ => return,
        };
        // The next byte then has no say.
        let slots = if rest == distance_len { slot & !0xff..=slot | 0xff } else { slot..=slot };
        self.0[slots].fill((distance_len << 4 | len).to_le_bytes()[0]);
    }
}

struct Head {
    slot: usize,
    /// The index of the opcode.
    opcode: usize,
    is_escaped: bool,
}

impl Head {
    /// Gives `None` if a SIB byte may follow that asks for a displacement.
    #[inline]
    fn of(bytes: [u8; 8]) -> Option<Self> {
        let (mut word, mut plane, mut opcode) = (u64::from_be_bytes(bytes), 0, 0);
        if let Some(prefix) = PREFIXES.iter().position(|&it| it == bytes[0]) {
            (word, plane, opcode) = (word << 8, 8 * (prefix + 1), 1);
        }
        // Half of all instructions have REX, in no order that a processor could predict.
        let (has_rex, is_wide) = (word >> 60 == 4, word >> 59 == 9);
        word = std::hint::select_unpredictable(has_rex, word << 8, word);
        plane += 2 * (usize::from(has_rex) + usize::from(is_wide));
        let is_escaped = word.to_be_bytes()[0] == ESCAPE;
        word = std::hint::select_unpredictable(is_escaped, word << 8, word);
        (word >> 40 & 0xc707 != 0x0405).then(|| Self {
            slot: (plane + usize::from(is_escaped)) << 16 | super::index(word >> 48),
            opcode: opcode + usize::from(has_rex) + usize::from(is_escaped),
            is_escaped,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::classify::decoder;
    use crate::hazard::Kinds;
    use crate::{CpuLevel, VirtualCpu};

    /// Each head is learned with one tail, and then compared with the decoder for others.
    #[test]
    fn a_remembered_form_is_true_of_every_instruction_that_finds_it() {
        let (mut forms, mut kinds) = (Forms::default(), Kinds::new(&VirtualCpu::new(CpuLevel::V2)));
        let (mut random, mut found) = (1_u64, 0);
        let starts = [&[][..], &[0x66], &[0xf2], &[0xf3]].into_iter().flat_map(|prefix| {
            [&[][..], &[0x40], &[0x47], &[0x40], &[0x48], &[0x4f], &[0x48]]
                .into_iter()
                .flat_map(move |rex| [&[][..], &[ESCAPE]].map(|it| [prefix, rex, it].concat()))
        });
        for (start, pair) in starts.flat_map(|it| (0..=u16::MAX).map(move |n| (it.clone(), n))) {
            for sib in [None, Some(0x25)] {
                random = random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                let mut bytes = (u128::from(random.swap_bytes()) * (1 << 64 | 1)).to_le_bytes();
                bytes.rotate_right(start.len() + 2);
                bytes[..start.len()].copy_from_slice(&start);
                bytes[start.len()..][..2].copy_from_slice(&pair.to_be_bytes());
                sib.inspect(|&sib| bytes[start.len() + 2] = sib);
                let (first, instruction) =
                    (*bytes.first_chunk().unwrap(), decoder(&bytes, 0).decode());
                let kind = (!instruction.is_invalid()).then(|| kinds.of(&instruction));
                match forms.get(first) {
                    None => kind.into_iter().for_each(|it| forms.learn(first, &instruction, it)),
                    Some(form) => {
                        let end = u64::from(form.len);
                        let target = form.distance(&bytes).map(|it| end.wrapping_add_signed(it));
                        let wanted = match kind {
                            Some(Kind::Plain | Kind::End) => None,
                            Some(Kind::Branch) => Some(instruction.near_branch64()),
                            _ => panic!("{bytes:x?} is taken to be harmless"),
                        };
                        assert_eq!((end, target), (instruction.next_ip(), wanted), "{bytes:x?}");
                        found += 1;
                    }
                }
            }
        }
        assert!(found > 1_000_000);
    }
}
