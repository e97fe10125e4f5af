//! The recorder's own heap.

#![allow(unsafe_code)] // a function of glibc's that has no safe wrapper

/// Gives its free pages back to Linux. glibc keeps those that lie between live blocks, in the arena of each thread.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and the locks that it needs.
    unsafe {
        libc::malloc_trim(0);
    }
}
