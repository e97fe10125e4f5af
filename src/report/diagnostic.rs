//! A failure as the terminal shows it, in the style of a compiler's error.

use std::path::Path;

use hindsight_analysis::report::{Blame, Failure, FailureKind, Frame, Related, Role, Scene};

use crate::text::{self, printable};

/// How much of a writer's backtrace is shown: the likeliest one's, and any other's.
const FRAMES_SHOWN: [usize; 2] = [12, 3];
/// Of any backtrace, and of the runtime's frames in a row.
const MOST_FRAMES: usize = 40;
const FEWEST_FOLDED: usize = 3;
const MOST_COLUMNS: usize = 200;

pub fn verdict(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::False => "assertion failed",
        FailureKind::AssertionCrashed => "assertion crashed",
        FailureKind::AssertionTimeout => "assertion timed out",
        FailureKind::HeapOverflow => "heap overflow",
        FailureKind::UseAfterFree => "use after free",
        FailureKind::InvalidFree => "invalid free",
        FailureKind::Leak => "leak",
        FailureKind::DataRace => "data race",
    }
}

pub fn headline(failure: &Failure) -> String {
    let what = verdict(failure.kind);
    failure.expression.as_ref().map_or(what.to_owned(), |text| format!("{what}: {text}"))
}

/// A finding in a few words.
pub fn title(finding: &Failure) -> String {
    let place = match (&finding.file, finding.line) {
        (Some(file), Some(line)) => Some(format!(" at {file}:{line}")),
        _ => finding
            .scene
            .backtrace
            .iter()
            .find(|it| !it.is_runtime())
            .map(|it| format!(" in {}", describe(it))),
    };
    format!("{}{}", verdict(finding.kind), place.unwrap_or_default())
}

/// All but the blame, which may take a while to find.
pub fn opening_lines(failure: &Failure) -> Vec<String> {
    let mut lines = vec![format!("hindsight: {}", headline(failure))];
    let message = failure.message.trim_ascii_end();
    let mut quote = None;
    if let (Some(file), Some(line)) = (&failure.file, failure.line) {
        // The debug information has the directory that `__FILE__` lacks.
        let frames = failure.scene.backtrace.iter().filter_map(|frame| frame.file.as_ref());
        let name = Path::new(file).file_name();
        let mut paths = frames.filter(|path| Path::new(path).file_name() == name).chain([file]);
        quote = paths.find_map(|path| excerpt(path, line, message));
        lines.push(format!("    --> {file}:{line}"));
    }
    let bare = || (!message.is_empty()).then(|| vec![format!("      = {message}")]);
    lines.extend(quote.or_else(bare).unwrap_or_default());
    lines.extend(scene_lines(&failure.scene, usize::MAX));
    lines
}

pub fn blame_lines(failure: &Failure, with_source: bool) -> Vec<String> {
    let mut lines = Vec::new();
    // Beside a confirmed write, guesses are only in the JSON.
    let is_sure = failure.blame.first().is_some_and(|it| it.confirmed);
    let shown = failure.blame.iter().filter(|it| it.confirmed || !is_sure);
    for (index, Blame { address, size, by, scene, confirmed, .. }) in shown.enumerate() {
        let label = if index == 0 { "blame   " } else { "or else " };
        let size = if *size == 1 { "byte".into() } else { format!("{size} bytes") };
        let by = by.as_ref().map(|cause| format!(", by {cause}")).unwrap_or_default();
        lines.push(format!("  {label} the last write to the {size} at {address}{by}"));
        lines.push(match confirmed {
            true => "    confirmed: the assertion holds with that write undone".to_owned(),
            false => "    a guess: the assertion still fails with that write undone".to_owned(),
        });
        if with_source && index == 0 {
            lines.extend(source_lines(scene));
        }
        lines.extend(scene_lines(scene, FRAMES_SHOWN[index.min(1)]));
    }
    lines
}

