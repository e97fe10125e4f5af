//! The checks by which replay knows that it has not diverged. All are part of the format.

use std::ops::Range;

use hindsight_replay_log::{AddrRange, Cause, Digest, PAGE_SIZE, TickCount};
use hindsight_translator::{Registers, flags};
use rangemap::RangeSet;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};
use zerocopy::IntoBytes;

use crate::PAGE;
use crate::checks::ZONE;
use crate::error::{Invalid, VmmError};
use crate::index;
use crate::objects::{Object, Objects};
use crate::regions::is_page_aligned;
use crate::space::{Memory, Runs, Scan};

/// How much is read and hashed at a time.
const BATCH: u64 = 64 * PAGE_SIZE;

/// The low half of XXH3-64 over the general registers in the order of their encoding, `rip`,
/// `rflags`, `fs_base` and `gs_base`, each as eight little-endian bytes. The arithmetic flags count as
/// zero, since many instructions leave them undefined.
pub fn register_check(registers: &Registers) -> u32 {
    let registers = Registers { rflags: registers.rflags & !flags::ARITHMETIC, ..*registers };
    (xxh3_64(registers.to_array().as_bytes()) & 0xffff_ffff) as u32
}

/// That of an event with this cause and these ticks.
pub fn event_check(cause: Cause, ticks: TickCount, registers: &Registers) -> u32 {
    match cause {
        Cause::Outside => register_check(&Registers { rcx: 0, rsi: 0, rdi: 0, ..*registers }),
        Cause::Syscall { .. } if ticks.exact().is_none() => {
            register_check(&Registers { rcx: 0, r11: 0, ..*registers })
        }
        Cause::Fault(_) if ticks.exact().is_none() && is_vsyscall(registers.rip) => {
            register_check(&Registers { rax: 0, ..*registers })
        }
        _ => register_check(registers),
    }
}

/// Whether the address is in the page of Linux's legacy system calls. The host changes `rax` before a call there traps.
pub fn is_vsyscall(address: u64) -> bool {
    address / PAGE_SIZE == 0xffff_ffff_ff60_0000 / PAGE_SIZE
}

