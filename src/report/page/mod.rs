//! `--html`: the report as one page that needs nothing else.
//!
//! Guest text gets into the markup only through [`text`], and into the script only as JSON.

mod lanes;
mod nodes;
mod transcript;

use std::cmp::Reverse;
use std::ffi::OsString;

use hindsight_analysis::report::{Counts, Report, Site, SiteKind, Task, Verdict};
use hindsight_replay_log::{Recording, Story};

use self::lanes::Mark;
pub use self::transcript::Transcript;
use super::summary::conclusion;
use super::{DebugCommand, crash, diagnostic};
use crate::text::{printable, shell_word};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// A replay that has begun.
pub struct Run<'a> {
    pub recording: &'a Recording,
    pub task: &'a Task,
    pub command: &'a DebugCommand,
    pub transcript: Transcript,
    pub story: Option<Story>,
    /// How a search has found it to fail, where a replay cannot tell.
    pub verdict: Option<&'a str>,
}

fn text(text: &str) -> String {
    quick_xml::escape::escape(printable(text)).into_owned()
}

pub fn to_html(report: &Report, run: Option<Run<'_>>) -> String {
    let searched = run.as_ref().and_then(|run| run.verdict).map(str::to_owned);
    let verdict = match report.result {
        _ if report.unfinished.is_some() => ("unsure", "Interrupted"),
        _ if report.error.is_some() => ("bad", "Could not be replayed"),
        _ if searched.is_some() => ("bad", "Failed"),
        Verdict::Passed if report.crashes.is_empty() => ("good", "Passed"),
        Verdict::Passed => ("bad", "The program crashed"),
        Verdict::Incomplete => ("unsure", "Incomplete"),
        _ => ("bad", "Failed"),
    };
    let words = run.iter().flat_map(|run| &run.recording.header().command);
    let words = Vec::from_iter(words.map(|word| shell_word(word)));
    let summary =
        report.error.clone().or(searched).or_else(|| Some(conclusion(report, run.as_ref()?.task)));
    let unchecked = report.detected.iter().flat_map(|it| &it.unchecked);
    let remarks = summary.iter().chain(&report.strict).chain(unchecked);
    frame(verdict, &words, remarks, &run.map(|run| body(report, &run)).unwrap_or_default())
}

/// For a search that has found no failure.
pub fn of_a_search(command: &[OsString], sums: &Report, remarks: &[String]) -> String {
    let words = Vec::from_iter(command.iter().map(|word| shell_word(word.as_encoded_bytes())));
    frame(("good", "Passed"), &words, remarks.iter(), &sites(sums))
}

fn frame<'a>(
    (class, verdict): (&str, &str),
    words: &[String],
    remarks: impl Iterator<Item = &'a String>,
    body: &str,
) -> String {
    let remarks: String = remarks.map(|it| format!("<p>{}</p>", text(it))).collect();
    let (program, style) = (text(&words.join(" ")), include_str!("page.css"));
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{verdict}: {program}</title><style>{style}</style></head>
<body><header class="{class}"><h1>{verdict}</h1><code>{program}</code>{remarks}</header>
{body}</body></html>
"#
    )
}

fn body(report: &Report, run: &Run<'_>) -> String {
    let failures = (1..).zip(run.command.for_failures(report)).map(|(number, (it, command))| {
        (
            Mark {
                scene: &it.scene,
                id: format!("failure-{number}"),
                title: diagnostic::headline(it),
            },
            diagnostic::lines(it),
            command,
        )
    });
    let crashes = (1..).zip(&report.crashes).map(|(number, it)| {
        let title = crash::headlines(it).swap_remove(0);
        (
            Mark { scene: &it.scene, id: format!("crash-{number}"), title },
            crash::lines(it),
            run.command.at_moment(&it.scene),
        )
    });
    let (mut marks, mut cards) = (Vec::new(), String::new());
    for (mark, lines, command) in failures.chain(crashes) {
        cards += &card(&mark, &lines[1..], &command, marks.len() < 3);
        marks.push(mark);
    }
    let mut data = run.transcript.to_json(run.story.as_ref());
    data["command"] = run.command.parts().map(printable).to_vec().into();
    // No tag or comment can then begin within the script.
    let data = data.to_string().replace('<', "\\u003c");
    let (lanes, sites, script) =
        (lanes::to_html(run.recording, &marks), sites(report), include_str!("output.js"));
    let story = run.story.as_ref().filter(|it| it.has_nodes() || !it.faults.is_empty());
    let nodes = story.map(nodes::to_html).unwrap_or_default();
    format!(
        r#"{nodes}{lanes}
{cards}
<h2>Output</h2>
<div class="bar"><input id="search" type="search" placeholder="Search the output" aria-label="Search the output"><span id="count" class="note"></span></div>
<div id="output" tabindex="0"><div id="height"><div id="rows"></div></div></div>
<p class="command"><code id="command">Choose a line for the command that opens gdb there.</code></p>
{sites}
<script type="application/json" id="data">{data}</script>
<script>{script}</script>"#
    )
}

fn card(mark: &Mark<'_>, lines: &[String], command: &str, is_open: bool) -> String {
    let row = |line: &String| {
        let class = match line.trim_start() {
            rest if rest.len() + 2 == line.len()
                && !rest.starts_with(|it: char| it.is_ascii_digit()) =>
            {
                "step"
            }
            rest if rest
                .trim_start_matches(|it: char| it.is_ascii_digit())
                .trim_start()
                .starts_with('|') =>
            {
                "source"
            }
            _ => "",
        };
        format!("<span class=\"{class}\">{}</span>\n", text(line))
    };
    let (rows, open) =
        (lines.iter().map(row).collect::<String>(), if is_open { " open" } else { "" });
    let (id, title, command) = (&mark.id, text(&mark.title), text(command));
    format!(
        r#"<details{open}><summary>{title}</summary><pre id="{id}">{rows}</pre><p class="command"><code>{command}</code></p></details>"#
    )
}

fn sites(report: &Report) -> String {
    let mut sites: Vec<_> = report.sites.iter().collect();
    sites.sort_by_key(|site| Reverse((site.counts.failed > 0, site.ticks)));
    let row = |site: &&Site| {
        let Counts { evaluated, failed, skipped } = site.counts;
        let held = (site.kind == SiteKind::Sometimes).then(|| format!(" (held: {})", site.held));
        let (class, title) = (
            if failed > 0 { "bad" } else { "" },
            text(&(site.title() + &held.unwrap_or_default())),
        );
        format!(
            r#"<tr class="{class}"><td>{title}<td>{evaluated}<td>{failed}<td>{skipped}<td>{}"#,
            site.ticks
        )
    };
    match sites.iter().map(row).collect::<String>() {
        rows if rows.is_empty() => rows,
        rows => format!(
            "<h2>Sites</h2><table><tr><th>Site<th>Evaluated<th>Failed<th>Skipped<th>Ticks{rows}</table>"
        ),
    }
}
