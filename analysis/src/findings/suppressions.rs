//! Valgrind's suppression files.
//!
//! Entries for other tools, and for errors that no detector here finds, are read and match nothing.

use std::path::{Path, PathBuf};

use hindsight_detectors::{Accessor, Finding, Problem};
use hindsight_symbols::Frame;
use wildmatch::WildMatch;

#[derive(Debug, thiserror::Error)]
pub enum SuppressionError {
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] std::io::Error),
    #[error("{}:{line}: {reason}", .path.display())]
    Syntax { path: PathBuf, line: usize, reason: &'static str },
}

enum Kind {
    /// By an access of this many bytes.
    Address(u64),
    Syscall,
    Free,
    Leak,
    Race,
    Other,
}

enum Pattern {
    AnyFrames,
    Function(WildMatch),
    Object(WildMatch),
    Source(WildMatch, Option<u32>),
}

struct Suppression {
    kind: Kind,
    frames: Vec<Pattern>,
}

#[derive(Default)]
pub struct Suppressions {
    entries: Vec<Suppression>,
    /// The lines that mean anything.
    identity: xxhash_rust::xxh3::Xxh3Default,
}

impl Suppressions {
    pub fn read(&mut self, path: &Path) -> Result<(), SuppressionError> {
        let bytes =
            std::fs::read(path).map_err(|error| SuppressionError::Read(path.into(), error))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        self.add(&text.replace("\r\n", "\n").replace('\r', "\n"))
            .map_err(|(line, reason)| SuppressionError::Syntax { path: path.into(), line, reason })
    }

    fn add(&mut self, text: &str) -> Result<(), (usize, &'static str)> {
        // The output of `--gen-suppressions` has Valgrind's messages between its entries.
        let is_comment =
            |line: &str| line.is_empty() || ["#", "==", "--"].iter().any(|it| line.starts_with(it));
        let mut lines =
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !is_comment(line));
        while let Some((start, line)) = lines.next() {
            if line != "{" {
                return Err((start, "expected the { that starts a suppression"));
            }
            let mut body = Vec::new();
            loop {
                match lines.next() {
                    Some((_, "}")) => break,
                    Some((_, "{")) | None => return Err((start, "this suppression has no }")),
                    Some(line) => body.push(line),
                }
            }
            body.iter().for_each(|(_, line)| self.identity.update(line.as_bytes()));
            self.entries.push(Suppression::parse(start, &body)?);
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn identity(&self) -> u64 {
        self.identity.digest()
    }

    /// `stack` is that of the finding, or of either access of a race.
    pub fn hides(&self, finding: &Finding, stack: &[Frame]) -> bool {
        // Valgrind takes the place of `new` and `delete`, and so never sees them call `malloc` and `free`.
        let is_operator = |it: &&Frame| {
            it.symbol
                .as_ref()
                .is_some_and(|name| ["_Zn", "_Zd"].iter().any(|start| name.starts_with(start)))
        };
        let is_replaced = finding.accessor == Accessor::Function;
        let operators =
            stack.iter().skip(1).take_while(is_operator).count() * usize::from(is_replaced);
        let mut entries = self.entries.iter().filter(|entry| entry.kind.covers(finding));
        entries.any(|entry| {
            (0..=operators).any(|skipped| matches(&entry.frames, &stack[skipped..], is_replaced))
        })
    }
}

impl Suppression {
    fn parse(start: usize, body: &[(usize, &str)]) -> Result<Self, (usize, &'static str)> {
        let [_name, (number, kind), rest @ ..] = body else {
            return Err((start, "a suppression needs a name, a kind and a frame"));
        };
        let (tools, kind) =
            kind.split_once(':').ok_or((*number, "expected TOOL:KIND, such as Memcheck:Leak"))?;
        let is_for = |tool: &str| tools.split(',').any(|it| it.trim().eq_ignore_ascii_case(tool));
        // Some kinds have lines of their own before the frames.
        let (extra, frames) = rest.split_at(
            rest.iter().position(|it| Pattern::parse(it.1).is_some()).unwrap_or(rest.len()),
        );
        let leak_kinds = extra.iter().find_map(|(_, line)| line.strip_prefix("match-leak-kinds:"));
        let kind = match kind.trim() {
            "Race" | "ConflictingAccess" if is_for("Helgrind") || is_for("drd") => Kind::Race,
            _ if !is_for("Memcheck") => Kind::Other,
            "Param" => Kind::Syscall,
            "Free" => Kind::Free,
            "Leak" if leak_kinds.is_none_or(|it| it.contains("definite") || it.contains("all")) => {
                Kind::Leak
            }
            kind => kind
                .strip_prefix("Addr")
                .and_then(|len| len.parse().ok())
                .map_or(Kind::Other, Kind::Address),
        };
        let expected = "expected a frame: fun:NAME, obj:PATH, src:FILE[:LINE] or ...";
        let most_extra = if matches!(kind, Kind::Other | Kind::Syscall) {
            2
        } else {
            usize::from(leak_kinds.is_some())
        };
        if let Some(&(number, _)) = extra.get(most_extra) {
            return Err((number, expected));
        }
        let frames: Vec<_> = frames
            .iter()
            .map(|&(number, line)| Pattern::parse(line).ok_or((number, expected)))
            .collect::<Result<_, _>>()?;
        if frames.is_empty() {
            Err((start, "this suppression has no frame"))
        } else {
            Ok(Self { kind, frames })
        }
    }
}

impl Kind {
    fn covers(&self, finding: &Finding) -> bool {
        let is_access = matches!(finding.problem, Problem::HeapOverflow | Problem::UseAfterFree);
        match (self, finding.accessor) {
            (Self::Address(len), Accessor::Instruction(actual)) => is_access && *len == actual,
            (Self::Address(_), Accessor::Function) | (Self::Syscall, Accessor::Syscall) => {
                is_access
            }
            (Self::Free, _) => finding.problem == Problem::InvalidFree,
            (Self::Leak, _) => matches!(finding.problem, Problem::Leak { .. }),
            (Self::Race, _) => finding.problem == Problem::DataRace,
            _ => false,
        }
    }
}

impl Pattern {
    fn parse(line: &str) -> Option<Self> {
        Some(match line.split_once(':').map(|(word, rest)| (word, rest.trim())) {
            None if line == "..." => Self::AnyFrames,
            Some(("fun", name)) => {
                Self::Function(WildMatch::new(name.split('@').next().unwrap_or(name)))
            }
            Some(("obj", path)) => Self::Object(WildMatch::new(path)),
            Some(("src", place)) => match place
                .rsplit_once(':')
                .and_then(|(file, line)| Some((file, line.parse().ok()?)))
            {
                Some((file, line)) => Self::Source(WildMatch::new(file), Some(line)),
                None => Self::Source(WildMatch::new(place), None),
            },
            _ => return None,
        })
    }

