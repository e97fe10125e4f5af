//! Changing the input or the choices of a run.
//!
//! A value that the run has compared often comes straight from one of those. Putting the other operand in its place then
//! passes the test, as in RedQueen (Aschermann and others, NDSS 2019).

use std::collections::BTreeSet;

use fastrand::Rng;
use hindsight_kernel::{Plan, log_uniform};

use super::corpus::Kept;

/// A value is replaced in at most so many places.
const MOST_PLACES: usize = 8;
/// An input grows to this length, or to twice its own.
const LONG_INPUT: usize = 4096;
const LONGEST_INPUT: usize = 16 << 20;

fn with_input(run: &Kept, bytes: Vec<u8>) -> Plan {
    Plan { input: Some(bytes.into()), ..run.plan.clone() }
}

/// `len` bytes from `at` are replaced, as far as there are any.
fn spliced(input: &[u8], at: usize, len: usize, new: &[u8]) -> Vec<u8> {
    [&input[..at], new, input.get(at + len..).unwrap_or_default()].concat()
}

fn places<'a>(input: &'a [u8], part: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    input.windows(part.len()).enumerate().filter(move |it| it.1 == part).map(|it| it.0)
}

/// The fewest bytes from which a comparison of `len` bytes could have got the value, by extending zeros or the sign.
fn width(value: u64, len: usize) -> usize {
    let fits = |&width: &usize| {
        let (high, ones) =
            (value >> (8 * width - 1), u64::MAX >> (64 - 8 * len) >> (8 * width - 1));
        high <= 1 || high == ones
    };
    [1, 2, 4].into_iter().filter(|&it| it < len).find(fits).unwrap_or(len)
}

/// Plans in which a comparison of `len` bytes may find `wanted` where the run `had` another value.
pub fn with_value(run: &Kept, len: usize, had: u64, wanted: u64) -> Vec<Plan> {
    let choices =
        run.choices.iter().filter(|it| u64::from(it.value) == had && wanted < it.count.into());
    let mut plans = Vec::from_iter(choices.take(2 * MOST_PLACES).filter_map(|choice| {
        let mut plan = run.plan.clone();
        plan.choices.insert(choice.name, wanted.try_into().ok()?);
        Some(plan)
    }));
    let Some(input) = run.plan.input.as_deref() else { return plans };
    let width = width(had, len).max(width(wanted, len));
    let little = |value: u64| value.to_le_bytes()[..width].to_vec();
    let big = |value: u64| value.to_be_bytes()[8 - width..].to_vec();
    let decimal = |value: u64| value.to_string().into_bytes();
    let forms = BTreeSet::from([
        [had, wanted].map(little),
        [had, wanted].map(big),
        [had, wanted].map(decimal),
    ]);
    for [old, new] in &forms {
        let found = places(input, old).take(MOST_PLACES);
        plans.extend(found.map(|at| with_input(run, spliced(input, at, old.len(), new))));
    }
    // The input may have ended too soon, or be shorter than the length that is asked for.
    if had == 0 || had == u64::MAX >> (64 - 8 * len) {
        plans.push(with_input(run, [input, &little(wanted)].concat()));
    } else if let Some(length) =
        usize::try_from(wanted).ok().filter(|&it| had == input.len() as u64 && it < LONG_INPUT)
    {
        let filler = (0..=u8::MAX).cycle().skip(usize::from(b'a'));
        plans.push(with_input(run, input.iter().copied().chain(filler).take(length + 1).collect()));
    }
    plans
}

/// Plans whose input has a constant string where the run may have looked for it.
pub fn with_token(run: &Kept, token: &[u8]) -> Vec<Plan> {
    let Some(input) = run.plan.input.as_deref() else { return Vec::new() };
    // A function of strings ends by subtracting the first bytes that differ.
    let first = token.first().map(|&it| u64::from(it));
    let differing = run.seen.comparisons.iter().filter_map(|it| match it.operands {
        [had, wanted] | [wanted, had] if Some(wanted) == first => u8::try_from(had).ok(),
        _ => None,
    });
    let differing = BTreeSet::from_iter(differing);
    let starts =
        (0..input.len()).filter(|&at| at == 0 || differing.contains(&input[at])).take(MOST_PLACES);
    let inputs = starts.chain(input.is_empty().then_some(0)).flat_map(|at| {
        let word = input[at..].iter().take_while(|it| it.is_ascii_alphanumeric()).count();
        let line = input[at..].iter().take_while(|it| !b"\n\0".contains(it)).count();
        [token.len(), word, line, input.len()].map(|len| spliced(input, at, len, token))
    });
    BTreeSet::from_iter(inputs).into_iter().map(|it| with_input(run, it)).collect()
}

