//! The files that the kernel starts with: this program, and the command for it to run.

use core::ffi::CStr;
use core::{iter, slice};

use crate::linux::{Errno, Fd, O_RDONLY};
use crate::strings::{Strings, Text};

pub const INIT: &CStr = c"/init";
const COMMAND: &CStr = c"/command";

pub struct Command {
    /// Standard output and error are one file, so what is written to them must keep its order.
    pub has_one_output: bool,
    pub directory: &'static CStr,
    pub program: &'static CStr,
    pub arguments: Strings,
    pub environment: Strings,
}

impl Command {
    /// Its file is these strings, of which the first has two numbers.
    fn strings<'a>(&self, counts: &'a Text) -> impl Iterator<Item = &'a [u8]> + Clone {
        let lists = self.arguments.iter().chain(self.environment.iter());
        let strings = [self.directory, self.program].into_iter().chain(lists);
        iter::once(counts.as_c_str().to_bytes_with_nul())
            .chain(strings.map(|it| it.to_bytes_with_nul()))
    }

    pub fn read() -> Result<Self, Errno> {
        let bytes = Fd::open(COMMAND, O_RDONLY)?.tail(usize::MAX)?;
        let strings = bytes.split_inclusive(|&byte| byte == 0);
        let mut strings = strings.map(|it| CStr::from_bytes_with_nul(it).unwrap_or_default());
        let [counts, directory, program] = [(); 3].map(|()| strings.next().unwrap_or_default());
        let counts = counts.to_str().unwrap_or_default().split_once(' ');
        let (outputs, count) = counts.unwrap_or_default();
        let count = count.parse().unwrap_or_default();
        Ok(Self {
            has_one_output: outputs == "1",
            directory,
            program,
            arguments: Strings::collect(strings.clone().take(count))?,
            environment: Strings::collect(strings.skip(count))?,
        })
    }
}

/// A cpio archive in the `newc` format.
pub fn make(command: &Command) -> Result<Fd, Errno> {
    let archive = Fd::in_memory(c"initramfs")?;
    let outputs = if command.has_one_output { 1 } else { 2 };
    let counts = Text::format(format_args!("{outputs} {}", command.arguments.iter().count()));
    add(archive, INIT, iter::once(own_image()))?;
    add(archive, COMMAND, command.strings(&counts))?;
    add(archive, c"TRAILER!!!", iter::empty())?;
    Ok(archive)
}

fn add<'a>(
    archive: Fd,
    name: &CStr,
    mut parts: impl Iterator<Item = &'a [u8]> + Clone,
) -> Result<(), Errno> {
    const EXECUTABLE_FILE: u32 = 0o100_755;
    let (name, len) = (name.to_bytes_with_nul(), parts.clone().map(<[u8]>::len).sum::<usize>());
    let header = Text::format(format_args!(
        "070701{0:08x}{EXECUTABLE_FILE:08x}{0:016x}{1:08x}{0:08x}{len:08x}{0:032x}{2:08x}{0:08x}",
        0,
        1,
        name.len()
    ));
    let pad = |len: usize| archive.write_all(&[0; 3][..len.next_multiple_of(4) - len]);
    archive.write_all(header.as_bytes())?;
    archive.write_all(name)?;
    pad(header.as_bytes().len() + name.len())?;
    parts.try_for_each(|part| archive.write_all(part))?;
    pad(len)
}

fn own_image() -> &'static [u8] {
    unsafe extern "C" {
        static image_start: u8;
        static image_end: u8;
    }
    let (start, end) = (&raw const image_start, &raw const image_end);
    // SAFETY: image.ld puts them around the one segment, which is never written.
    unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
}
