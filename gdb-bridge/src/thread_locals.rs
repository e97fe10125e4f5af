//! Where a thread keeps a file's thread-local variables.
//!
//! gdb would ask libthread_db, which must match the program's C library and so would have to come from
//! the recording. No code from a recording runs on the host, so the structures are read here. They are
//! those of variant II in Drepper's "ELF Handling For Thread-Local Storage".

use std::collections::BTreeMap;

use hindsight_symbols::ThreadLocalClues;
use hindsight_vmm::Pid;

use crate::debuggee::Debuggee;
use crate::inferior::{Inferior, Library};
use crate::text::thread_id;

/// The `lm` of the program itself. A library's is the address of its dynamic section.
pub(crate) const PROGRAM: u64 = 1;
/// Where the thread's vector of blocks is named, from the thread pointer.
pub(crate) const VECTOR: u64 = 8;
/// glibc's entries have two words. The first holds the generation, and the one before it the length.
pub(crate) const GLIBC_ENTRY_BYTES: u64 = 16;
/// musl's have one, and the first holds the length.
pub(crate) const MUSL_ENTRY_BYTES: u64 = 8;
const UNALLOCATED: u64 = u64::MAX;
/// Of `l_ld` in `struct link_map`, which <link.h> makes public.
const LINK_MAP_DYNAMIC: u64 = 16;
/// The program may have overwritten the loader's lists.
const MAX_SLOTS: u64 = 1 << 14;

/// The reply to `qGetTLSAddr:THREAD,OFFSET,LM`. LM is what the list of libraries gave, or 0 for
/// a program that has none.
pub(crate) fn answer(packet: &[u8], inferior: &mut Inferior) -> Option<Vec<u8>> {
    let fields = str::from_utf8(packet.strip_prefix(b"qGetTLSAddr:")?).ok()?;
    let [thread, offset, file] = fields.split(',').collect::<Vec<_>>()[..] else { return None };
    let [offset, file] = [offset, file].map(|digits| u64::from_str_radix(digits, 16).ok());
    let address = block(inferior, thread_id(thread)?, file?).zip(offset);
    let reply = address.map(|(block, offset)| format!("{:x}", block.wrapping_add(offset)));
    Some(reply.unwrap_or_else(|| "E01".to_owned()).into())
}

/// None if the thread has no block for the file yet.
pub(crate) fn block(inferior: &mut Inferior, tid: Pid, dynamic: u64) -> Option<u64> {
    let pointer = Some(inferior.registers(tid)?.general.fs_base).filter(|&base| base != 0)?;
    if matches!(dynamic, 0 | PROGRAM) {
        return pointer.checked_sub(inferior.program_layout()?.thread_local_distance?);
    }
    let libraries = inferior.libraries();
    let library = libraries.iter().find(|library| library.dynamic == dynamic)?;
    let mut thread = Thread { inferior, pointer };
    match thread.glibc_slot(&glibc_symbols(&libraries), dynamic) {
        Some(slot) => thread.glibc_block(&slot),
        None => thread.block_by_relocations(library, is_musl(&libraries)),
    }
}

pub(crate) fn is_musl(libraries: &[Library]) -> bool {
    libraries.iter().any(|library| library.path.contains("/ld-musl-"))
}

/// Addresses in memory. A copy of glibc in another namespace comes later, and is not the loader's.
fn glibc_symbols(libraries: &[Library]) -> BTreeMap<String, u64> {
    let mut symbols = BTreeMap::new();
    for library in libraries {
        let file = library.path.rsplit('/').next().unwrap_or_default();
        if ["ld-", "libc.", "libc-", "libpthread"].iter().any(|start| file.starts_with(start)) {
            for (name, address) in clues(library).glibc_symbols {
                symbols.entry(name).or_insert(address.wrapping_add(library.bias));
            }
        }
    }
    symbols
}