    /// `is_replaced` says that Valgrind would have run a function of its own in this frame.
    fn matches(&self, frame: &Frame, is_replaced: bool) -> bool {
        let symbol = frame.symbol.as_deref().unwrap_or("???");
        match self {
            Self::AnyFrames => true,
            Self::Function(pattern) => {
                pattern.matches(symbol)
                    || frame.function.as_ref().is_some_and(|function| pattern.matches(function))
                    || is_replaced && symbol == "free" && pattern.to_string().starts_with("_Zd")
                    || is_in_libc(frame) && root(symbol) == root(&pattern.to_string())
                    || symbol.starts_with("__libc_start_") && pattern.matches("(below main)")
            }
            Self::Object(pattern) => {
                pattern.matches(&String::from_utf8_lossy(frame.module.as_deref().unwrap_or(b"???")))
                    || is_replaced && pattern.to_string().contains("vgpreload")
            }
            Self::Source(pattern, line) => {
                let name = frame.file.as_ref().and_then(|file| file.rsplit('/').next());
                name.is_some_and(|name| pattern.matches(name))
                    && line.is_none_or(|line| frame.line == Some(line))
            }
        }
    }
}

fn is_in_libc(frame: &Frame) -> bool {
    frame.module.as_ref().is_some_and(|it| hindsight_symbols::is_c_library(it))
}

/// What the C library's names for one function have in common.
fn root(name: &str) -> &str {
    let prefixes = ["__GI_", "_IO_new_", "_IO_", "__libc_"];
    match prefixes
        .iter()
        .fold(name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name))
        .trim_start_matches('_')
    {
        "clone3" => "clone",
        "memmove" => "memcpy",
        name => name,
    }
}

/// Whether the patterns match the start of the stack.
fn matches(patterns: &[Pattern], stack: &[Frame], is_replaced: bool) -> bool {
    // How many frames the patterns so far can have taken.
    let mut taken = vec![0];
    // Helgrind has frames of its own among the program's.
    let is_valgrinds = |it: &&Pattern| {
        matches!(it, Pattern::Object(path) if path.to_string().contains("vgpreload"))
            || matches!(it, Pattern::Function(name) if *name == WildMatch::new("mythread_wrapper"))
    };
    for pattern in
        patterns.iter().take(1).chain(patterns.iter().skip(1).filter(|it| !is_valgrinds(it)))
    {
        taken = match (pattern, taken.first()) {
            (Pattern::AnyFrames, Some(&least)) => (least..=stack.len()).collect(),
            _ => {
                let is_match = |&at: &usize| {
                    stack.get(at).is_some_and(|it| pattern.matches(it, is_replaced && at == 0))
                };
                taken.into_iter().filter(is_match).map(|at| at + 1).collect()
            }
        };
    }
    !taken.is_empty()
}
