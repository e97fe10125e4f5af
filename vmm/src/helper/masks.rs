//! Pages of code that can be executed in spite of their hazards.
//!
//! A **masked** page is a private copy that has `hlt` as the first byte of each hazard, and in place of code that is not
//! understood. The guest must never see those bytes. So the copy is execute-only, which takes a protection key, and
//! whatever else touches it puts the file's page back. The VMM's own reads are answered from the bytes that it had.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hindsight_replay_log::PAGE_SIZE;

use super::{Call, Helper, arg};
use crate::error::VmmError;
use crate::{PAGE, index};

const HLT: u8 = 0xf4;
/// Each splits a mapping of the helper's in three.
const MOST_MASKED: usize = 256;

/// The true bytes of each masked page.
#[derive(Clone, Default)]
pub struct Masks(BTreeMap<u64, Rc<[u8; PAGE]>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masked {
    Yes,
    No,
    /// The host has no execute-only memory, or executes no page that has been written.
    Never,
}

fn pages_of(range: &Range<u64>) -> Range<u64> {
    match range.is_empty() {
        true => 0..0,
        false => range.start - range.start % PAGE_SIZE..range.end,
    }
}

fn protect(page: u64, protection: i32) -> Call {
    Call::new(libc::SYS_mprotect, &[page, PAGE_SIZE, arg(protection)])
}

impl Helper {
    pub fn has_mask_in(&self, range: &Range<u64>) -> bool {
        !self.masks.0.is_empty() && self.masks.0.range(pages_of(range)).next().is_some()
    }

    /// The page is a read-only one of a file that never changes. All its bytes at the offsets `traps` are to trap.
    pub fn mask_page(&mut self, page: u64, traps: &[Range<u16>]) -> Result<Masked, VmmError> {
        let mut bytes = [0; PAGE];
        if self.masks.0.len() == MOST_MASKED
            || self.read(page, &mut bytes)? < PAGE
            || self.batch(&[protect(page, libc::PROT_READ | libc::PROT_WRITE)])?.is_err()
        {
            return Ok(Masked::No);
        }
        self.masks.0.insert(page, bytes.into());
        traps.iter().cloned().flatten().for_each(|offset| bytes[usize::from(offset) % PAGE] = HLT);
        // Where Linux has no key to give, it leaves the page readable and says nothing. This call would then fail for its first argument.
        let read = Call::new(libc::SYS_rt_sigprocmask, &[u64::MAX, page, 0, 8]);
        let masked = if self.write(page, &bytes)? < PAGE {
            Masked::No
        } else {
            match self
                .batch(&[protect(page, libc::PROT_EXEC), read])?
                .map_err(|it| it.raw_os_error())
            {
                Err(Some(libc::EFAULT)) => return Ok(Masked::Yes),
                Err(Some(libc::ENOMEM)) | Ok(_) => Masked::No,
                Err(_) => Masked::Never,
            }
        };
        self.unmask(page..page + PAGE_SIZE).map(|_| masked)
    }

    /// The masked pages that `range` touches become the file's again, and read-only. Gives them.
    pub fn unmask(&mut self, range: Range<u64>) -> Result<Vec<u64>, VmmError> {
        let masked = self.masks.0.extract_if(pages_of(&range), |_, _| true);
        let pages = Vec::from_iter(masked.map(|(page, _)| page));
        for &page in &pages {
            let discard =
                Call::new(libc::SYS_madvise, &[page, PAGE_SIZE, arg(libc::MADV_DONTNEED)]);
            self.call_soon(discard)?;
            self.call_soon(protect(page, libc::PROT_READ))?;
        }
        Ok(pages)
    }

    pub(super) fn read_with_masks(
        &self,
        address: u64,
        bytes: &mut [u8],
    ) -> Result<usize, VmmError> {
        let mut done = 0;
        while done < bytes.len() {
            let (at, rest) = (address + done as u64, &mut bytes[done..]);
            let offset = index(at % PAGE_SIZE);
            let len = rest.len().min(PAGE - offset);
            match self.masks.0.get(&(at - at % PAGE_SIZE)) {
                Some(page) => rest[..len].copy_from_slice(&page[offset..][..len]),
                None if self.read_as_is(at, &mut rest[..len])? < len => break,
                None => {}
            }
            done += len;
        }
        Ok(done)
    }
}
