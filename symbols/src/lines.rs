//! A file's whole table of lines.

use std::collections::BTreeMap;

use gimli::{Dwarf, Unit};

use crate::Layout;
use crate::module::Bytes;
use crate::sources::file_path;

#[derive(Default)]
pub struct LineTable {
    /// As they were when they were compiled.
    pub files: Vec<String>,
    /// In order of address. Of several with one address, the last describes the code.
    pub rows: Vec<LineRow>,
}

/// It holds up to the next.
#[derive(Clone, Copy, Debug)]
pub struct LineRow {
    pub address: u64,
    /// The index of the file and the line's number, unless the code belongs to no line.
    pub place: Option<(usize, u32)>,
    pub starts_statement: bool,
    /// Its compilation unit has a type with C's `_Atomic`.
    pub has_atomic_types: bool,
}

impl LineTable {
    pub(crate) fn read(dwarf: &Dwarf<Bytes>, layout: &Layout) -> Self {
        let (mut table, mut indexes, mut sequences) =
            (Self::default(), BTreeMap::new(), Vec::new());
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = dwarf.unit(header) else { continue };
            let mut index_of = |path: String| {
                *indexes.entry(path).or_insert_with_key(|path| {
                    table.files.push(path.clone());
                    table.files.len() - 1
                })
            };
            add_sequences(dwarf, &unit, &mut index_of, &mut sequences);
        }
        // The linker leaves those of the functions that it has dropped at 0, or at the last address.
        sequences.retain(|rows| rows[0].address != 0 && layout.is_code(rows[0].address));
        sequences.sort_by_key(|rows| rows[0].address);
        table.rows = sequences.concat();
        table.rows.sort_by_key(|row| row.address);
        table
    }

    /// The first row of the code at `address`, if one starts there.
    pub fn first_at(&self, address: u64) -> Option<(usize, u32)> {
        let rest = &self.rows[self.rows.partition_point(|row| row.address < address)..];
        rest.iter().take_while(|row| row.address == address).find_map(|row| row.place)
    }
}

fn add_sequences(
    dwarf: &Dwarf<Bytes>,
    unit: &Unit<Bytes>,
    index_of: &mut dyn FnMut(String) -> usize,
    sequences: &mut Vec<Vec<LineRow>>,
) {
    let Some(program) = unit.line_program.clone() else { return };
    let (has_atomic_types, mut files) = (has_atomic_types(unit), BTreeMap::new());
    let (mut rows, mut sequence) = (program.rows(), Vec::new());
    while let Ok(Some((header, row))) = rows.next_row() {
        let file = *files
            .entry(row.file_index())
            .or_insert_with(|| Some(index_of(file_path(dwarf, unit, header, row.file(header)?)?)));
        let line = row.line().and_then(|line| u32::try_from(line.get()).ok());
        let place = file.zip(line).filter(|_| !row.end_sequence());
        let (address, starts_statement) = (row.address(), row.is_stmt());
        if row.end_sequence() {
            // These have no code, and would seem to start whatever follows.
            sequence.retain(|it: &LineRow| it.address != address);
        }
        sequence.push(LineRow { address, place, starts_statement, has_atomic_types });
        if row.end_sequence() {
            sequences.push(std::mem::take(&mut sequence));
        }
    }
}

/// Compilers put C's types at the top of a unit.
fn has_atomic_types(unit: &Unit<Bytes>) -> bool {
    let search = || {
        let mut entries = unit.entries();
        let language = entries.next_dfs().ok()??.attr_value(gimli::DW_AT_language)?;
        let gimli::AttributeValue::Language(language) = language else { return None };
        let is_c = [gimli::DW_LANG_C99, gimli::DW_LANG_C11, gimli::DW_LANG_C17].contains(&language);
        let mut entry = entries.next_dfs().ok()?.filter(|_| is_c);
        while let Some(found) = entry {
            if found.tag() == gimli::DW_TAG_atomic_type {
                return Some(());
            }
            entry = entries.next_sibling().ok()?;
        }
        None
    };
    search().is_some()
}