fn related_lines(Related { role, scene }: &Related) -> Vec<String> {
    let heading = match role {
        Role::Allocated => "  the block was allocated",
        Role::Freed => "  the block was freed",
        Role::OtherAccess => "  the other access was",
    };
    [vec![heading.to_owned()], scene_lines(scene, FRAMES_SHOWN[0])].concat()
}

pub fn lines(failure: &Failure) -> Vec<String> {
    let related = failure.related.iter().flat_map(related_lines).collect();
    [opening_lines(failure), blame_lines(failure, true), related].concat()
}

pub(super) fn scene_lines(scene: &Scene, most_frames: usize) -> Vec<String> {
    let Scene { moment, time, pid, tid, thread, backtrace } = scene;
    let thread = format!("thread {tid} {} of process {pid}", text::quoted(thread.as_bytes()));
    let frames = folded(backtrace).into_iter().take(most_frames);
    [format!("    at moment {moment} ({time}) in {thread}")].into_iter().chain(frames).collect()
}

/// A run of the runtime's frames takes one line, apart from the one that the program has called.
fn folded(backtrace: &[Frame]) -> Vec<String> {
    let (mut lines, mut depth) = (Vec::new(), 0);
    let has_own = backtrace.iter().any(|frame| !frame.is_runtime());
    for run in backtrace.chunk_by(|a, b| a.is_runtime() == b.is_runtime()) {
        let is_called = depth == 0 && run.len() < backtrace.len();
        let hidden = run.len() - usize::from(is_called);
        let hidden =
            if has_own && run[0].is_runtime() && hidden >= FEWEST_FOLDED { hidden } else { 0 };
        lines.extend(
            (hidden > 0).then(|| format!("        {hidden} frames of the runtime and libraries")),
        );
        lines.extend(
            run.iter().zip(depth..).skip(hidden).map(|(frame, depth)| frame_line(frame, depth)),
        );
        depth += run.len();
    }
    if lines.len() > MOST_FRAMES {
        let left_out = lines.len() - MOST_FRAMES;
        lines.splice(
            MOST_FRAMES / 2..MOST_FRAMES / 2 + left_out,
            [format!("        {left_out} more lines, which --report has")],
        );
    }
    lines
}

/// A frame's line in a backtrace.
pub fn frame_line(frame: &Frame, depth: usize) -> String {
    format!("    #{depth:<2} {}", describe(frame))
}

pub(super) fn describe(frame: &Frame) -> String {
    let function = frame.function.as_ref().unwrap_or(&frame.address);
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{function} at {file}:{line}"),
        (.., Some(module)) => format!("{function} in {module}"),
        _ => function.clone(),
    }
}

/// The call of `memcpy` says more than the library's source, or a header's wrapper for it.
pub(super) fn source_lines(scene: &Scene) -> Vec<String> {
    let quote = |frame: &Frame| {
        let (file, line) = (frame.file.as_ref()?, frame.line?);
        Some([vec![format!("    --> {file}:{line}")], excerpt(file, line, "")?].concat())
    };
    scene.backtrace.iter().filter(|frame| !frame.is_runtime()).find_map(quote).unwrap_or_default()
}

/// The line, underlined and labelled.
fn excerpt(path: &str, number: u32, label: &str) -> Option<Vec<String>> {
    let content = hindsight_symbols::read_source(path)?;
    let line = content.split(|&byte| byte == b'\n').nth(number.checked_sub(1)?.try_into().ok()?)?;
    let line = printable(String::from_utf8_lossy(line).trim_end().replace('\t', "    "));
    let line: String = line.chars().take(MOST_COLUMNS).collect();
    let code = Some(line.trim_start_matches(' ')).filter(|code| !code.is_empty())?;
    let (indent, marks) = (&line[..line.len() - code.len()], "^".repeat(code.chars().count()));
    let margin = " ".repeat(number.to_string().len().max(5));
    Some(vec![
        format!("{margin} |"),
        format!("{number:>5} | {line}"),
        format!("{margin} | {indent}{marks} {label}").trim_end().to_owned(),
    ])
}
