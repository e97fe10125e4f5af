//! Finding, in one file, the functions to hook and whose code is where.

use std::ops::Range;
use std::path::Path;

use hindsight_abi::trace::Atomicity;
use hindsight_symbols::{Binary, FunctionSymbol, Layout, Search};
use hindsight_vmm::{addresses_taken, thunk_target};
use rustc_hash::FxHashMap;

use super::{Zone, allocator_code, atomics};
use crate::hooks::{Function, Hooks, Meaning, Owner};

const EVERYTHING: Range<u64> = 0..u64::MAX;
/// What jemalloc's functions are called by default, in Redis and in Rust.
pub const JEMALLOC_PREFIXES: [&str; 3] = ["", "je_", "_rjem_"];

pub struct FilePlan {
    pub name: String,
    pub layout: Layout,
    /// The number of the hook at each address.
    pub hooks: FxHashMap<u64, u16>,
    /// The functions that store a new block's address.
    pub stores_results: Vec<Range<u64>>,
    pub has_allocator: bool,
    /// It defines `malloc`, in a way that is not known.
    pub has_foreign_allocator: bool,
    /// It replaces `new` or `delete`, so nothing says which function a block came from.
    pub replaces_operators: bool,
    pub is_loader: bool,
    /// It is the C library, or has it linked in with symbols.
    pub has_libc: bool,
    libc: Range<u64>,
    allocator: Vec<Range<u64>>,
    is_custom_library: bool,
    /// Each holds from its address up to the next.
    atomicity: Vec<(u64, Atomicity)>,
}

/// A file's functions by name. A global one hides others of its name.
struct Symbols<'a>(FxHashMap<&'a str, Vec<&'a FunctionSymbol>>);

impl<'a> Symbols<'a> {
    fn new(binary: &'a Binary) -> Self {
        let mut by_name = FxHashMap::<_, Vec<_>>::default();
        binary
            .functions
            .iter()
            .for_each(|it| by_name.entry(it.name.as_str()).or_default().push(it));
        Self(by_name)
    }

    fn named(&self, name: &str) -> Vec<&'a FunctionSymbol> {
        let all = self.0.get(name).map_or(&[][..], Vec::as_slice);
        let has_global = all.iter().any(|it| it.is_global);
        all.iter().copied().filter(|it| it.is_global || !has_global).collect()
    }

    fn start(&self, name: &str) -> Option<u64> {
        self.named(name).first().map(|function| function.range.start)
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}

