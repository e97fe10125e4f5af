//! Text and lists of strings, with no allocator.

use core::ffi::{CStr, c_char};
use core::fmt::{self, Write};

use crate::linux::{self, Errno};

/// Pointers to strings that are never freed, up to a null one, as `execve` takes them.
#[derive(Clone, Copy)]
pub struct Strings(*const *const c_char);

impl Strings {
    /// # Safety
    /// There is such a list at `start`.
    pub unsafe fn at(start: *const *const c_char) -> Self {
        Self(start)
    }

    pub fn collect(strings: impl Iterator<Item = &'static CStr> + Clone) -> Result<Self, Errno> {
        let len = (strings.clone().count() + 1) * size_of::<usize>();
        let memory = linux::allocate(len)?;
        for (slot, string) in memory.as_chunks_mut().0.iter_mut().zip(strings) {
            *slot = string.as_ptr().expose_provenance().to_ne_bytes();
        }
        Ok(Self(memory.as_ptr().cast()))
    }

    pub fn iter(self) -> impl Iterator<Item = &'static CStr> + Clone {
        // SAFETY: no pointer past the null one is read, and each before it leads to a string.
        (0..).map_while(move |index| unsafe {
            self.0.add(index).read().as_ref().map(|it| CStr::from_ptr(it))
        })
    }

    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }
}

/// One line or name. What does not fit is dropped.
pub struct Text {
    bytes: [u8; 256],
    len: usize,
}

impl Text {
    pub fn format(arguments: fmt::Arguments) -> Self {
        let mut text = Self { bytes: [0; _], len: 0 };
        let _ = text.write_fmt(arguments);
        text
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let len = text.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..len].copy_from_slice(&text.as_bytes()[..len]);
        self.len += len;
        Ok(())
    }
}
