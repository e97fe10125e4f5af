//! The table of function names that a Linux kernel keeps for itself, even when it is stripped.
//!
//! Nothing says where its parts are. Each is aligned to eight bytes, and they come in this order:
//!
//! | Part | Holds |
//! |---|---|
//! | offsets, base | before Linux 6.4: four bytes for each symbol, and the address that they count from |
//! | count, names | each name is a length and so many tokens. Its first letter is its kind, as `nm` has it |
//! | markers | where every 256th name starts |
//! | tokens, index | 256 strings, of which each digit stands for itself, and where each starts |
//! | offsets, base | from Linux 6.4 on |

use std::ops::Range;

const ALIGN: usize = 8;
const TOKENS: usize = 256;
const NAMES_PER_MARKER: usize = 256;
const DIGITS: &[u8] = b"\x000\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const MOST_SYMBOLS: usize = 1 << 20;
const LONGEST_NAME: usize = 512;
/// How many names may be walked in all. A file can be made to look like a table everywhere.
const PATIENCE: usize = 64 * MOST_SYMBOLS;

/// The functions, in order of address, from the read-only data of a kernel that lies at `image`.
pub(crate) fn functions(data: &[u8], image: Range<u64>) -> Option<Vec<(u64, Vec<u8>)>> {
    let digits = data.windows(DIGITS.len()).enumerate().filter(|(_, it)| *it == DIGITS);
    let (tokens, place) = digits.take(TOKENS).find_map(|(at, _)| tokens_around(data, at))?;
    let mut patience = PATIENCE;
    let mut starts = (0..place.start).step_by(ALIGN).rev();
    let (start, names) = starts.find_map(|at| Some((at, names_at(data, at, &mut patience)?)))?;

    let offsets_len = (4 * names.len()).next_multiple_of(ALIGN);
    let addresses_at = |at: usize| {
        let (offsets, rest) = data.get(at..)?.split_at_checked(offsets_len)?;
        let base =
            Some(u64::from_le_bytes(*rest.first_chunk()?)).filter(|it| image.contains(it))?;
        let offsets = offsets.as_chunks().0[..names.len()].iter().map(|&it| u32::from_le_bytes(it));
        let all = Vec::from_iter(offsets.map(|offset| base.saturating_add(offset.into())));
        all.is_sorted().then_some(all)
    };
    let before = start.checked_sub(ALIGN + offsets_len);
    let addresses = before.and_then(addresses_at).or_else(|| addresses_at(place.end))?;
    let function = |(address, name): (u64, &&[u8])| {
        let letters = name.iter().flat_map(|&token| tokens[usize::from(token)]);
        let mut letters = letters.copied().take(LONGEST_NAME);
        b"tTwW".contains(&letters.next()?).then(|| (address, letters.collect()))
    };
    Some(addresses.into_iter().zip(&names).filter_map(function).collect())
}

/// The tokens, and where they lie with their index. `digits` is at the end of the one before `0`.
fn tokens_around(data: &[u8], digits: usize) -> Option<(Vec<&[u8]>, Range<usize>)> {
    let first_digit = usize::from(b'0');
    let later = data[digits + 1..].split_inclusive(|&byte| byte == 0).take(TOKENS - first_digit);
    let index_at = (digits + 1 + later.map(<[u8]>::len).sum::<usize>()).next_multiple_of(ALIGN);
    let index = data.get(index_at..)?.get(..2 * TOKENS)?.as_chunks().0;
    let index = Vec::from_iter(index.iter().map(|&it| usize::from(u16::from_le_bytes(it))));
    let start = (digits + 1).checked_sub(index[first_digit])?;
    let token = |&offset: &usize| data.get(start + offset..index_at)?.split(|&it| it == 0).next();
    let tokens: Vec<_> = index.iter().map(token).collect::<Option<_>>()?;
    (index[0] == 0 && tokens[first_digit + 9] == b"9")
        .then_some((tokens, start..index_at + 2 * TOKENS))
}

/// The names, if there is a count at `at` and the markers after so many names agree.
fn names_at<'a>(data: &'a [u8], at: usize, patience: &mut usize) -> Option<Vec<&'a [u8]>> {
    let (count, table) = data.get(at..)?.split_first_chunk()?;
    let count = usize::try_from(u64::from_le_bytes(*count)).ok()?;
    (NAMES_PER_MARKER + 1..MOST_SYMBOLS).contains(&count).then_some(())?;
    let (mut rest, mut names, mut markers) = (table, Vec::new(), Vec::new());
    for number in 0..count {
        *patience = patience.checked_sub(1)?;
        if number % NAMES_PER_MARKER == 0 {
            markers.extend(u32::try_from(table.len() - rest.len()).ok()?.to_le_bytes());
        }
        let (len, after) = match rest {
            [len @ 1..0x80, after @ ..] => (usize::from(*len), after),
            [low @ 0x80..=0xff, high @ 1..5, after @ ..] => {
                (usize::from(low & 0x7f) | usize::from(*high) << 7, after)
            }
            _ => return None,
        };
        let name;
        (name, rest) = after.split_at_checked(len)?;
        names.push(name);
    }
    let end = (table.len() - rest.len()).next_multiple_of(ALIGN);
    table.get(end..)?.starts_with(&markers).then_some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(has_offsets_last: bool) -> Vec<u8> {
        let numbers = 0..300_u32;
        let name = |it: u32| format!("{}f{it}", if it == 1 { 'd' } else { 't' }).into_bytes();
        let entries = numbers.clone().map(name).map(|it| [vec![it.len().to_le_bytes()[0]], it]);
        let entries = Vec::from_iter(entries.map(|it| it.concat()));
        let second = entries[..256].concat().len() as u64;
        let offsets = Vec::from_iter(numbers.flat_map(|it| (16 * it).to_le_bytes()));
        let addresses = vec![offsets, 0x1000_u64.to_le_bytes().into()];
        let names = vec![
            300_u64.to_le_bytes().into(),
            entries.concat(),
            (second << 32).to_le_bytes().into(),
            (0..=255_u8).flat_map(|it| [it.max(1), 0]).collect(),
            (0..256_u16).flat_map(|it| (2 * it).to_le_bytes()).collect(),
        ];
        let parts = if has_offsets_last { [names, addresses] } else { [addresses, names] };
        let pad = |mut part: Vec<u8>| {
            part.resize(part.len().next_multiple_of(ALIGN), 0);
            part
        };
        parts.concat().into_iter().flat_map(pad).collect()
    }

    #[test]
    fn both_layouts_are_read_and_no_part_of_one_is() {
        for data in [false, true].map(table) {
            let found = functions(&data, 0x1000..0x9000).unwrap();
            assert_eq!((found.len(), &found[1]), (299, &(0x1020, b"f2".to_vec())));
            assert!((0..data.len()).all(|len| functions(&data[..len], 0x1000..0x9000).is_none()));
        }
    }
}
