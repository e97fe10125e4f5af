//! The VM's descriptor tables and page tables, which the VMM writes through shared memory.
//!
//! A guest address is the same address in the helper. Memory slots are mapped whole, with 2 MiB pages
//! that allow everything: the helper's own mappings enforce access. Shadow paging does not notice the VMM
//! changing an entry, so entries are only added, until a slot is deleted, which makes KVM forget them all.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_abi::kvm::{EXCEPTIONS, exception_handler};
use hindsight_abi::layout::{CACHE, DATA, PLATFORM, RUNTIME};
use hindsight_replay_log::PAGE_SIZE;
use kvm_bindings::{kvm_dtable, kvm_segment, kvm_sregs};
use zerocopy::IntoBytes;

use crate::error::{Doing, VmmError};
use crate::helper::Shared;

/// The addresses that one table of the lowest level maps.
pub const WINDOW: u64 = 1 << 30;
pub const LARGE_PAGE: u64 = 2 << 20;
/// KVM keeps pages of its own below 4 GiB.
pub const FIRST_PHYSICAL: u64 = 4 * WINDOW;
/// The first window, which holds everything of ours.
pub const OWN_WINDOW: u64 = RUNTIME.start / WINDOW * WINDOW;

/// One large page that only ring 0 can reach.
const SYSTEM: Range<u64> = PLATFORM.start..PLATFORM.start + LARGE_PAGE;
const GDT: u64 = SYSTEM.start;
const TSS: u64 = SYSTEM.start + 0x100;
const IDT: u64 = SYSTEM.start + 0x200;
const RING0_STACK_TOP: u64 = SYSTEM.start + PAGE_SIZE;
/// For the structures that ioctls write, and those too long for the scratch page.
pub const IOCTL_AREA: u64 = RING0_STACK_TOP;
/// Not mapped in the guest at all. The root comes first.
const PAGE_TABLES: Range<u64> = SYSTEM.end..PLATFORM.end;
/// Each window takes a page, and so does each 512 GiB that has one.
pub const MOST_WINDOWS: u64 = (PAGE_TABLES.end - PAGE_TABLES.start) / PAGE_SIZE - 258;

const ACTION: &str = "write a VM's tables";

// Linux's selectors.
const KERNEL_CODE: u16 = 0x10;
const USER_DATA: u16 = 0x2b;
const USER_CODE: u16 = 0x33;
const TASK: u16 = 0x40;
const TSS_LIMIT: u32 = 103;

// Accessed and dirty are preset, so that the processor never writes to the tables.
const PRESENT: u64 = 0x21;
const WRITABLE: u64 = 0x2;
const USER: u64 = 0x4;
const LARGE: u64 = 0xc0;
const NO_EXECUTE: u64 = 1 << 63;

/// The guest-physical address of something of ours.
fn physical(address: u64) -> u64 {
    address - OWN_WINDOW + FIRST_PHYSICAL
}

fn put(shared: &Shared, address: u64, words: &[u64]) -> Result<(), VmmError> {
    shared.fill(address, words.as_bytes()).doing(ACTION)
}

pub struct PageTables {
    next_page: u64,
    /// The table that each entry leads to, by the entry's address.
    tables: BTreeMap<u64, u64>,
}

impl PageTables {
    /// Maps the translator's pages, each with no more access than it needs. The tables must be zeros.
    pub fn new(shared: &Shared) -> Result<Self, VmmError> {
        let mut tables = Self { next_page: PAGE_TABLES.start + PAGE_SIZE, tables: BTreeMap::new() };
        for (range, access) in [
            (RUNTIME, USER),
            (DATA, USER | WRITABLE | NO_EXECUTE),
            (CACHE, USER),
            (SYSTEM, WRITABLE | NO_EXECUTE),
        ] {
            tables.map_with(shared, range.clone(), physical(range.start), access)?;
        }
        Ok(tables)
    }

