//! The conditions of breakpoints, as gdb sends them.

use hindsight_vmm::condition::{Subject, evaluate};

use crate::text::unhex;

/// When a breakpoint counts. There is one expression for each of the user's breakpoints at its
/// address, and none if any of those is unconditional.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Condition(pub Vec<Vec<u8>>);

impl Condition {
    /// From what follows the kind in a `Z0` or `Z1` packet: `;Xlength,bytes` with more `X`s after it.
    pub fn parse(text: &str) -> Option<Self> {
        let items = text.split(';').filter(|item| item.starts_with('X'));
        let expressions = items.flat_map(|item| item.split('X').skip(1)).map(|expression| {
            let (len, digits) = expression.split_once(',')?;
            unhex(digits).filter(|code| usize::from_str_radix(len, 16) == Ok(code.len()))
        });
        expressions.collect::<Option<_>>().map(Self)
    }

    /// An expression that fails counts as true, so that gdb tries it too and reports the error.
    pub fn holds(&self, subject: &mut impl Subject) -> bool {
        self.0.is_empty() || self.0.iter().any(|code| evaluate(code, subject) != Some(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Register N holds 100 + N. Each of the first 256 bytes holds its address.
    struct Fixture;

    impl Subject for Fixture {
        fn register(&mut self, number: u16) -> Option<u64> {
            (number < 16).then(|| 100 + u64::from(number))
        }

        fn vector(&mut self, number: u8) -> Option<u64> {
            Some(f64::from(number).to_bits())
        }

        fn load(&mut self, address: u64, len: u8) -> Option<u64> {
            (0..len).rev().try_fold(0, |value, index| {
                Some(value << 8 | u64::from(u8::try_from(address.checked_add(index.into())?).ok()?))
            })
        }
    }

    fn value(code: &str) -> Option<i64> {
        evaluate(&unhex(&code.replace(' ', "")).unwrap(), &mut Fixture).map(u64::cast_signed)
    }

    #[test]
    fn operators_take_minus_seven_and_two() {
        let huge = i64::MAX - 3;
        let results = [-5, -9, -14, -3, huge, -1, 1, -28, -2, huge >> 1];
        let others = [(0x0f, 0), (0x10, -5), (0x11, -5), (0x13, 0), (0x14, 1), (0x15, 0)];
        for (opcode, expected) in (0x02..).zip(results).chain(others) {
            assert_eq!(value(&format!("22f9 1608 2202 {opcode:02x} 27")), Some(expected));
        }
    }

    #[test]
    fn values_are_loaded_moved_and_chosen() {
        let cases = [
            ("230102 27", 0x102),
            ("24ffffffff 27", 0xffff_ffff),
            ("25fffffffffffffffe 27", -2),
            ("260003 27", 103),
            ("2280 17 1608 27", -128),
            ("2201 18 27", 0x0201),
            ("2201 19 2a0c 27", 0x201),
            ("2201 1a 1640 27", 0x0807_0605_0403_0201),
            ("2205 0e 12 27", -1),
            ("2205 28 04 27", 25),
            ("2205 2203 2b 03 27", -2),
            ("2201 2202 2203 3202 27", 1),
            ("2201 2202 2203 33 27", 2),
            ("2201 2202 2203 33 29 29 27", 3),
            ("2201 20000a 2207 21000c 2208 27", 8),
            ("2200 20000a 2207 21000c 2208 27", 7),
            ("01260003 2206 0116 2202 012a 0105 0113 27", 1),
            ("22ff 1608 0116 2200 012a 0114 27", 1),
        ];
        for (code, expected) in cases {
            assert_eq!(value(code), Some(expected), "{code}");
        }
    }

    #[test]
    fn an_expression_that_fails_counts_as_true() {
        let failures =
            ["", "27", "22", "2201220005", "22fe1a27", "26006327", "210000", "2200210000", "01"];
        for code in failures {
            assert_eq!(value(code), None, "{code}");
            assert!(Condition(vec![unhex(code).unwrap()]).holds(&mut Fixture));
        }
    }

    #[test]
    fn any_true_expression_makes_the_condition_hold() {
        let holds = |text| Condition::parse(text).map(|condition| condition.holds(&mut Fixture));
        assert_eq!(holds(""), Some(true));
        assert_eq!(holds(";X3,220027X3,220027"), Some(false));
        assert_eq!(holds(";X3,220027;X3,220127"), Some(true));
        assert_eq!(holds(";X4,220027"), None);
    }

    #[test]
    fn every_opcode_survives_extreme_operands() {
        let extremes = [0, 1, 64, i64::MIN, i64::MAX, -1].map(i64::to_be_bytes);
        for (left, right) in extremes.iter().flat_map(|a| extremes.iter().map(move |b| (a, b))) {
            for (opcode, operand) in (0..=255).flat_map(|a| [0, 64, 255].map(|b| (a, b))) {
                let tail = [opcode, operand, operand, 0x27];
                let code = [&[0x25][..], left, &[0x25], right, &tail].concat();
                let result = evaluate(&code, &mut Fixture);
                let compiled = hindsight_vmm::condition::compile([(0, &[code][..])]);
                assert!(opcode <= 0x33 || result.is_none() && compiled.is_empty());
            }
        }
    }
}
