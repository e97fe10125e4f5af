//! Guest memory as the fast path reaches it: only through the windows that the VMM has given.

use core::arch::asm;

use hindsight_abi::call::{Memory, Output};
use hindsight_abi::fast_path::{MOST_OUTPUTS, Use};
use hindsight_abi::layout::BEGUN;

use super::{Slow, calls, given};
use crate::shared::{pointer, view};

const PATH_MAX: u64 = 4096;

/// Both ranges are in windows, or are the runtime's own.
#[inline(always)]
pub fn copy(to: u64, from: u64, len: u64) {
    // A string instruction is slow to start.
    if len <= 64 {
        let words = len / 8 * 8;
        for offset in (0..words).step_by(8) {
            // SAFETY: the caller has checked both ranges. It is assembly so that it stays a loop.
            unsafe {
                asm!(
                    "mov {word}, [{from}]", "mov [{to}], {word}",
                    word = out(reg) _, from = in(reg) from + offset, to = in(reg) to + offset,
                    options(nostack, preserves_flags),
                );
            }
        }
        for offset in words..len {
            // SAFETY: as above.
            unsafe {
                pointer::<u8>(to + offset).write_volatile(pointer::<u8>(from + offset).read());
            }
        }
        return;
    }
    // SAFETY: the caller has checked both ranges.
    unsafe {
        asm!(
            "rep movsb",
            inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

/// A `T` that a window or the runtime's own memory holds.
#[inline(always)]
pub fn read<T: Copy>(address: u64) -> T {
    // SAFETY: the caller has checked the address, and only asks for integers.
    unsafe { pointer::<T>(address).read_unaligned() }
}

/// The same for storing one.
#[inline(always)]
pub fn write<T: Copy>(address: u64, value: T) {
    // SAFETY: the caller has checked the address.
    unsafe { pointer::<T>(address).write_unaligned(value) }
}

/// Requires a window on the `len` bytes at `start`, and gives its end.
#[inline]
pub fn window(start: u64, len: u64, wanted: Use) -> Result<u64, Slow> {
    for window in given().windows.iter().take(given().window_count.get() as usize) {
        let end = window.end.get();
        let holds = window.start.get() <= start && start < end && len <= end - start;
        if holds && window.allowed.get() >= wanted as u64 {
            return Ok(end);
        }
    }
    calls().wanted_start.set(start);
    calls().wanted_len.set(len);
    Err(Slow)
}

#[inline]
pub fn require(start: u64, len: u64, wanted: Use) -> Result<(), Slow> {
    if len == 0 { Ok(()) } else { window(start, len, wanted).map(drop) }
}

/// The guest's string at `start`, without its terminator.
pub fn string(start: u64) -> Result<&'static [u8], Slow> {
    let most = (window(start, 1, Use::Load)? - start).min(PATH_MAX);
    let len = (0..most).position(|offset| read::<u8>(start + offset) == 0).ok_or(Slow)?;
    // SAFETY: it lies in a window, and no thread that could change it runs while the caller looks at it.
    Ok(unsafe { core::slice::from_raw_parts(pointer(start), len) })
}

/// Hands out the thread's scratch memory, and lists the outputs where the kernel can find them.
pub struct Scratch {
    used: u64,
    outputs: usize,
}

impl Scratch {
    pub fn new() -> Self {
        Self { used: 0, outputs: 0 }
    }

    #[inline]
    fn take(&mut self, len: u64) -> Result<u64, Slow> {
        let start = self.used;
        self.used += len.next_multiple_of(16);
        if self.used > given().scratch_len.get() {
            calls().wanted_scratch.set(self.used);
            return Err(Slow);
        }
        Ok(given().scratch.get() + start)
    }

    pub fn output_count(&self) -> usize {
        self.outputs
    }

    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = Output> {
        let listed = view(BEGUN).outputs.iter().take(self.outputs);
        listed.map(|words| Output::from_words(core::array::from_fn(|index| words[index].get())))
    }
}

impl Memory for Scratch {
    type Error = Slow;

    #[inline]
    fn input(&mut self, at: u64, len: u64) -> Result<u64, Slow> {
        require(at, len, Use::Input).map(|()| at)
    }

    fn control(&mut self, _: u64, _: u64) -> Result<u64, Slow> {
        Err(Slow)
    }

    fn load(&mut self, at: u64, len: u64) -> Result<u64, Slow> {
        require(at, len, Use::Load)?;
        Ok(if len == 4 { read::<u32>(at).into() } else { read(at) })
    }

    fn copy(&mut self, at: u64, len: u64) -> Result<u64, Slow> {
        require(at, len, Use::Load)?;
        self.take(len).inspect(|&to| copy(to, at, len))
    }

    fn patch(&mut self, at: u64, value: u64) {
        write(at, value);
    }

    #[inline]
    fn place(&mut self, output: &mut Output, preset: bool) -> Result<(), Slow> {
        require(output.guest, output.room, Use::Store)?;
        output.host = self.take(output.room)?;
        if preset {
            copy(output.host, output.guest, output.room);
        }
        Ok(())
    }

    #[inline]
    fn expose(&mut self, _: &mut Output) -> Result<(), Slow> {
        Ok(())
    }

    #[inline]
    fn add(&mut self, output: Output) -> Result<(), Slow> {
        if self.outputs == MOST_OUTPUTS {
            return Err(Slow);
        }
        require(output.guest, output.room, Use::Store)?;
        let words = &view(BEGUN).outputs[self.outputs % MOST_OUTPUTS];
        words.iter().zip(output.to_words()).for_each(|(word, value)| word.set(value));
        self.outputs += 1;
        Ok(())
    }

    fn descriptor_end(&self) -> i32 {
        given().descriptor_end.get().cast_signed()
    }
}
