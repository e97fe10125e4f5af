//! The linker for checks that were written after the recording: it finds the functions and symbols
//! before replay starts.

mod error;
mod library;
mod recorded;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use hindsight_replay_log::Recording;
use hindsight_symbols::{Search, Symbols};
use hindsight_vmm::{Check, Checks, Definition, MOST_CHECK_SYMBOLS, MOST_CHECKS, Symbol, builtin};

pub use self::error::{LibraryError, LinkError, LinkWarning};
use self::library::Placed;
use self::recorded::Recorded;
use crate::error::Result;

/// The C function `check` is to be evaluated at every entry of `function`.
#[derive(Clone, Hash)]
pub struct CheckAt {
    pub function: String,
    pub check: String,
}

pub struct CheckRequest<'a> {
    pub checks: &'a [CheckAt],
    /// Shared libraries that only checks can see.
    pub libraries: &'a [PathBuf],
    /// The libraries keep no model, so an evaluation may be left out.
    pub is_stateless: bool,
}

struct Linker<'a> {
    checks: Checks,
    /// The number of each symbol that has been asked for by name.
    numbers: BTreeMap<String, usize>,
    libraries: Vec<Placed>,
    recorded: Recorded,
    symbols: Symbols,
    warn: &'a mut dyn FnMut(LinkWarning<'_>),
}

/// `None` if no check is asked for. The result lasts as long as the process, so that every replay
/// can share it.
pub fn link_checks(
    request: &CheckRequest<'_>,
    recording: &Recording,
    search: &Search,
    warn: &mut dyn FnMut(LinkWarning<'_>),
) -> Result<Option<&'static Checks>> {
    if request.checks.is_empty() {
        return Ok(None);
    }
    if request.checks.len() > MOST_CHECKS {
        return Err(LinkError::TooManyChecks.into());
    }
    let mut symbols = Symbols::new(search.clone());
    let recorded = Recorded::list(recording, &mut symbols)?;
    let keep_state = !request.libraries.is_empty() && !request.is_stateless;
    if keep_state && recording.events_dropped().is_some() {
        return Err(LinkError::LacksHistory.into());
    }
    let (checks, libraries) =
        (Checks { keep_state, ..Checks::default() }, library::place(request.libraries)?);
    let mut linker =
        Linker { checks, numbers: BTreeMap::new(), libraries, recorded, symbols, warn };
    for (index, path) in request.libraries.iter().enumerate() {
        linker.load(index).map_err(|source| LinkError::Library { path: path.clone(), source })?;
    }
    request.checks.iter().try_for_each(|check| linker.add(check))?;
    if linker.checks.symbols.len() > MOST_CHECK_SYMBOLS {
        return Err(LinkError::TooManySymbols.into());
    }

    let mut hasher = DefaultHasher::new();
    (request.checks, keep_state).hash(&mut hasher);
    linker.libraries.iter().for_each(|library| library.bytes.hash(&mut hasher));
    Ok(Some(Box::leak(Box::new(Checks { identity: hasher.finish().into(), ..linker.checks }))))
}

impl Linker<'_> {
    fn add(&mut self, CheckAt { function, check }: &CheckAt) -> Result<(), LinkError> {
        let entries = self.recorded.entries(function, &mut self.symbols);
        for clone in self.recorded.clones(function) {
            (self.warn)(LinkWarning::UncheckedClone { function, clone });
        }
        if self.recorded.loops_to_start(function) {
            (self.warn)(LinkWarning::LoopsToStart { function });
        }
        if entries.is_empty() {
            return Err(match self.recorded.definitions(function).any(|(_, it)| it.is_indirect) {
                true => LinkError::IndirectFunction(function.clone()),
                false => LinkError::NoFunction(function.clone()),
            });
        }
        let number = self.symbol(check, false).ok_or_else(|| LinkError::NoCheck(check.clone()))?;
        let returns_byte = self
            .home_of(check)
            .is_some_and(|(path, name, address)| self.symbols.returns_byte(&path, &name, address));
        self.checks.checks.push(Check {
            text: format!("{check} at {function}"),
            entries,
            function: number,
            returns_byte,
        });
        Ok(())
    }

    /// The file that first defines `name`, its name in the recording, and the address that it gives.
    fn home_of(&self, name: &str) -> Option<(PathBuf, Vec<u8>, u64)> {
        let own = self
            .libraries
            .iter()
            .find_map(|it| Some((it.path.clone(), Vec::new(), it.exports.0.get(name)?.address)));
        own.or_else(|| {
            let (file, _) = self.recorded.definitions(name).next()?;
            Some((file.path.clone(), file.name.clone(), file.exports.0.get(name)?.address))
        })
    }

    /// `None` if nothing defines it and it is not weak.
    fn symbol(&mut self, name: &str, is_weak: bool) -> Option<usize> {
        if let Some(&number) = self
            .numbers
            .get(name)
            .filter(|&&it| is_weak || !self.checks.symbols[it].definitions.is_empty())
        {
            return Some(number);
        }
        if self.recorded.hides_global(name) {
            (self.warn)(LinkWarning::HiddenGlobal { name });
        }
        let own = self.libraries.iter().filter_map(|library| library.definition(name));
        let ours =
            builtin(name).map(|address| Definition { file: None, address, is_indirect: false });
        let recorded = self.recorded.definitions(name).map(|(_, definition)| definition);
        let definitions: Vec<Definition> = own.chain(ours).chain(recorded).collect();
        (is_weak || !definitions.is_empty()).then(|| {
            self.numbers.insert(name.to_owned(), self.checks.symbols.len());
            self.add_symbol(Symbol { name: name.to_owned(), definitions, is_weak })
        })
    }

    fn add_symbol(&mut self, symbol: Symbol) -> usize {
        self.checks.symbols.push(symbol);
        self.checks.symbols.len() - 1
    }
}
