//! What the terminal shows when a replay is over.

use std::cmp::Reverse;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hindsight_analysis::report::{
    Counts, Detected, Failure, MOST_CRASHES, Report, Scene, Site, SiteKind, Task, Verdict,
    assertions,
};
use hindsight_vmm::{DEFAULT_ASSERTION_LIMIT, Moment};

use super::{crash, diagnostic};
use crate::terminal;
use crate::text::{self, shell_word};

const MOST_ROWS: usize = 10;

/// The command that opens gdb at a failure.
pub struct DebugCommand {
    start: String,
    options: String,
    /// Whether the report's numbers are the recording's, and a debugger can find them at once.
    pub is_numbered: bool,
}

impl DebugCommand {
    /// Each of the `options` comes after a space.
    pub fn new(recording: &Path, task: &Task, mut options: String) -> Self {
        let program = std::env::args_os().next().unwrap_or_else(|| "hindsight".into());
        let mut recording = recording.as_os_str().as_bytes().to_vec();
        if recording.starts_with(b"-") {
            recording.splice(..0, *b"./");
        }
        if task.assert_limit != DEFAULT_ASSERTION_LIMIT.0 {
            options += &format!(" --assert-limit {}", task.assert_limit);
        }
        let start = format!("{} debug {}", shell_word(program.as_bytes()), shell_word(&recording));
        Self { start, options, is_numbered: task.from == Moment::after(0) }
    }

    /// What stands before and after the place.
    pub fn parts(&self) -> [String; 2] {
        [format!("{} --at ", self.start), self.options.clone()]
    }

    pub fn at_moment(&self, scene: &Scene) -> String {
        self.parts().join(&shell_word(scene.moment.as_bytes()))
    }

    /// Each failure with its command.
    pub fn for_failures<'a>(
        &self,
        report: &'a Report,
    ) -> impl Iterator<Item = (&'a Failure, String)> {
        let mut number = 0;
        report.failures.iter().map(move |failure| {
            number += usize::from(!failure.kind.is_finding());
            let command = match number {
                _ if !self.is_numbered || failure.kind.is_finding() => {
                    self.at_moment(&failure.scene)
                }
                1 => self.parts().join("failure"),
                _ => self.parts().join(&format!("failure:{number}")),
            };
            (failure, command)
        })
    }
}

/// The failures themselves have been shown by now. `can_detect` is asked only if nothing has been checked.
pub fn summarise(
    report: &Report,
    task: &Task,
    command: &DebugCommand,
    can_detect: &dyn Fn() -> bool,
) {
    let is_cut_short = report.error.is_some() || !task.keep_going && report.has_failed_assertion();
    if !is_cut_short && report.unfinished.is_none() {
        terminal::say_lines(site_lines(report));
    }
    if !report.complete && !is_cut_short {
        terminal::warn_incomplete();
    }
    report.strict.iter().for_each(|reason| terminal::say(format_args!("--strict: {reason}")));
    report.detected.iter().flat_map(|it| &it.unchecked).for_each(terminal::warn);
    let has_checked_nothing =
        task.assertions && task.detection.is_none() && report.assertions.evaluated == 0;
    if has_checked_nothing && report.result == Verdict::Passed && report.shard.is_none() {
        let hint =
            if can_detect() { "; --detect all looks for heap errors, leaks and races" } else { "" };
        terminal::say(format_args!(
            "no assertion ran, so only the replay itself was checked{hint}"
        ));
    }
    match &report.error {
        Some(error) => terminal::say(error),
        None => terminal::say(conclusion(report, task)),
    }
    tell_ways_to_gdb(report, task, command);
}

pub fn tell_ways_to_gdb(report: &Report, task: &Task, command: &DebugCommand) {
    for (failure, command) in command.for_failures(report) {
        let site = report.sites.iter().find(|site| site.id == failure.site);
        let heading = match (site, failure.count) {
            (_, count) if failure.kind.is_finding() => {
                let times = (count > 1).then(|| format!(", {count} times"));
                format!("{}{}; ", diagnostic::title(failure), times.unwrap_or_default())
            }
            (Some(site), 1) if task.keep_going => format!("{} failed once; ", site.place()),
            (Some(site), count) if count > 1 => {
                format!("{} failed {count} times; ", site.place())
            }
            _ => String::new(),
        };
        terminal::say_lines([format!("  {heading}to open gdb there"), format!("    {command}")]);
    }
    for it in &report.crashes {
        let command = format!("    {}", command.at_moment(&it.scene));
        terminal::say_lines([format!("  {}; to open gdb there", crash::title(it)), command]);
    }
}

