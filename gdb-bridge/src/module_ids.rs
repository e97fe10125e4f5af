//! Thread-local variables for gdb 17 and later, which no longer ask with `qGetTLSAddr`.
//!
//! Such a gdb guesses each file's module id from the order in which it heard of the files
//! (`tls_maybe_fill_slot` in its `solib-svr4.c`). It then reads the address of the thread's vector of
//! blocks, and at once that entry of the vector. The guess is wrong if it did not see every `dlclose`, as
//! after a `goto`, and the entry may be stale, so it would show another variable's bytes. Hence the same
//! guess is made here, and the second of those two reads gets the block of the file that gdb means.

use hindsight_vmm::Pid;

use crate::debuggee::Debuggee;
use crate::inferior::{Inferior, Library};
use crate::text::hex;
use crate::thread_locals::{self, GLIBC_ENTRY_BYTES, MUSL_ENTRY_BYTES, PROGRAM, VECTOR};

/// A file's path, and its `lm` in the list of libraries.
type Module = (String, u64);

#[derive(Default)]
pub(crate) struct ModuleIds {
    /// By id, from 1. gdb keeps these across an `exec`.
    slots: Vec<Option<Module>>,
    has_begun: bool,
    is_musl: bool,
    /// The thread whose vector the previous packet asked for, and that vector's address.
    awaited: Option<(Pid, u64)>,
}

impl ModuleIds {
    /// gdb is about to get this list.
    pub fn note_list(&mut self, libraries: &[Library], program_has_locals: bool) {
        if !self.has_begun && !libraries.is_empty() {
            self.has_begun = true;
            self.slots.extend(program_has_locals.then(|| Some((String::new(), PROGRAM))));
        }
        self.is_musl = thread_locals::is_musl(libraries);
        let listed = libraries.iter().filter(|library| library.has_thread_locals);
        let listed: Vec<Module> = listed.map(|it| (it.path.clone(), it.dynamic)).collect();
        for slot in &mut self.slots {
            slot.take_if(|module| module.1 != PROGRAM && !listed.contains(module));
        }
        for module in listed.into_iter().map(Some) {
            if !self.slots.contains(&module) {
                match self.slots.iter_mut().find(|slot| slot.is_none()) {
                    Some(free) => *free = module,
                    None => self.slots.push(module),
                }
            }
        }
    }

    /// gdb forgets every library at an `exec`.
    pub fn note_exec(&mut self) {
        self.note_list(&[], false);
    }

    /// The `lm` of the file whose entry gdb takes to be this far into a vector.
    fn file_at(&self, offset: u64) -> Option<u64> {
        let entry = if self.is_musl { MUSL_ENTRY_BYTES } else { GLIBC_ENTRY_BYTES };
        let index = offset.is_multiple_of(entry).then(|| (offset / entry).checked_sub(1))??;
        Some(self.slots.get(usize::try_from(index).ok()?)?.as_ref()?.1)
    }
}

/// Sees every packet, and gives the reply to one that reads an entry.
pub(crate) fn answer(packet: &[u8], inferior: &mut Inferior) -> Option<Vec<u8>> {
    let awaited = inferior.module_ids.awaited.take();
    let digits = str::from_utf8(packet.strip_prefix(b"m")?.strip_suffix(b",8")?).ok()?;
    let address = u64::from_str_radix(digits, 16).ok()?;
    if let Some((tid, vector)) = awaited
        && let Some(file) = inferior.module_ids.file_at(address.wrapping_sub(vector))
    {
        let block = thread_locals::block(inferior, tid, file).unwrap_or(0);
        return Some(hex(&block.to_le_bytes()).into());
    }
    // The word at a thread pointer holds its own address.
    let (pointer, mut words) = (address.checked_sub(VECTOR)?, [[0; 8]; 2]);
    let is_read = inferior.timeline.read_all(inferior.space, pointer, words.as_flattened_mut());
    let [itself, vector] = words.map(u64::from_le_bytes);
    if is_read && itself == pointer {
        let mut tids = inferior.threads().into_iter().map(|thread| thread.tid);
        let tid = tids
            .find(|&tid| inferior.registers(tid).is_some_and(|it| it.general.fs_base == pointer))?;
        inferior.module_ids.awaited = Some((tid, vector));
    }
    None
}