    /// Takes out all the guest's pages.
    pub fn clear(&mut self, shared: &Shared) -> Result<(), VmmError> {
        shared.discard(PAGE_TABLES)?;
        Self::new(shared).map(|tables| *self = tables)
    }

    /// Maps `range`, which lies in one window, to the guest-physical addresses from `frames` on.
    pub fn map(&mut self, shared: &Shared, range: Range<u64>, frames: u64) -> Result<(), VmmError> {
        self.map_with(shared, range, frames, USER | WRITABLE | NO_EXECUTE)
    }

    fn map_with(
        &mut self,
        shared: &Shared,
        range: Range<u64>,
        frames: u64,
        access: u64,
    ) -> Result<(), VmmError> {
        let entry = |table: u64, shift: u32| table + 8 * (range.start >> shift & 511);
        let directory = self.table_behind(shared, entry(PAGE_TABLES.start, 39))?;
        let table = self.table_behind(shared, entry(directory, 30))?;
        let pages = 0..(range.end - range.start).div_ceil(LARGE_PAGE);
        let entries = pages.map(|page| (frames + page * LARGE_PAGE) | PRESENT | LARGE | access);
        put(shared, entry(table, 21), &entries.collect::<Vec<u64>>())
    }

    fn table_behind(&mut self, shared: &Shared, entry: u64) -> Result<u64, VmmError> {
        if let Some(&table) = self.tables.get(&entry) {
            return Ok(table);
        }
        let table = self.next_page;
        self.next_page += PAGE_SIZE;
        self.tables.insert(entry, table);
        put(shared, entry, &[physical(table) | PRESENT | WRITABLE | USER]).map(|()| table)
    }
}

/// Writes the descriptor tables, and puts `registers` in ring 3 of long mode.
pub fn describe_system(shared: &Shared, registers: &mut kvm_sregs) -> Result<(), VmmError> {
    let task =
        u64::from(TSS_LIMIT) | (TSS & 0xff_ffff) << 16 | 0x8b << 40 | (TSS >> 24 & 0xff) << 56;
    let (code, data) = (0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff);
    let ring3 = |descriptor: u64| descriptor | 3 << 45;
    let gdt = [0, 0, code, data, 0, ring3(data), ring3(code), 0, task, TSS >> 32];
    put(shared, GDT, &gdt)?;
    put(shared, TSS + 4, &[RING0_STACK_TOP])?;
    let gate = |vector| {
        let handler = exception_handler(vector);
        let low = handler & 0xffff
            | u64::from(KERNEL_CODE) << 16
            | 0x8e << 40
            | (handler >> 16 & 0xffff) << 48;
        [low, handler >> 32]
    };
    put(shared, IDT, &(0..EXCEPTIONS.into()).flat_map(gate).collect::<Vec<u64>>())?;

    let flat =
        kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..kvm_segment::default() };
    let null = kvm_segment { unusable: 1, ..kvm_segment::default() };
    registers.cs = kvm_segment { selector: USER_CODE, type_: 11, l: 1, ..flat };
    registers.ss = kvm_segment { selector: USER_DATA, type_: 3, db: 1, ..flat };
    [registers.ds, registers.es, registers.fs, registers.gs, registers.ldt] = [null; 5];
    registers.tr = kvm_segment {
        base: TSS,
        limit: TSS_LIMIT,
        selector: TASK,
        type_: 11,
        present: 1,
        ..kvm_segment::default()
    };
    registers.gdt = kvm_dtable { base: GDT, limit: TASK + 15, ..kvm_dtable::default() };
    registers.idt = kvm_dtable { base: IDT, limit: 16 * EXCEPTIONS - 1, ..kvm_dtable::default() };
    registers.cr0 = 0x8001_0033; // PG, WP, NE, ET, MP, PE
    registers.cr3 = physical(PAGE_TABLES.start);
    registers.cr4 = 0x0005_0620; // OSXSAVE, FSGSBASE, OSXMMEXCPT, OSFXSR, PAE
    registers.efer = 0xd00; // NXE, LMA, LME
    Ok(())
}
