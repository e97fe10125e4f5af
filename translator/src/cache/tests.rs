//! These tests run no code. They follow it through the cache's memory with iced's decoder.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_abi::Slot;
use hindsight_abi::layout::{COLD, HOT};
use iced_x86::{Code, Decoder, DecoderOptions};

use super::unit::UnitId;
use super::{CacheMemory, CodeCache, EntryRequest, MOST_AHEAD, Step, View};
use crate::block::Probe;
use crate::cpu::{CpuLevel, VirtualCpu};
use crate::exit::{ExitKind, Mode};
use crate::guest::{Fetched, GuestCode, Image, Unfetchable};

const START: u64 = 0x40_0000;
const PAGE: u64 = 0x1000;
const SYSCALL: ExitKind = ExitKind::Syscall { len: 2 };

/// Keeps the bytes of short writes, which is all but those that clear tables.
#[derive(Clone, Default)]
struct Memory(BTreeMap<u64, u8>);

impl CacheMemory for Memory {
    fn write(&mut self, address: u64, bytes: &[u8]) {
        if (bytes.len() as u64) < PAGE {
            self.0.extend((address..).zip(bytes.iter().copied()));
        }
    }
}

/// Guest code from [`START`] on.
struct Guest {
    bytes: Vec<u8>,
    /// If it is an image, something to tell its content by.
    content: Option<u8>,
}

impl Guest {
    /// Each page has `mov al, MARK` and a jump to the next page. The last has `syscall` for the jump.
    fn with_marks(marks: &[u8], content: Option<u8>) -> Self {
        let mut bytes = Vec::new();
        for (page, &mark) in marks.iter().enumerate() {
            bytes.resize(page * 0x1000, 0xcc);
            bytes.extend([0xb0, mark]);
            let is_last = page + 1 == marks.len();
            bytes.extend(if is_last { &[0x0f, 0x05][..] } else { &[0xe9, 0xf9, 0x0f, 0, 0] });
        }
        Self { bytes, content }
    }
}

impl GuestCode for Guest {
    fn fetch(&mut self, address: u64, into: &mut [u8]) -> Fetched {
        let rest = self.bytes.get(usize::try_from(address - START).unwrap()..).unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        Fetched { len, volatile: false, counts_runs: false }
    }

    fn image(&self, address: u64) -> Option<Image> {
        let range = START..START + self.bytes.len() as u64;
        let content = self.content.filter(|_| range.contains(&address))?;
        Some(Image { range, content: [content; 32], offset: 0 })
    }

    fn is_library(&self, _: u64) -> bool {
        false
    }

    fn checks(&self, _: Range<u64>) -> Vec<(u64, u16)> {
        Vec::new()
    }
}

struct Space {
    view: View<Memory>,
    guest: Guest,
}

impl Space {
    fn new(guest: Guest) -> Self {
        Self { view: View::new(Memory::default()), guest }
    }

    fn with_image(marks: &[u8], content: u8) -> Self {
        Self::new(Guest::with_marks(marks, Some(content)))
    }

    fn enter(&mut self, cache: &mut CodeCache<Memory>, rip: u64) -> u64 {
        cache.entry(&mut self.view, &mut self.guest, request(rip)).unwrap()
    }

    fn run(&mut self, cache: &mut CodeCache<Memory>, rip: u64) -> (Vec<u8>, u64, ExitKind) {
        let entry = self.enter(cache, rip);
        follow(cache, entry)
    }
}

fn request(rip: u64) -> EntryRequest {
    EntryRequest { mode: Mode::Normal, rip, indirect: false, past_breakpoint: false }
}

fn new_cache(assertions: bool) -> CodeCache<Memory> {
    CodeCache::new(Memory::default(), VirtualCpu::new(CpuLevel::V2), assertions)
}

