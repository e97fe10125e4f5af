//! How often each line and function has run, in lcov's format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use hindsight_abi::trace::Record;
use hindsight_replay_log::{Effect, Event};
use hindsight_symbols::{Binary, Layout, LineTable, Search};
use hindsight_vmm::{ObjectInfo, Replay, SpaceId, TracePlan, Tracing, Turn};
use rustc_hash::FxHashMap;

use crate::plan::{PerFile, place_of};
use crate::{Tool, ToolError};

/// A file with debug information of its own.
struct Marked {
    layout: Layout,
    lines: LineTable,
    /// The entry of each function, and its name.
    functions: Vec<(u64, String)>,
    /// How often each marked instruction has run.
    counts: FxHashMap<u64, std::cell::Cell<u64>>,
}

/// Marks the instructions at which statements and functions start.
pub struct CoveragePlan {
    files: PerFile<Marked>,
    search: Search,
}

impl CoveragePlan {
    pub fn new(search: Search) -> Self {
        Self { files: PerFile::default(), search }
    }

    fn code_at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Option<(Rc<Marked>, u64)> {
        let (object, offset) = place?;
        let file = self.files.get(&object, |path| {
            let binary = Binary::read(path, object.name, Some(&self.search))?;
            (!binary.has_system_debug_file).then(|| Marked::new(binary))
        })?;
        file.layout.code_address(offset).map(|address| (file, address))
    }
}

impl Marked {
    fn new(binary: Binary) -> Self {
        let lines = binary.lines();
        // The parts that a compiler splits off are no functions, and its copies count for their original.
        let whole = binary
            .functions
            .iter()
            .filter(|it| !it.name.contains(".cold") && !it.name.contains(".part."));
        let functions: Vec<_> = whole
            .filter(|function| lines.first_at(function.range.start).is_some())
            .map(|it| {
                let copy = [".isra.", ".constprop.", ".llvm.", ".lto_priv."]
                    .iter()
                    .filter_map(|mark| it.name.find(mark));
                (it.range.start, it.name[..copy.min().unwrap_or(it.name.len())].to_owned())
            })
            .collect();
        let statements =
            lines.rows.iter().filter(|row| row.starts_statement && row.place.is_some());
        let marks = statements.map(|row| row.address).chain(functions.iter().map(|it| it.0));
        let counts = marks.map(|address| (address, 0.into())).collect();
        Self { layout: binary.layout, lines, functions, counts }
    }

    fn count(&self, address: u64) -> u64 {
        self.counts.get(&address).map_or(0, std::cell::Cell::get)
    }
}

impl TracePlan for CoveragePlan {
    fn at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Tracing {
        let code = self.code_at(place);
        Tracing {
            is_marked: code.is_some_and(|(file, at)| file.counts.contains_key(&at)),
            ..Tracing::default()
        }
    }
}

pub struct Coverage {
    plan: Rc<CoveragePlan>,
    /// What each space has run since its mappings last changed.
    recent: FxHashMap<SpaceId, FxHashMap<u64, u64>>,
}

#[derive(Default)]
struct SourceCounts {
    lines: BTreeMap<u32, u64>,
    /// Each one's line, and its calls.
    functions: BTreeMap<String, (u32, u64)>,
}

impl Coverage {
    pub fn new(plan: Rc<CoveragePlan>) -> Self {
        Self { plan, recent: FxHashMap::default() }
    }

    fn settle(&mut self, replay: &Replay, space: SpaceId) {
        for (rip, count) in self.recent.remove(&space).unwrap_or_default() {
            if let Some((file, address)) = self.plan.code_at(place_of(replay, space, rip)) {
                file.counts.get(&address).into_iter().for_each(|sum| sum.update(|sum| sum + count));
            }
        }
    }