impl FilePlan {
    pub fn read(
        path: &Path,
        name: &[u8],
        hooks: &Hooks,
        search: &Search,
        has_races: bool,
    ) -> Option<Self> {
        let full_name = String::from_utf8_lossy(name).into_owned();
        let base = full_name.rsplit('/').next().unwrap_or_default();
        let is_named = |starts: &[&str]| starts.iter().any(|start| base.starts_with(start));
        let is_loader = hindsight_symbols::is_loader(name);
        let is_shared_libc = hindsight_symbols::is_c_library(name);
        // Results must not depend on whether a machine has the debug files of these.
        let binary =
            Binary::read(path, name, Some(search).filter(|_| !is_loader && !is_shared_libc))?;
        let symbols = Symbols::new(&binary);

        // A static program has its own code first, and the C library last.
        let libc = match symbols.start("__libc_start_main") {
            _ if is_shared_libc => Some(EVERYTHING),
            Some(start) if symbols.start("main").is_some_and(|main| main > start) => Some(0..0),
            start => start.map(|start| start..u64::MAX),
        };
        let jemalloc =
            JEMALLOC_PREFIXES.into_iter().find(|it| symbols.has(&format!("{it}mallocx")));
        let defines_new =
            hooks.0.iter().any(|it| it.name.starts_with("_Zn") && symbols.has(&it.name));
        // A static program may have taken only `delete` from the C++ library.
        let has_real_operators =
            symbols.has("_ZSt15get_new_handlerv") || !defines_new && jemalloc.is_none();
        let has_allocator = jemalloc.is_some() || libc.is_some() && symbols.has("malloc");
        let is_library = is_named(&["libjemalloc"]);
        let mut plan = Self {
            has_allocator,
            has_foreign_allocator: !has_allocator
                && !is_loader
                && ["malloc", "free"]
                    .iter()
                    .all(|name| symbols.named(name).iter().any(|it| it.is_global)),
            replaces_operators: !has_real_operators && jemalloc.is_none(),
            allocator: match has_allocator {
                true if is_library => vec![EVERYTHING],
                true => allocator_code::find(&binary.functions, is_shared_libc),
                false => Vec::new(),
            },
            atomicity: match has_races && !is_loader && !is_shared_libc {
                true => atomics::classify(&binary.lines(), &search.source_map),
                false => Vec::new(),
            },
            libc: libc.clone().unwrap_or(0..0),
            layout: binary.layout.clone(),
            hooks: FxHashMap::default(),
            stores_results: Vec::new(),
            is_custom_library: false,
            is_loader,
            has_libc: libc.is_some(),
            name: full_name.clone(),
        };

        let mut numbered: Vec<(u16, &Function)> = (0..).zip(&hooks.0).collect();
        // A static program may have jemalloc under the C library's names.
        numbered.sort_by_key(|(_, function)| function.owner != Owner::Jemalloc);
        for (number, function) in numbered {
            let found = match (function.owner, jemalloc) {
                (Owner::Libc, _) if libc.is_some() => symbols.named(&function.name),
                (Owner::Jemalloc, Some(_))
                    if function.name.starts_with("_Z") && !has_real_operators =>
                {
                    symbols.named(&function.name)
                }
                (Owner::Jemalloc, Some(prefix)) if !function.name.starts_with("_Z") => {
                    symbols.named(&format!("{prefix}{}", function.name))
                }
                (Owner::Operators, _) if has_real_operators => symbols.named(&function.name),
                (Owner::Custom, _) => binary.functions_named(&function.name).collect(),
                _ => Vec::new(),
            };
            plan.is_custom_library |=
                function.owner == Owner::Custom && !found.is_empty() && base.contains(".so");
            found.into_iter().for_each(|symbol| plan.hook(&binary, symbol, number, function));
        }
        Some(plan)
    }

    fn hook(&mut self, binary: &Binary, symbol: &FunctionSymbol, number: u16, function: &Function) {
        let (code, start) = (binary.bytes(&symbol.range), symbol.range.start);
        let mut entries =
            if symbol.is_indirect { addresses_taken(code, start) } else { vec![start] };
        if let Meaning::Allocator(signature, _) = &function.meaning {
            // musl's own calls go past the name that a program could replace.
            entries.extend(thunk_target(code, start).filter(|_| function.owner == Owner::Libc));
            self.stores_results.extend(signature.result.map(|_| symbol.range.clone()));
        }
        for entry in entries.into_iter().filter(|&entry| binary.layout.is_code(entry)) {
            self.hooks.entry(entry).or_insert(number);
        }
    }

    pub(crate) fn zone(&self, address: u64) -> Zone {
        Zone {
            is_libc: self.libc.contains(&address),
            is_allocator: self.allocator.iter().any(|range| range.contains(&address)),
            is_loader: self.is_loader,
            is_custom_library: self.is_custom_library,
        }
    }

    pub fn atomicity(&self, address: u64) -> Atomicity {
        let before =
            &self.atomicity[..self.atomicity.partition_point(|&(start, _)| start <= address)];
        before.last().map_or(Atomicity::Unknown, |&(_, atomicity)| atomicity)
    }

    /// Whether debug information tells any plain access from an atomic one.
    pub fn knows_atomicity(&self) -> bool {
        self.atomicity.iter().any(|&(_, atomicity)| atomicity == Atomicity::Plain)
    }
}