/// Follows jumps from `host` to an exit. Gives the marks on the way, and the exit's `rip` and kind.
fn follow(cache: &CodeCache<Memory>, mut host: u64) -> (Vec<u8>, u64, ExitKind) {
    let mut marks = Vec::new();
    for _ in 0..1000 {
        let byte = |address| cache.memory().0.get(&address).copied().unwrap_or(0);
        let bytes: Vec<u8> = (host..host + 15).map(byte).collect();
        let instruction = Decoder::with_ip(64, &bytes, host, DecoderOptions::NONE).decode();
        host = instruction.next_ip();
        match instruction.code() {
            Code::Nop_rm32 => {}
            Code::Mov_r8_imm8 => marks.push(instruction.immediate8()),
            Code::Jmp_rel32_64 => host = instruction.near_branch64(),
            Code::Mov_rm32_imm32
                if instruction.ip_rel_memory_address() == Slot::SyscallSite.address() => {}
            Code::Mov_rm32_imm32 if instruction.ip_rel_memory_address() == Slot::Exit.address() => {
                let exit = cache.exit(instruction.immediate32()).unwrap();
                return (marks, exit.rip, exit.kind);
            }
            other => panic!("{other:?} after {marks:?}"),
        }
    }
    panic!("the code loops");
}

#[test]
fn a_branch_leaves_the_cache_until_its_target_is_translated() {
    let marks: Vec<u8> = (0..20).collect();
    for content in [None, Some(1)] {
        let (mut cache, mut space) =
            (new_cache(false), Space::new(Guest::with_marks(&marks, content)));
        let (seen, rip, kind) = space.run(&mut cache, START);
        assert_eq!((&seen[..], kind), (&marks[..=MOST_AHEAD], ExitKind::Continue));
        assert_eq!(rip, START + seen.len() as u64 * PAGE);
        space.enter(&mut cache, rip);
        assert_eq!(space.run(&mut cache, START), (marks.clone(), START + 19 * PAGE + 2, SYSCALL));
    }
}

#[test]
fn spaces_share_only_equal_images_with_equal_probes() {
    let mut cache = new_cache(false);
    let first = Space::with_image(&[1], 1).enter(&mut cache, START);
    assert_eq!(Space::with_image(&[1], 1).enter(&mut cache, START), first);
    assert_eq!(Space::with_image(&[2], 2).run(&mut cache, START).0, [2]);
    for mark in [3, 4] {
        assert_eq!(Space::new(Guest::with_marks(&[mark], None)).run(&mut cache, START).0, [mark]);
    }
    let mut watched = Space::with_image(&[1], 1);
    assert_eq!(watched.enter(&mut cache, START), first);
    cache.set_probe(&mut watched.view, Probe::Stores);
    assert_ne!(watched.enter(&mut cache, START), first);
}

#[test]
fn invalidating_a_byte_unlinks_its_blocks_and_keeps_the_others() {
    let (mut cache, mut space) =
        (new_cache(false), Space::new(Guest::with_marks(&[1, 2, 3], None)));
    let first = space.enter(&mut cache, START);
    cache.invalidate(&mut space.view, START + PAGE + 100..START + 2 * PAGE);
    assert_eq!(follow(&cache, first).0, [1, 2, 3]);
    space.guest = Guest::with_marks(&[1, 9, 3], None);
    cache.invalidate(&mut space.view, START + PAGE + 1..START + PAGE + 2);
    assert_eq!(follow(&cache, first), (vec![1], START + PAGE, ExitKind::Continue));
    space.enter(&mut cache, START + PAGE);
    assert_eq!(follow(&cache, first).0, [1, 9, 3]);
}

#[test]
fn a_space_that_replaces_an_image_changes_no_code_of_another() {
    let (mut cache, mut space) = (new_cache(false), Space::with_image(&[1, 2], 1));
    let shared = space.enter(&mut cache, START);
    space.guest = Guest::with_marks(&[3, 4], Some(2));
    cache.invalidate(&mut space.view, START..START + 1);
    assert_eq!(space.run(&mut cache, START).0, [3, 4]);
    assert_eq!(follow(&cache, shared).0, [1, 2]);
}

#[test]
fn a_breakpoint_stops_linked_code_until_it_is_removed() {
    let (mut cache, mut space) = (new_cache(false), Space::with_image(&[1, 2, 3], 1));
    let rip = START + PAGE;
    space.enter(&mut cache, START);
    cache.set_breakpoints([rip].into());
    assert_eq!(space.run(&mut cache, START), (vec![1], rip, ExitKind::Breakpoint));

    let past = EntryRequest { past_breakpoint: true, ..request(rip) };
    let entry = cache.entry(&mut space.view, &mut space.guest, past).unwrap();
    assert_eq!(follow(&cache, entry).0, [2, 3]);

    cache.set_breakpoints([].into());
    space.enter(&mut cache, rip);
    assert_eq!(space.run(&mut cache, START).0, [1, 2, 3]);
}