    /// The tracefile, which is empty if nothing that ran has debug information. A line's count is that of the statement
    /// on it that ran most often, in each program or library that has it.
    pub fn finish(mut self, replay: &Replay) -> String {
        Vec::from_iter(self.recent.keys().copied())
            .into_iter()
            .for_each(|space| self.settle(replay, space));
        let mut sources = BTreeMap::<String, SourceCounts>::new();
        for file in self.plan.files.all() {
            let paths: Vec<_> = file
                .lines
                .files
                .iter()
                .map(|it| tidy(&self.plan.search.source_map.apply(it)))
                .collect();
            let mut most = BTreeMap::<_, u64>::new();
            for row in file.lines.rows.iter().filter(|row| row.starts_statement) {
                if let Some((source, line)) = row.place {
                    let count = most.entry((&paths[source], line)).or_default();
                    *count = file.count(row.address).max(*count);
                }
            }
            for ((path, line), count) in most {
                *sources.entry(path.clone()).or_default().lines.entry(line).or_default() += count;
            }
            for (address, name) in &file.functions {
                if let Some((source, line)) = file.lines.first_at(*address) {
                    let functions =
                        &mut sources.entry(paths[source].clone()).or_default().functions;
                    functions.entry(name.clone()).or_insert((line, 0)).1 += file.count(*address);
                }
            }
        }
        let mut text = String::new();
        for (path, counts) in sources.iter().filter(|(path, _)| is_own(path)) {
            counts.write(path, &mut text).expect("a string takes everything");
        }
        text
    }
}

/// One file may go by several paths.
fn tidy(path: &str) -> String {
    let mut parts = PathBuf::new();
    for part in Path::new(path).components() {
        if part != Component::ParentDir || !parts.pop() {
            parts.push(part);
        }
    }
    parts.to_string_lossy().into_owned()
}

/// Whether it is no part of the toolchain, and has a name that the format can hold.
fn is_own(path: &str) -> bool {
    let starts = ["/usr/include/", "/usr/lib/", "/rustc/", "/rust/deps/"];
    !starts.iter().any(|start| path.starts_with(start))
        && !path.ends_with('>')
        && !path.contains(char::is_control)
}

impl SourceCounts {
    fn write(&self, path: &str, to: &mut String) -> std::fmt::Result {
        let functions = self
            .functions
            .iter()
            .filter(|(name, _)| !name.contains(|it: char| it == ',' || it.is_control()));
        writeln!(to, "TN:\nSF:{path}")?;
        functions.clone().try_for_each(|(name, (line, _))| writeln!(to, "FN:{line},{name}"))?;
        functions.clone().try_for_each(|(name, (_, calls))| writeln!(to, "FNDA:{calls},{name}"))?;
        let called = functions.clone().filter(|(_, (_, calls))| *calls > 0).count();
        writeln!(to, "FNF:{}\nFNH:{called}", functions.count())?;
        self.lines.iter().try_for_each(|(line, count)| writeln!(to, "DA:{line},{count}"))?;
        let hit = self.lines.values().filter(|&&count| count > 0).count();
        writeln!(to, "LF:{}\nLH:{hit}\nend_of_record", self.lines.len())
    }
}

impl Tool for Coverage {
    fn take(&mut self, _: &Replay, turn: &Turn, _: u64, records: &[[u64; 2]]) {
        let counts = self.recent.entry(turn.space).or_default();
        records.iter().for_each(|&record| *counts.entry(Record(record).rip()).or_default() += 1);
    }

    fn before(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        for effect in &event.effects {
            let has_code = |space, range| {
                replay
                    .regions(space)
                    .is_ok_and(|all| all.within(range).any(|it| it.object().is_some()))
            };
            match *effect {
                Effect::Map { space, range, .. }
                | Effect::Unmap { space, range }
                | Effect::Move { space, range, .. }
                    if has_code(space, range) =>
                {
                    self.settle(replay, space)
                }
                Effect::EndSpace { space, .. } | Effect::LoseSpace { space } => {
                    self.settle(replay, space)
                }
                _ => {}
            }
        }
        Ok(())
    }
}
