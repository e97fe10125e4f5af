//! No code makes the translator panic, or write outside the memory that is its own.

#![no_main]

use std::ops::Range;

use hindsight_abi::layout::{CACHE, DATA};
use hindsight_translator::{
    CacheMemory, CodeCache, CpuLevel, EntryRequest, Fetched, GuestCode, Image,
};
use hindsight_translator::{Mode, Probe, Step, View, VirtualCpu};

/// Low, within reach of the cache, and at the top of the address space.
const PLACES: [u64; 4] = [0x40_0000, 0x5555_5555_4ff0, 0x7e81_0000_0000, 0x7fff_fffe_0000];

const PROBES: [Probe; 4] = [Probe::None, Probe::Stores, Probe::Accesses, Probe::BodyLoads];

struct Bounded(Range<u64>);

impl CacheMemory for Bounded {
    fn write(&mut self, address: u64, bytes: &[u8]) {
        assert!(self.0.start <= address && address + bytes.len() as u64 <= self.0.end);
    }
}

struct Code<'a> {
    start: u64,
    bytes: &'a [u8],
    volatile: bool,
}

impl GuestCode for Code<'_> {
    fn fetch(&mut self, address: u64, into: &mut [u8]) -> Fetched {
        let rest = self.bytes.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        Fetched { len, volatile: self.volatile, counts_runs: self.volatile }
    }

    fn image(&self, address: u64) -> Option<Image> {
        let range = self.start..self.start + self.bytes.len() as u64;
        (!self.volatile && range.contains(&address)).then_some(Image {
            range,
            content: [0; 32],
            offset: 0,
        })
    }

    fn is_library(&self, _: u64) -> bool {
        false
    }

    fn checks(&self, _: Range<u64>) -> Vec<(u64, u16)> {
        Vec::new()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choices, bytes)) = input.split_first() else { return };
    let chosen = |bit: u8| choices & 1 << bit != 0;
    let (start, bytes) = (PLACES[usize::from(choices & 3)], &bytes[..bytes.len().min(4096)]);
    let mut code = Code { start, bytes, volatile: chosen(2) };
    let cpu = VirtualCpu::new(if chosen(3) { CpuLevel::Host } else { CpuLevel::V2 });
    // Without assertions it translates as for a recording.
    let has_assertions = bytes.len() % 2 == 0;
    let (mut cache, mut view) =
        (CodeCache::new(Bounded(CACHE), cpu.clone(), has_assertions), View::new(Bounded(DATA)));
    cache.set_probe(&mut view, PROBES[usize::from(choices >> 4 & 3) % PROBES.len()]);
    if chosen(6) {
        cache.set_breakpoints([start, start + 5].into());
    }
    for mode in [Mode::Normal].into_iter().chain(has_assertions.then_some(Mode::Body)) {
        let request =
            EntryRequest { mode, rip: start, indirect: chosen(7), past_breakpoint: false };
        if let Ok(entry) = cache.entry(&mut view, &mut code, request) {
            (entry..entry + 64).for_each(|host| _ = cache.recover(host));
        }
        let _ = cache.step(&view, &mut code, (mode, start), Step::ONE);
    }
    if let Some(saved) = cache.save() {
        assert!(CodeCache::new(Bounded(CACHE), cpu, chosen(7)).load(&saved));
    }
    cache.invalidate(&mut view, start..start + 1);
});
