//! Where an allocator's own code lies in a file that also has other code.
//!
//! It uses its memory outside any call that is hooked too: at a fork, and when a thread ends. A linker keeps the code of
//! one source file together, so the allocator is the runs of functions that have its names and no stranger among them.

use std::ops::Range;

use hindsight_symbols::FunctionSymbol;

use super::file::JEMALLOC_PREFIXES;

/// Parts of the names of glibc's and musl's.
const WORDS: [&str; 8] =
    ["alloc", "mall", "free", "memalign", "morecore", "arena", "tcache", "chunk"];
/// A run counts only if it has one of these, or a name with a prefix of jemalloc's.
const ENTRIES: [&str; 5] = ["malloc", "free", "__libc_malloc_impl", "__libc_free", "mallocx"];

/// `functions` are in order of address. A shared C library has only its exported ones, and its others come before those.
pub fn find(functions: &[FunctionSymbol], is_shared_libc: bool) -> Vec<Range<u64>> {
    let has_prefix = |it: &FunctionSymbol| {
        JEMALLOC_PREFIXES[1..].iter().any(|prefix| it.name.starts_with(prefix))
    };
    let is_mangled = |it: &FunctionSymbol| it.name.starts_with("_Z") || it.name.starts_with("_R");
    let is_own = |it: &FunctionSymbol| {
        has_prefix(it) || !is_mangled(it) && WORDS.iter().any(|word| it.name.contains(word))
    };
    let (mut runs, mut run, mut stranger_end) = (Vec::new(), None::<(Range<u64>, bool)>, 0);
    for aliases in functions.chunk_by(|a, b| a.range.start == b.range.start) {
        let end = aliases.iter().map(|it| it.range.end).max().unwrap_or_default();
        if aliases.iter().any(is_own) {
            let start = if is_shared_libc { stranger_end } else { aliases[0].range.start };
            let (range, counts) = run.get_or_insert((start..end, false));
            range.end = end;
            *counts |=
                aliases.iter().any(|it| has_prefix(it) || ENTRIES.contains(&it.name.as_str()));
        } else if aliases.iter().any(|it| it.is_global || is_mangled(it)) {
            runs.extend(run.take());
            stranger_end = end;
        }
    }
    runs.into_iter().chain(run).filter(|&(_, counts)| counts).map(|(range, _)| range).collect()
}
