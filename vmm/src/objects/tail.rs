//! The last page of a file. A mapping can store past the file's end there, and only a mapping can
//! read or write those bytes.

#![allow(unsafe_code)] // a short-lived mapping

use std::fs::File;
use std::io;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::{PAGE, index};

/// Runs `copy` on the rest of the page from `offset`.
fn with_page<T>(
    file: &File,
    offset: u64,
    (protection, sharing): (ProtFlags, MapFlags),
    copy: impl FnOnce(*mut u8, usize) -> T,
) -> io::Result<T> {
    let skipped = index(offset) % PAGE;
    let start = offset - skipped as u64;
    // SAFETY: the kernel picks the address, so nothing of ours is replaced.
    let page = unsafe { mmap(std::ptr::null_mut(), PAGE, protection, sharing, file, start) }?;
    let result = copy(page.cast::<u8>().wrapping_add(skipped), PAGE - skipped);
    // SAFETY: it is the mapping just made, and nothing refers to it any more.
    unsafe { munmap(page, PAGE) }?;
    Ok(result)
}

/// What a mapping shows from `offset` to the end of that page. It fails if the page is not in the
/// file, which anyone may have truncated.
pub fn read(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    with_page(file, offset, (ProtFlags::READ, MapFlags::PRIVATE), |rest, iov_len| {
        let mut bytes = vec![0_u8; iov_len];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len };
        let mapped = libc::iovec { iov_base: rest.cast(), iov_len };
        // SAFETY: `local` is `bytes`. The kernel makes the copy, so a bus error is only an errno.
        match unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &mapped, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(bytes),
        }
    })?
}

/// The page must lie in a file of our own.
pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: the page is mapped and in the file, no guest runs meanwhile, and the copy stays in it.
    with_page(file, offset, (ProtFlags::WRITE, MapFlags::SHARED), |rest, len| unsafe {
        rest.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(len))
    })
}
