//! Putting the checks into one space, and binding their symbols to what that space has loaded.

use std::collections::BTreeMap;
use std::mem::offset_of;

use hindsight_abi::gate::{Initializer, State};
use hindsight_abi::layout::{GATE_STATE, INITIALIZERS};
use hindsight_replay_log::{AddrRange, FileHash, Protection, UserAddr};
use zerocopy::IntoBytes;

use super::{Checks, GATE, HEAP, MISSING, STATE, addresses, gate};
use crate::error::VmmError;
use crate::objects::Objects;
use crate::space::Memory;

pub const MISSING_SPACING: u64 = 64;
const IS_PENDING: u64 = GATE_STATE.start + offset_of!(State, is_pending) as u64;
const IS_CONSTRUCTED: u64 = GATE_STATE.start + offset_of!(State, is_constructed) as u64;

/// The address of a symbol, and whether the code there has to be asked for the real one.
type Binding = (u64, bool);

impl Checks {
    /// Maps the gate, and the rest if the space does not have it yet.
    pub(crate) fn link(&self, memory: &mut Memory, objects: &Objects) -> Result<(), VmmError> {
        let is_first = memory.regions().find(STATE.start).is_none();
        if is_first {
            for range in [STATE, HEAP] {
                memory.map_hidden(range, Protection::READ_WRITE, &[])?;
            }
            for segment in &self.segments {
                memory.map_hidden(segment.range, segment.protection, &segment.bytes)?;
            }
        }
        let bindings = self.bind(memory, objects);
        let mut list = Vec::new();
        for relocation in &self.relocations {
            let is_unbound = MISSING.contains(UserAddr(word(memory, relocation.at)?));
            match bindings[relocation.symbol] {
                _ if !(is_first || is_unbound || relocation.is_constant) => {}
                (function, true) => list.push(Initializer { function, result: relocation.at }),
                (address, false) => {
                    let value = address.wrapping_add(relocation.addend);
                    memory.write_all(UserAddr(relocation.at), &value.to_le_bytes())?;
                }
            }
        }
        if word(memory, IS_CONSTRUCTED)? == 0 {
            list.extend(
                self.constructors.iter().map(|&function| Initializer { function, result: 0 }),
            );
        }
        memory.write_all(UserAddr(IS_PENDING), &1u64.to_le_bytes())?;

        let checks =
            self.checks.iter().map(|check| (bindings[check.function].0, check.returns_byte));
        memory.map_hidden(addresses(INITIALIZERS), Protection::READ, list.as_bytes())?;
        memory.map_hidden(
            AddrRange::new(GATE.start.0, INITIALIZERS.start),
            Protection::READ_EXECUTE,
            &gate::code(checks),
        )
    }

    fn bind(&self, memory: &Memory, objects: &Objects) -> Vec<Binding> {
        let mut origins: BTreeMap<FileHash, u64> = BTreeMap::new();
        for region in memory.regions().iter().filter(|region| region.protection.execute) {
            if let Some((object, offset)) = region.object()
                && let Some(file) = objects.get(object).ok().and_then(|object| object.origin())
            {
                origins.entry(file).or_insert(region.range.start.0.wrapping_sub(offset));
            }
        }
        let bindings = (0..).zip(&self.symbols).map(|(number, symbol)| {
            let found = symbol.definitions.iter().find_map(|definition| {
                let origin = definition.file.map_or(Some(&0), |file| origins.get(&file))?;
                Some((origin.wrapping_add(definition.address), definition.is_indirect))
            });
            let missing =
                if symbol.is_weak { 0 } else { MISSING.start.0 + number * MISSING_SPACING };
            found.unwrap_or((missing, false))
        });
        bindings.collect()
    }
}

fn word(memory: &Memory, address: u64) -> Result<u64, VmmError> {
    let mut bytes = [0; 8];
    memory.read_exact(UserAddr(address), &mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}
