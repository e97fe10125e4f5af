//! The checks by which replay knows that it has not diverged. All are part of the format.

use std::ops::Range;

use hindsight_replay_log::{Cause, Digest, PAGE_SIZE};
use hindsight_translator::{Registers, flags};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};
use zerocopy::IntoBytes;

use crate::error::VmmError;
use crate::index;
use crate::objects::{Object, Objects};

use crate::PAGE;
use crate::space::Memory;

/// How much is read and hashed at a time.
const BATCH: u64 = 64 * PAGE_SIZE;

/// The low half of XXH3-64 over the general registers in the order of their encoding, `rip`,
/// `rflags`, `fs_base` and `gs_base`, each as eight little-endian bytes. The arithmetic flags count as
/// zero, since many instructions leave them undefined.
pub fn register_check(registers: &Registers) -> u32 {
    let registers = Registers { rflags: registers.rflags & !flags::ARITHMETIC, ..*registers };
    (xxh3_64(registers.to_array().as_bytes()) & 0xffff_ffff) as u32
}

/// That of an event with this cause.
pub fn event_check(cause: Cause, registers: &Registers) -> u32 {
    match cause {
        Cause::Outside => register_check(&Registers { rcx: 0, rsi: 0, rdi: 0, ..*registers }),
        _ => register_check(registers),
    }
}

pub fn output_checksum(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// As [`memory_digest`], with offsets for addresses. Also gives the entries.
pub fn object_digest(
    object: &Object,
    pages: Range<u64>,
) -> Result<(Digest, Vec<[u64; 2]>), VmmError> {
    let mut entries = Vec::new();
    object.each_page(pages, |offset, page| {
        entries.push([offset, xxh3_64(page)]);
        Ok(())
    })?;
    Ok((Digest(xxh3_128(entries.as_bytes())), entries))
}

/// XXH3-64 of a page, or `None` if it is all zeros.
pub type PageHash = Option<u64>;

fn page_hashes(bytes: &[u8]) -> Vec<PageHash> {
    bytes.chunks(PAGE).map(|page| (page != [0; PAGE]).then(|| xxh3_64(page))).collect()
}

/// XXH3-128 over the address and the hash of each mapped page that is not all zeros, whatever its
/// protection, in order of address, each as eight little-endian bytes. Also says how many pages that
/// is.
pub fn memory_digest(memory: &Memory, objects: &Objects) -> Result<(Digest, u64), VmmError> {
    let mut digest =
        Digester { hasher: Xxh3Default::new(), buffer: vec![0; index(BATCH)], pages: 0 };
    for (region, written) in memory.written_runs()? {
        let range = region.range.start.0..region.range.end.0;
        let mut next = range.start;
        for run in written.into_iter().chain(std::iter::once(range.end..range.end)) {
            if let Some((object, offset)) = region.object() {
                digest.add_object(
                    objects.get(object)?,
                    offset + (next - range.start),
                    next..run.start,
                )?;
            }
            next = run.end;
            digest.add_private(memory, run)?;
        }
    }
    Ok((Digest(digest.hasher.digest128()), digest.pages))
}

struct Digester {
    hasher: Xxh3Default,
    buffer: Vec<u8>,
    pages: u64,
}

impl Digester {
    fn add(&mut self, start: u64, hashes: &[PageHash]) {
        for (address, hash) in (start..).step_by(PAGE).zip(hashes) {
            if let Some(hash) = *hash {
                self.hasher.update([address, hash].as_bytes());
                self.pages += 1;
            }
        }
    }

    fn add_private(&mut self, memory: &Memory, range: Range<u64>) -> Result<(), VmmError> {
        for start in range.clone().step_by(index(BATCH)) {
            let bytes = &mut self.buffer[..index(BATCH.min(range.end - start))];
            memory.read_protected(start, bytes)?;
            let hashes = page_hashes(bytes);
            self.add(start, &hashes);
        }
        Ok(())
    }

    /// Adds the pages at `range`, which show `object` from `offset`.
    fn add_object(
        &mut self,
        object: &Object,
        offset: u64,
        range: Range<u64>,
    ) -> Result<(), VmmError> {
        let (mut next, end) = (offset, offset + (range.end - range.start));
        if !object.is_fixed() {
            return object.each_page(offset..end, |at, page| {
                self.add(range.start + (at - offset), &[Some(xxh3_64(page))]);
                Ok(())
            });
        }
        while next < end {
            let is_known = object.hashes.borrow().contains_key(&(next - next % BATCH));
            let Some(start) = (if is_known { Some(next) } else { object.next_data(next)? }) else {
                break;
            };
            if start >= end {
                break;
            }
            let batch = start - start % BATCH;
            let mut known = object.hashes.borrow_mut();
            let hashes = match known.remove(&batch) {
                Some(hashes) => hashes,
                None => object.read(batch, &mut self.buffer).map(|_| page_hashes(&self.buffer))?,
            };
            next = end.min(batch + BATCH);
            self.add(
                range.start + (start - offset),
                &hashes[index(start - batch) / PAGE..index(next - batch) / PAGE],
            );
            known.insert(batch, hashes);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_computes_the_same_check_of_registers() {
        let random = (0..1000u64).map(|round| {
            std::array::from_fn(|register| xxh3_64([round, register as u64].as_bytes()))
        });
        for values in random.chain([[0; 20], [u64::MAX; 20]]) {
            let check = hindsight_abi::ring::register_check(|register| values[register]);
            assert_eq!(check, register_check(&Registers::from_array(values)), "{values:x?}");
        }
    }
}
