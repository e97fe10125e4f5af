//! The stack of a thread, in a replay or in a run that is being recorded.

use hindsight_symbols::{Mapping, Symbols};
use hindsight_vmm::{ObjectId, ObjectInfo, RegionMap, Registers, UserAddr, VmmError};

use crate::report::Frame;

/// The stored files of an address space, as symbols need them.
pub fn file_mappings<'a>(
    regions: &RegionMap,
    find: impl Fn(ObjectId) -> Option<ObjectInfo<'a>>,
) -> Vec<Mapping> {
    let mappings = regions.iter().filter_map(|region| {
        let (object, offset) = region.object()?;
        let (object, range) = (find(object)?, region.range.start.0..region.range.end.0);
        Some(Mapping { range, offset, name: object.name.into(), path: object.stored?.into() })
    });
    mappings.collect()
}

/// `read` reads the thread's memory, and says how many bytes it got.
pub fn backtrace(
    symbols: &mut Symbols,
    mappings: &[Mapping],
    registers: &Registers,
    mut read: impl FnMut(UserAddr, &mut [u8]) -> Result<usize, VmmError>,
) -> Vec<Frame> {
    let [general @ .., next_instruction, _, _, _] = registers.to_array();
    let mut read_all = |address, buffer: &mut [u8]| {
        read(UserAddr(address), buffer).is_ok_and(|len| len == buffer.len())
    };
    let describe = |hindsight_symbols::Frame { address, function, file, line, module }| {
        let module = module.as_deref().map(|name| String::from_utf8_lossy(name).into_owned());
        Frame { function, file, line, address: format!("{address:#x}"), module }
    };
    symbols
        .backtrace(mappings, general, next_instruction, &mut read_all)
        .into_iter()
        .map(describe)
        .collect()
}