pub fn output_checksum(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// As [`Pages::digest`], with offsets for addresses. Also gives the entries.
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

pub fn page_hash(page: &[u8]) -> PageHash {
    (page != [0; PAGE]).then(|| xxh3_64(page))
}

fn page_hashes(bytes: &[u8]) -> Vec<PageHash> {
    bytes.chunks(PAGE).map(page_hash).collect()
}

/// The entries that a digest has for the pages which the guest can write, but for the `omitted`.
pub fn writable_entries(
    memory: &Memory,
    objects: &Objects,
    omitted: &[AddrRange],
) -> Result<Vec<[u64; 2]>, VmmError> {
    let others = memory.regions().iter().filter(|it| !it.protection.write).map(|it| it.range);
    let others = others.chain(omitted.iter().copied());
    let (pages, mut all) = (Pages::of(memory, objects, &Vec::from_iter(others))?, Vec::new());
    pages.each_entry(|start, bytes| memory.read_protected(start, bytes), |it| all.extend(it))?;
    Ok(all)
}

/// What [`Object::hashes`] holds for these bytes of a fixed object, if they are one whole batch.
pub fn batch_hashes(offset: u64, bytes: &[u8]) -> Option<(u64, Vec<PageHash>)> {
    (offset.is_multiple_of(BATCH) && bytes.len() as u64 == BATCH)
        .then(|| (offset, page_hashes(bytes)))
}

/// Those of the pages from `start` that are not all zeros, with their addresses.
fn entries(start: u64, hashes: &[PageHash]) -> impl Iterator<Item = [u64; 2]> {
    (start..).step_by(PAGE).zip(hashes).filter_map(|(address, &hash)| Some([address, hash?]))
}

/// The mapped pages of a space, in order of address. It holds nothing of the machine's.
#[derive(Default)]
pub struct Pages {
    /// The address and the hash of each that shows an object and is not all zeros.
    shown: Vec<[u64; 2]>,
    /// The runs that may have been written, each with the number of those before it.
    written: Vec<(usize, Range<u64>)>,
}

impl Pages {
    pub fn of(memory: &Memory, objects: &Objects, omitted: &[AddrRange]) -> Result<Self, VmmError> {
        Self::scan(memory, objects, omitted, Scan::Exact)
    }

    pub fn scan(
        memory: &Memory,
        objects: &Objects,
        omitted: &[AddrRange],
        scan: Scan,
    ) -> Result<Self, VmmError> {
        if let Some(&range) = omitted.iter().find(|&&it| it.is_empty() || !is_page_aligned(it)) {
            return Err(Invalid::Range(range).into());
        }
        let omitted = omitted.iter().chain([&ZONE]).map(|it| it.start.0..it.end.0);
        let kept = Vec::from_iter(RangeSet::from_iter(omitted).gaps(&(0..u64::MAX)));
        let regions =
            kept.iter().flat_map(|it| memory.regions().within(AddrRange::new(it.start, it.end)));
        let mut pages = Self::default();
        for (region, written) in memory.scan_for_writes(regions, scan)? {
            let range = region.range.start.0..region.range.end.0;
            let mut next = range.start;
            for run in written.into_iter().chain(std::iter::once(range.end..range.end)) {
                if let Some((object, offset)) = region.object() {
                    let offset = offset + (next - range.start);
                    pages.add_object(objects.get(object)?, offset, next..run.start)?;
                }
                next = run.end;
                pages.written.extend((!run.is_empty()).then_some((pages.shown.len(), run)));
            }
        }
        Ok(pages)
    }

    pub fn written(&self) -> impl Iterator<Item = Range<u64>> {
        self.written.iter().map(|(_, run)| run.clone())
    }

    /// Replaces each written run with the parts of it that `narrow` gives.
    pub fn narrow<E>(&mut self, narrow: impl Fn(Range<u64>) -> Result<Runs, E>) -> Result<(), E> {
        for (before, run) in std::mem::take(&mut self.written) {
            self.written.extend(narrow(run)?.into_iter().map(|part| (before, part)));
        }
        Ok(())
    }

    /// How many show an object and are not all zeros.
    pub fn shown_count(&self) -> u64 {
        self.shown.len() as u64
    }

    /// XXH3-128 over the address and the hash of each page that is not all zeros, whatever its protection, each as
    /// eight little-endian bytes. Also says how many pages that is. `read` is given parts of the written runs.
    pub fn digest<E>(
        &self,
        read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<(Digest, u64), E> {
        let (mut hasher, mut count) = (Xxh3Default::new(), 0);
        self.each_entry(read, |entries| {
            hasher.update(entries.as_bytes());
            count += entries.len() as u64;
        })?;
        Ok((Digest(hasher.digest128()), count))
    }

    /// Shows them in order, a few at a time.
    fn each_entry<E>(
        &self,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
        mut show: impl FnMut(&[[u64; 2]]),
    ) -> Result<(), E> {
        let longest = self.written().map(|run| run.end - run.start).max().unwrap_or(0);
        let (mut buffer, mut done) = (vec![0; index(BATCH.min(longest))], 0);
        for (before, run) in &self.written {
            show(&self.shown[std::mem::replace(&mut done, *before)..*before]);
            for start in run.clone().step_by(index(BATCH)) {
                let bytes = &mut buffer[..index(BATCH.min(run.end - start))];
                read(start, bytes)?;
                entries(start, &page_hashes(bytes)).for_each(|entry| show(&[entry]));
            }
        }
        show(&self.shown[done..]);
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
                self.shown.push([range.start + (at - offset), xxh3_64(page)]);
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
                None => {
                    let mut bytes = vec![0; index(BATCH)];
                    object.read(batch, &mut bytes).map(|_| page_hashes(&bytes))?
                }
            };
            next = end.min(batch + BATCH);
            let part = &hashes[index(start - batch) / PAGE..index(next - batch) / PAGE];
            self.shown.extend(entries(range.start + (start - offset), part));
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