fn clues(library: &Library) -> ThreadLocalClues {
    ThreadLocalClues::read(&library.stored).unwrap_or_default()
}

/// What glibc's loader knows of one file.
struct Slot {
    index: u64,
    /// A vector older than this may still hold the block of an unloaded file at the index.
    generation: u64,
    /// Positive if every thread has the block at this distance below its pointer.
    distance: i64,
}

struct Thread<'a, 'b> {
    inferior: &'a mut Inferior<'b>,
    pointer: u64,
}

impl Thread<'_, '_> {
    fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        let (Inferior { timeline, space, .. }, mut bytes) = (&mut *self.inferior, [0; 8]);
        let is_read = timeline.read_all(*space, base.wrapping_add(offset), &mut bytes);
        is_read.then(|| u64::from_le_bytes(bytes))
    }

    /// Since 2.34, glibc exports the offsets of the private fields that lead to it.
    fn glibc_slot(&mut self, symbols: &BTreeMap<String, u64>, dynamic: u64) -> Option<Slot> {
        // A description is three 32-bit words: bits, count and offset.
        let mut offset =
            |field: &str| Some(self.word(*symbols.get(&format!("_thread_db_{field}"))?, 4)? >> 32);
        let first = offset("rtld_global__dl_tls_dtv_slotinfo_list")?;
        let (len, next) = (offset("dtv_slotinfo_list_len")?, offset("dtv_slotinfo_list_next")?);
        let (slots, distance) =
            (offset("dtv_slotinfo_list_slotinfo")?, offset("link_map_l_tls_offset")?);
        let (generation, map) = (offset("dtv_slotinfo_gen")?, offset("dtv_slotinfo_map")?);

        let mut list = self.word(*symbols.get("_rtld_global")?, first)?;
        let mut list_start = 0;
        for index in 0..MAX_SLOTS {
            if index - list_start == self.word(list, len)? {
                (list, list_start) = (self.word(list, next)?, index);
            }
            let slot = list.wrapping_add(slots + (index - list_start) * GLIBC_ENTRY_BYTES);
            let map = self.word(slot, map)?;
            if self.word(map, LINK_MAP_DYNAMIC) == Some(dynamic) {
                let distance = self.word(map, distance)?.cast_signed();
                return Some(Slot { index, generation: self.word(slot, generation)?, distance });
            }
        }
        None
    }

    fn glibc_block(&mut self, slot: &Slot) -> Option<u64> {
        if slot.distance > 0 {
            return self.pointer.checked_sub(slot.distance.cast_unsigned());
        }
        let vector = self.word(self.pointer, VECTOR)?;
        let is_current = self.word(vector, 0)? >= slot.generation;
        is_current.then(|| self.entry(slot.index, GLIBC_ENTRY_BYTES))?
    }

    /// For any other C library: from what the loader wrote for the file's own code to use.
    fn block_by_relocations(&mut self, library: &Library, is_musl: bool) -> Option<u64> {
        let clues = clues(library);
        if let Some((word, offset)) = clues.distance_word {
            let distance = self.word(library.bias, word).filter(|word| word.cast_signed() < 0)?;
            return Some(self.pointer.wrapping_add(distance).wrapping_sub(offset));
        }
        let index = self.word(library.bias, clues.index_word?)?;
        self.entry(index, if is_musl { MUSL_ENTRY_BYTES } else { GLIBC_ENTRY_BYTES })
    }

    fn entry(&mut self, index: u64, entry_bytes: u64) -> Option<u64> {
        let vector = self.word(self.pointer, VECTOR)?;
        let before = if entry_bytes == GLIBC_ENTRY_BYTES { GLIBC_ENTRY_BYTES } else { 0 };
        let len = self.word(vector.wrapping_sub(before), 0)?;
        let block = self.word(vector, index.checked_mul(entry_bytes)?)?;
        ((1..=len).contains(&index) && block != 0 && block != UNALLOCATED).then_some(block)
    }
}
