//! The host's vDSO, which a real process keeps so that the runtime can read the clock.
//!
//! Its mappings lie alike in every process, so the recorder's own show what a helper has.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hindsight_abi::layout::HOST_VDSO;
use object::{Object, ObjectSymbol};

use crate::error::VmmError;
use crate::helper::batch::Call;
use crate::helper::{Helper, arg};
use crate::index;

pub struct HostVdso {
    /// Its mappings, as offsets from the first. Its data comes before its code.
    parts: Vec<Range<u64>>,
    /// The offset of its ELF header.
    image: u64,
    /// That of `clock_gettime`.
    pub clock: u64,
}

impl HostVdso {
    pub fn find() -> Option<Self> {
        let maps = std::fs::read("/proc/self/maps").ok()?;
        let (mut parts, mut image) = (Vec::new(), None);
        for line in String::from_utf8_lossy(&maps).lines() {
            let (range, name) = (line.split(' ').next()?, line.split_whitespace().nth(5));
            if name.is_some_and(|name| name == "[vdso]" || name.starts_with("[vvar")) {
                let ends = range.split_once('-').map(<[&str; 2]>::from)?;
                let [start, end] = ends.map(|digits| u64::from_str_radix(digits, 16).ok());
                parts.push(start?..end?);
                image = image.or((name == Some("[vdso]")).then_some(start?..end?));
            }
        }
        let (image, first) = (image?, parts.first()?.start);
        let mut bytes = vec![0; index(image.end - image.start)];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, image.start).ok()?;
        let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*bytes).ok()?;
        let clock = file.dynamic_symbols().find(|it| it.name() == Ok("__vdso_clock_gettime"))?;
        let parts = Vec::from_iter(parts.iter().map(|part| part.start - first..part.end - first));
        let image = image.start - first;
        let fits = parts.last()?.end <= HOST_VDSO.end - HOST_VDSO.start;
        fits.then_some(Self { parts, image, clock: image + clock.address() })
    }

    /// Where a helper that has just been started has it.
    fn start_in(&self, helper: &Helper) -> u64 {
        helper.shared().control().host_vdso.get().wrapping_sub(self.image)
    }

    /// Moves it to its place in such a helper. If Linux has sealed it (`mseal(2)`), gives where it stays.
    pub fn move_in(&self, helper: &Helper) -> Result<Option<Range<u64>>, VmmError> {
        let (start, flags) =
            (self.start_in(helper), arg(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED));
        let calls = Vec::from_iter(self.parts.iter().map(|part| {
            let (from, len) = (start.wrapping_add(part.start), part.end - part.start);
            Call::new(libc::SYS_mremap, &[from, len, len, flags, HOST_VDSO.start + part.start])
        }));
        let moved = helper.batch(&calls)?;
        helper.shared().settings().has_host_vdso.set(moved.is_ok().into());
        let is_sealed = moved.is_err_and(|error| error.raw_os_error() == Some(libc::EPERM));
        Ok(self.parts.last().filter(|_| is_sealed).map(|last| start..start + last.end))
    }
}