/// One of the run's comparisons, satisfied or just missed.
fn with_some_value(run: &Kept, random: &mut Rng) -> Option<Plan> {
    (0..16).find_map(|_| {
        let comparison = random.choice(&run.seen.comparisons)?;
        let first = random.usize(..2);
        let (had, other) = (comparison.operands[first], comparison.operands[1 - first]);
        let wanted = other.wrapping_add_signed([0, 0, 1, -1][random.usize(..4)])
            & u64::MAX >> (64 - 8 * comparison.len);
        random.choice(with_value(run, comparison.len, had, wanted))
    })
}

pub fn with_other_choices(run: &Kept, random: &mut Rng) -> Plan {
    if let Some(plan) = random.bool().then(|| with_some_value(run, random)).flatten() {
        return plan;
    }
    let mut plan = run.plan.clone();
    for _ in 0..=log_uniform(random, 2) {
        if let Some(choice) = random.choice(&run.choices) {
            let near = choice.value.wrapping_add_signed(random.i32(-4..=4));
            plan.choices.insert(
                choice.name,
                if random.u8(..4) == 0 { near } else { random.u32(..) } % choice.count,
            );
        }
    }
    plan
}

pub fn with_other_input(run: &Kept, tokens: &BTreeSet<Vec<u8>>, random: &mut Rng) -> Plan {
    if let Some(plan) = (random.u8(..3) == 0).then(|| with_some_value(run, random)).flatten() {
        return plan;
    }
    let mut input = run.plan.input.as_deref().unwrap_or_default().to_vec();
    let most = (2 * input.len()).clamp(LONG_INPUT, LONGEST_INPUT).max(input.len());
    for _ in 0..=log_uniform(random, 3) {
        input = changed(&input, tokens, random);
        input.truncate(most);
    }
    with_input(run, input)
}

/// One of the changes that fuzzers commonly make.
fn changed(input: &[u8], tokens: &BTreeSet<Vec<u8>>, random: &mut Rng) -> Vec<u8> {
    const EDGES: [u64; 8] = [0, 1, 0x7f, 0x80, 0x7fff, 0x7fff_ffff, 0x8000_0000, u64::MAX];
    let (at, len) =
        (random.usize(..=input.len()), 1 + usize::try_from(log_uniform(random, 7)).unwrap_or(0));
    let byte = input.get(at).copied().unwrap_or(0);
    let (old, new) = match random.u8(..9) {
        0 => (1, vec![byte ^ 1 << random.u8(..8)]),
        1 => (1, vec![byte.wrapping_add_signed(random.i8(-16..=16))]),
        2 => (1, vec![random.u8(..)]),
        3 => {
            let width = 1 << random.u8(..4);
            (width, EDGES[random.usize(..EDGES.len())].to_le_bytes()[..width].to_vec())
        }
        4 => (len, Vec::new()),
        5 => (0, (0..len).map(|_| random.u8(..)).collect()),
        6 => (0, vec![if random.bool() { byte } else { b'A' }; len]),
        7 => (
            len * random.usize(..2),
            input[random.usize(..=input.len())..].iter().take(len).copied().collect(),
        ),
        _ => {
            let token = random.choice(tokens).cloned().unwrap_or_default();
            (token.len() * random.usize(..2), token)
        }
    };
    spliced(input, at, old, &new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compared_value_is_replaced_in_each_form_that_the_input_may_have() {
        let guesses = |input: &[u8], len, had, wanted| {
            let plan = Plan { input: Some(input.into()), ..Plan::default() };
            let run = Kept { plan, choices: Vec::new(), system_calls: 0, seen: Default::default() };
            Vec::from_iter(
                with_value(&run, len, had, wanted).into_iter().map(|it| it.input.unwrap().to_vec()),
            )
        };
        assert_eq!(guesses(b"xAy", 4, 65, 66), [b"xBy"]);
        assert_eq!(guesses(b"x\x01\x02", 8, 0x102, 0x304), [b"x\x03\x04"]);
        assert_eq!(guesses(b"n=1000;", 4, 1000, 77), [b"n=77;"]);
        assert_eq!(guesses(b"x", 4, 0xffff_ffff, 66), [b"xB"]);
    }
}