#[test]
fn a_step_ignores_breakpoints_and_always_leaves_the_cache() {
    let (mut cache, mut space) = (new_cache(false), Space::with_image(&[1, 2], 1));
    cache.set_breakpoints([START].into());
    space.enter(&mut cache, START + PAGE);
    for (instructions, end) in [(1, START + 2), (10, START + PAGE)] {
        let (from, step) = ((Mode::Normal, START), Step { instructions, ..Step::ONE });
        let (entry, _) = cache.step(&space.view, &mut space.guest, from, step).unwrap();
        assert_eq!(follow(&cache, entry), (vec![1], end, ExitKind::Continue));
        assert_eq!(cache.recover(entry).unwrap().rip, START);
    }
}

#[test]
fn a_fault_is_mapped_back_to_its_instruction() {
    let bytes = vec![0xb0, 1, 0x90, 0xb0, 2, 0xb0, 3, 0x0f, 0x05]; // The NOP is not copied.
    let (mut cache, mut space) = (new_cache(false), Space::new(Guest { bytes, content: None }));
    let entry = space.enter(&mut cache, START);
    let rips = [0, 2, 4].map(|offset| cache.recover(entry + offset).unwrap().rip);
    assert_eq!(rips, [START, START + 3, START + 5]);
    assert_eq!([0, HOT.end - 1, COLD.start].map(|host| cache.recover(host)), [None; 3]);
}

#[test]
fn a_cut_instruction_is_a_fault_only_when_it_is_reached() {
    let (mut cache, mut space) = (new_cache(false), Space::with_image(&[1, 2], 1));
    space.guest.bytes.truncate(0x1001);
    assert_eq!(space.run(&mut cache, START), (vec![1], START + PAGE, ExitKind::Continue));
    let entry = cache.entry(&mut space.view, &mut space.guest, request(START + PAGE));
    assert_eq!(entry, Err(Unfetchable { address: START + PAGE + 1 }));
}

#[test]
fn a_cache_that_runs_out_of_units_is_flushed_and_goes_on() {
    let (mut cache, mut old) = (new_cache(false), Space::with_image(&[1], 1));
    old.enter(&mut cache, START);
    for _ in 0..UnitId::COUNT {
        assert_eq!(Space::new(Guest::with_marks(&[2], None)).run(&mut cache, START).0, [2]);
    }
    assert_eq!(cache.generation, 1);
    assert_eq!(old.run(&mut cache, START).0, [1]);
}

fn reload(cache: &CodeCache<Memory>, assertions: bool) -> CodeCache<Memory> {
    let mut loaded = CodeCache::new(cache.memory().clone(), cache.cpu.clone(), assertions);
    assert!(loaded.load(&cache.save().unwrap()));
    loaded
}

#[test]
fn a_loaded_cache_translates_nothing_again() {
    let mut cache = new_cache(false);
    let result = Space::with_image(&[1, 2], 1).run(&mut cache, START);
    let mut loaded = reload(&cache, true);
    assert_eq!(loaded.usage().used, 0);
    assert_eq!(Space::with_image(&[1, 2], 1).run(&mut loaded, START), result);
    assert_eq!((loaded.extents(), loaded.usage().used), (cache.extents(), cache.usage().all));
}

#[test]
fn saved_code_that_skips_a_site_is_not_used_with_assertions() {
    let site_and_syscall = [0x4f, 0x0f, 0x1f, 0x84, 0xa5, 0, 0, 0, 0, 0x0f, 0x05];
    let space = || Space::new(Guest { bytes: site_and_syscall.into(), content: Some(1) });
    let mut cache = new_cache(false);
    let skipping = space().enter(&mut cache, START);
    assert_eq!(space().enter(&mut reload(&cache, false), START), skipping);
    let mut asserting = reload(&cache, true);
    assert_ne!(space().enter(&mut asserting, START), skipping);
    assert!(asserting.has_bodies() && !cache.has_bodies());
}

#[test]
fn a_debugged_cache_is_not_saved_and_a_used_one_loads_nothing() {
    let mut cache = new_cache(false);
    Space::with_image(&[1], 1).enter(&mut cache, START);
    let saved = cache.save().unwrap();
    assert!(!cache.load(&saved));
    assert!(!new_cache(false).load(&saved[..saved.len() - 1]));
    cache.set_breakpoints([START].into());
    assert_eq!(cache.save(), None);
}
