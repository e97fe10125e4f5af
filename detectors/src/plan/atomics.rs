//! Telling atomic loads and stores from plain ones, which on x86 are the same instructions.
//!
//! C++ and Rust have theirs in files of their libraries, which the table of lines names. C has them in the program's own
//! lines, so there the source is read.

use std::collections::BTreeSet;

use hindsight_abi::trace::Atomicity;
use hindsight_symbols::{LineTable, SourceMap, read_source};
use rustc_hash::FxHashSet;

/// A header is looked for in so many.
const MOST_DIRECTORIES: usize = 64;

enum Source {
    Whole(Atomicity),
    /// Its lines, with no comments.
    Text(Vec<String>),
    /// It is C or C++, and cannot be read.
    Missing,
}

/// Gives the addresses at which the answer changes.
pub fn classify(table: &LineTable, map: &SourceMap) -> Vec<(u64, Atomicity)> {
    let sources: Vec<Source> = table.files.iter().map(|path| source(path, map)).collect();
    let headers = included_headers(&table.files, map);
    let texts = sources
        .iter()
        .chain(&headers)
        .filter_map(|it| if let Source::Text(lines) = it { Some(&lines[..]) } else { None });
    let macros = atomic_macros(&texts.collect::<Vec<_>>());
    let mut changes: Vec<(u64, Atomicity)> = Vec::new();
    for row in &table.rows {
        let atomicity = match row.place.map(|(file, line)| (&sources[file], line)) {
            None => Atomicity::Unknown,
            Some((&Source::Whole(atomicity), _)) => atomicity,
            Some((Source::Missing, _)) if row.has_atomic_types => Atomicity::Unknown,
            Some((Source::Text(lines), line))
                if lines.get(line as usize - 1).is_some_and(|text| is_atomic(text, &macros))
                    || lines
                        .iter()
                        .take(line as usize)
                        .skip((line as usize).saturating_sub(2))
                        .any(|text| is_atomic_pragma(text)) =>
            {
                Atomicity::Atomic
            }
            Some(_) => Atomicity::Plain,
        };
        changes.pop_if(|last| last.0 == row.address);
        if changes.last().is_none_or(|last| last.1 != atomicity) {
            changes.push((row.address, atomicity));
        }
    }
    changes
}

/// The headers that these files include in quotes and that have given no code, as far as they lie beside any of the files.
fn included_headers(files: &[String], map: &SourceMap) -> Vec<Source> {
    let mut pending: Vec<String> = files
        .iter()
        .filter(|it| !it.starts_with("/usr/") && !it.ends_with(".rs"))
        .cloned()
        .collect();
    let directory =
        |path: &str| path.rsplit_once('/').map_or(String::new(), |it| format!("{}/", it.0));
    let directories: BTreeSet<String> = pending.iter().map(|path| directory(path)).collect();
    let mut names: FxHashSet<String> =
        pending.iter().filter_map(|it| Some(it.rsplit('/').next()?.to_owned())).collect();
    let mut headers = Vec::new();
    while let Some(path) = pending.pop() {
        let text = read_source(&map.apply(&path)).unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines() {
            let included = line
                .trim_start()
                .strip_prefix('#')
                .and_then(|it| it.trim_start().strip_prefix("include")?.split('"').nth(1));
            let Some(name) = included.filter(|&name| names.insert(name.to_owned())) else {
                continue;
            };
            let paths = [directory(&path)]
                .into_iter()
                .chain(directories.iter().take(MOST_DIRECTORIES).cloned())
                .map(|it| it + name);
            if let Some((path, header)) = paths
                .map(|it| (it.clone(), source(&it, map)))
                .find(|it| matches!(it.1, Source::Text(_)))
            {
                pending.push(path);
                headers.push(header);
            }
        }
    }
    headers
}

fn is_atomic_pragma(line: &str) -> bool {
    line.trim_start().starts_with('#')
        && words(line).map(|it| it.0).take(3).eq(["pragma", "omp", "atomic"])
}

fn source(path: &str, map: &SourceMap) -> Source {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_header = path.contains("/include/") && name.contains("atomic");
    match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
        "s" | "S" | "asm" | "go" => Source::Whole(Atomicity::Unknown),
        _ if is_header || path.ends_with("core/src/sync/atomic.rs") => {
            Source::Whole(Atomicity::Atomic)
        }
        "rs" => Source::Whole(Atomicity::Plain),
        _ => match read_source(&map.apply(path)) {
            Some(bytes) => Source::Text(code_lines(&String::from_utf8_lossy(&bytes))),
            None if name.contains("atomic") => Source::Whole(Atomicity::Unknown),
            None => Source::Missing,
        },
    }
}

