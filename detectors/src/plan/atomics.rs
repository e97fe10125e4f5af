//! Telling atomic loads and stores from plain ones, which on x86 are the same instructions.
//!
//! C++ and Rust have theirs in files of their libraries, which the table of lines names. C has them in the program's own
//! lines, so there the source is read.

use hindsight_abi::trace::Atomicity;
use hindsight_symbols::{LineTable, SourceMap, read_source};
use rustc_hash::FxHashSet;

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
    let texts = sources
        .iter()
        .filter_map(|it| if let Source::Text(lines) = it { Some(&lines[..]) } else { None });
    let macros = atomic_macros(&texts.collect::<Vec<_>>());
    let mut changes: Vec<(u64, Atomicity)> = Vec::new();
    for row in &table.rows {
        let atomicity = match row.place.map(|(file, line)| (&sources[file], line)) {
            None => Atomicity::Unknown,
            Some((&Source::Whole(atomicity), _)) => atomicity,
            Some((Source::Missing, _)) if row.has_atomic_types => Atomicity::Unknown,
            Some((Source::Text(lines), line))
                if lines.get(line as usize - 1).is_some_and(|text| is_atomic(text, &macros)) =>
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
    const STARTS: [&str; 5] = ["__ATOMIC_", "memory_order", "__sync_", "smp_load_", "smp_store_"];
    words(line).any(|(word, is_called)| {
        STARTS.iter().any(|start| word.starts_with(start))
            || macros.contains(word)
            || is_called
                && (word.to_ascii_lowercase().contains("atomic")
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
