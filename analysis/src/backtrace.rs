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
    read: impl FnMut(UserAddr, &mut [u8]) -> Result<usize, VmmError>,
) -> Vec<Frame> {
    frames(symbols, mappings, registers, read).into_iter().map(Frame::from).collect()
}

/// The same, with all that is known of each frame.
pub(crate) fn frames(
    symbols: &mut Symbols,
    mappings: &[Mapping],
    registers: &Registers,
    mut read: impl FnMut(UserAddr, &mut [u8]) -> Result<usize, VmmError>,
) -> Vec<hindsight_symbols::Frame> {
    let [general @ .., next_instruction, _, _, _] = registers.to_array();
    let mut read_all = |address, buffer: &mut [u8]| {
        read(UserAddr(address), buffer).is_ok_and(|len| len == buffer.len())
    };
    symbols.backtrace(mappings, general, next_instruction, &mut read_all)
}

impl From<hindsight_symbols::Frame> for Frame {
    fn from(frame: hindsight_symbols::Frame) -> Self {
        let hindsight_symbols::Frame { address, function, file, line, module, .. } = frame;
        let module = module.as_deref().map(|name| String::from_utf8_lossy(name).into_owned());
        Self { function, file, line, address: format!("{address:#x}"), module }
    }
}