/// Leaves out comments and strings.
fn code_lines(text: &str) -> Vec<String> {
    let mut is_in_comment = false;
    let code = |mut rest: &str| {
        let mut code = String::new();
        loop {
            if is_in_comment {
                let Some((_, after)) = rest.split_once("*/") else { return code };
                (rest, is_in_comment) = (after, false);
            }
            let Some(at) = rest.find(['/', '"']) else { return code + rest };
            code += &rest[..at];
            match &rest.as_bytes()[at..] {
                [b'/', b'/', ..] => return code,
                [b'/', b'*', ..] => (rest, is_in_comment) = (&rest[at + 2..], true),
                [b'"', ..] => rest = rest[at + 1..].split_once('"').map_or("", |(_, after)| after),
                _ => rest = &rest[at + 1..],
            }
            code.push(' ');
        }
    };
    text.lines().map(code).collect()
}

/// The identifiers in a line, each with whether it is called.
fn words(line: &str) -> impl Iterator<Item = (&str, bool)> {
    let is_letter = |it: char| it.is_ascii_alphanumeric() || it == '_';
    let mut rest = line;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|it| !is_letter(it));
        let word;
        (word, rest) = rest.split_at(rest.find(|it| !is_letter(it)).unwrap_or(rest.len()));
        (!word.is_empty()).then(|| (word, rest.trim_start().starts_with('(')))
    })
}

fn is_atomic(line: &str, macros: &FxHashSet<&str>) -> bool {
    const STARTS: [&str; 3] = ["__sync_", "smp_load_", "smp_store_"];
    const DENIALS: [&str; 4] = ["nonatomic", "non_atomic", "not_atomic", "__verifier_"];
    // An addition is a locked instruction, which shows by itself. What else its line does is plain.
    let is_addition = |word: &str| {
        let operation = ["atomic_", "__atomic_", "__sync_"]
            .iter()
            .find_map(|it| word.strip_prefix(it))
            .unwrap_or_default();
        operation.contains("fetch") && (operation.contains("add") || operation.contains("sub"))
    };
    let has_addition = words(line).any(|(word, _)| is_addition(word));
    words(line).filter(|it| !is_addition(it.0)).any(|(word, is_called)| {
        let says_so =
            |name: String| name.contains("atomic") && !DENIALS.iter().any(|it| name.contains(it));
        STARTS.iter().any(|start| word.starts_with(start))
            || !has_addition && (word.starts_with("__ATOMIC_") || word.starts_with("memory_order"))
            || macros.contains(word)
            || is_called
                && (says_so(word.to_ascii_lowercase())
                    || ["READ_ONCE", "WRITE_ONCE", "ACCESS_ONCE"].contains(&word))
    })
}

/// The macros that expand to something atomic, by way of at most one other.
fn atomic_macros<'a>(texts: &[&'a [String]]) -> FxHashSet<&'a str> {
    let mut macros = FxHashSet::default();
    for lines in texts.iter().chain(texts) {
        for definition in lines.split_inclusive(|line| !line.trim_end().ends_with('\\')) {
            let Some(directive) = definition[0].trim_start().strip_prefix('#') else { continue };
            let mut start = words(directive).map(|(word, _)| word);
            if let (Some("define"), Some(name)) = (start.next(), start.next())
                && definition.iter().any(|line| is_atomic(line, &macros))
            {
                macros.insert(name);
            }
        }
    }
    macros
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_calls_something_atomic_is() {
        let lines = code_lines(
            "#define GET(x) \\\r\n  __atomic_load_n(&x, 2)\r\n\
             a = GET(b);\n\
             pg_atomic_write (p, 1);\n\
             not_atomic++; /* atomic_load(x)\n\
             atomic_load(x) */ puts(\"atomic_load(x)\"); // atomic_load(x)\n\
             a = b / atomic_load_explicit(&c,\n",
        );
        let macros = atomic_macros(&[&lines]);
        let found: Vec<bool> = lines[2..].iter().map(|line| is_atomic(line, &macros)).collect();
        assert_eq!(found, [true, true, false, false, true]);
    }
}
