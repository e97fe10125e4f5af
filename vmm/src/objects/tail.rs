//! The last page of a file. A mapping can store past the file's end there, and only a mapping can
//! read or write those bytes.

#![allow(unsafe_code)] // a short-lived mapping

use std::fs::File;
use std::io;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::{PAGE, index};

/// Runs `copy` on the rest of the page from `offset`, which must lie in a file of our own.
fn with_page(file: &File, offset: u64, copy: impl FnOnce(*mut u8, usize)) -> io::Result<()> {
    let (protection, skipped) = (ProtFlags::READ | ProtFlags::WRITE, index(offset) % PAGE);
    let start = offset - skipped as u64;
    // SAFETY: the kernel picks the address, so nothing of ours is replaced.
    let page =
        unsafe { mmap(std::ptr::null_mut(), PAGE, protection, MapFlags::SHARED, file, start) }?;
    copy(page.cast::<u8>().wrapping_add(skipped), PAGE - skipped);
    // SAFETY: it is the mapping just made, and nothing refers to it any more.
    Ok(unsafe { munmap(page, PAGE) }?)
}

pub fn read(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    // SAFETY: the page is mapped, no guest runs meanwhile, and the copy stays in it.
    with_page(file, offset, |rest, len| unsafe {
        rest.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len().min(len))
    })
}

pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: as in `read`.
    with_page(file, offset, |rest, len| unsafe {
        rest.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(len))
    })
}
