//! A crash as the terminal shows it.

use hindsight_analysis::report::{Crash, CrashKind, Hop};

use super::diagnostic::{describe, scene_lines, source_lines};

/// Of the steps between a crash and its origin, and of the origin's backtrace.
const MOST_STEPS: usize = 8;
const FRAMES_SHOWN: usize = 8;

pub fn verdict(kind: CrashKind) -> &'static str {
    match kind {
        CrashKind::Signal => "crash",
        CrashKind::Panic => "panic",
        CrashKind::Exception => "uncaught exception",
        CrashKind::Sanitizer => "sanitizer report",
    }
}

/// A crash in a few words.
pub fn title(crash: &Crash) -> String {
    format!("{} in process {}", verdict(crash.kind), crash.scene.pid)
}

/// A message of one line goes beside the title.
pub fn headlines(crash: &Crash) -> Vec<String> {
    match crash.message.lines().collect::<Vec<_>>()[..] {
        [line] => vec![format!("{}: {line}", title(crash))],
        ref lines => [title(crash)]
            .into_iter()
            .chain(lines.iter().map(|line| format!("      = {line}")))
            .collect(),
    }
}

pub fn lines(crash: &Crash) -> Vec<String> {
    let mut lines = headlines(crash);
    lines[0].insert_str(0, "hindsight: ");
    [
        lines,
        source_lines(&crash.scene),
        scene_lines(&crash.scene, usize::MAX),
        origin_lines(&crash.origin),
    ]
    .concat()
}

/// `hops` go backward.
pub fn origin_lines(hops: &[Hop]) -> Vec<String> {
    let Some((origin, way)) = hops.split_last() else { return Vec::new() };
    let step = |Hop { value, scene, .. }: &Hop| {
        let place = scene.own_frame().map(describe).unwrap_or_default();
        format!("  through  {place}, as {value}, at {} in thread {}", scene.moment, scene.tid)
    };
    let mut lines: Vec<_> = way.iter().map(step).collect();
    if lines.len() > MOST_STEPS {
        let left_out = lines.len() - MOST_STEPS;
        lines.splice(
            MOST_STEPS / 2..MOST_STEPS / 2 + left_out,
            [format!("           and {left_out} more places")],
        );
    }
    let by = origin.by.as_ref().map(|cause| format!(", by {cause}")).unwrap_or_default();
    lines.push(format!("  origin   the value {} was made here{by}", origin.value));
    [lines, source_lines(&origin.scene), scene_lines(&origin.scene, FRAMES_SHOWN)].concat()
}