pub(super) fn conclusion(report: &Report, task: &Task) -> String {
    let Counts { evaluated, failed, skipped } = report.assertions;
    let mut line =
        report.shard.as_ref().map_or("replay".into(), |it| format!("shard {}", it.shard));
    line += &match (&report.unfinished, report.result) {
        (Some(unfinished), _) if unfinished.reached == Moment::END => {
            " interrupted after its assertions: ".to_owned()
        }
        (Some(unfinished), _) => format!(" interrupted at {}: ", unfinished.reached),
        (_, Verdict::Passed) => " passed: ".to_owned(),
        (_, Verdict::Incomplete) => " incomplete, with no failure: ".to_owned(),
        _ => " failed: ".to_owned(),
    };
    line += &match task.assertions {
        true => format!("{} evaluated", assertions(evaluated)),
        false => "assertions were off".to_owned(),
    };
    if failed > 0 {
        line += &format!(", {failed} failed");
    }
    if skipped > 0 {
        line += &format!(", {skipped} skipped");
    }
    if let Some(detected) = &report.detected {
        line += &format!("; {}", detected_words(report, detected, task));
    }
    line += &match report.crashes.len() {
        0 => String::new(),
        1 => "; 1 crash".to_owned(),
        MOST_CRASHES => format!("; {MOST_CRASHES} crashes or more"),
        count => format!("; {count} crashes"),
    };
    if let Some(status) = report.ending() {
        line += &format!("; the program {}", text::ending(status));
    }
    if report.unfinished.is_some() {
        line += "; the same command with --resume goes on from there";
    }
    line
}

fn detected_words(report: &Report, detected: &Detected, task: &Task) -> String {
    let mut words = match report.failures.iter().filter(|failure| failure.kind.is_finding()).count()
    {
        0 => "no finding".to_owned(),
        1 => "1 finding".to_owned(),
        count => format!("{count} findings"),
    };
    words += &format!(" ({})", detected.detectors.join(", "));
    match detected.suppressed {
        Some(count @ 1..) => words + &format!(", {count} suppressed"),
        None if !task.keep_going => words + ", and --keep-going would look for more",
        _ => words,
    }
}

/// The costliest sites, and what never happened.
fn site_lines(report: &Report) -> Vec<String> {
    let (mut reached, unreached): (Vec<_>, Vec<_>) =
        report.sites.iter().partition(|site| site.counts.evaluated > 0);
    reached.sort_by_key(|site| Reverse(site.ticks));
    let total: f64 = reached.iter().map(|site| site.ticks as f64).sum();
    let row = |site: &&Site| {
        let Counts { evaluated, failed, skipped } = site.counts;
        let (ticks, share) = (site.ticks, 100.0 * site.ticks as f64 / total.max(1.0));
        let mut row = format!("{evaluated:>12} {failed:>8} {skipped:>8} {ticks:>14} {share:>4.0}%");
        row += &format!("  {}", site.title());
        if site.kind == SiteKind::Sometimes {
            row += &format!(" (held: {})", site.held);
        }
        row
    };
    let heading = "   evaluated   failed  skipped          ticks  cost  site";
    let mut lines = list(heading, reached.iter().map(row).collect());
    // Another shard may have them.
    if report.shard.is_none() {
        let unreached = unreached.iter().map(|site| format!("    {}", site.title()));
        lines.extend(list("  never reached", unreached.collect()));
        let never = report.sometimes.iter().filter(|it| it.held == 0);
        lines.extend(list("  never held", never.map(|it| format!("    {}", it.name)).collect()));
    }
    lines
}

fn list(heading: &str, mut rows: Vec<String>) -> Vec<String> {
    if rows.len() > MOST_ROWS {
        let more = rows.split_off(MOST_ROWS).len();
        rows.push(format!("    and {more} more, which --report lists"));
    }
    if !rows.is_empty() {
        rows.insert(0, heading.to_owned());
    }
    rows
}
