//! The transcripts in `docs/debugging.md`, in which `…` stands for any text within a line.

use super::*;

/// Each with the text before it.
fn blocks<'a>(guide: &'a str, language: &str) -> Vec<(&'a str, &'a str)> {
    let parts: Vec<_> = guide.split(&format!("```{language}\n")).collect();
    parts.windows(2).map(|pair| (pair[0], pair[1].split("```").next().unwrap())).collect()
}

fn matches(pattern: &str, line: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('…') else { return pattern == line };
    line.strip_prefix(start).is_some_and(|line| {
        (0..=line.len()).any(|skipped| line.get(skipped..).is_some_and(|it| matches(rest, it)))
    })
}

/// A line that is only `…` stands for any number of lines.
fn all_match(patterns: &[String], lines: &[String]) -> bool {
    match (patterns, lines) {
        ([any, rest @ ..], _) if any == "…" => {
            (0..=lines.len()).any(|n| all_match(rest, &lines[n..]))
        }
        ([pattern, patterns @ ..], [line, lines @ ..]) => {
            matches(pattern, line) && all_match(patterns, lines)
        }
        _ => patterns.is_empty() && lines.is_empty(),
    }
}

/// Without blank lines, and with single spaces.
fn lines(text: &str) -> Vec<String> {
    let lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.filter(|line| !line.is_empty()).collect()
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_transcripts_are_true() {
    let (guide, work) = (fs::read_to_string(checkout("docs/debugging.md")).unwrap(), scratch());
    for (before, source) in [blocks(&guide, "c"), blocks(&guide, "rust")].concat() {
        let name = before.rsplit("This `").next().unwrap().split('`').next().unwrap();
        fs::write(work.path().join(name), source).unwrap();
    }
    let transcripts = blocks(&guide, "console");
    assert_eq!(transcripts.len(), 4);
    transcripts.into_iter().for_each(|(_, transcript)| check(transcript, &work));
}

fn check(transcript: &str, work: &tempfile::TempDir) {
    let mut gdb = "-- -nx -batch".to_owned();
    for command in transcript.lines().filter_map(|line| line.strip_prefix("(gdb) ")) {
        gdb += &format!(" -ex 'echo (gdb) {command}\\n' -ex '{command}'");
    }
    let mut script = "exec 2>&1\n".to_owned();
    for command in transcript.lines().filter_map(|line| line.strip_prefix("$ ")) {
        let more = if command.starts_with("hindsight debug") { gdb.as_str() } else { "" };
        script += &format!("cat <<'END'\n$ {command}\nEND\n{command} {more}\n");
    }
    let binaries = std::path::Path::new(crate::harness::HINDSIGHT).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).current_dir(work).env("PATH", path).env_remove("DEBUGINFOD_URLS");
    let outcome =
        run(shell.env("XDG_DATA_HOME", work.path()).env("HINDSIGHT_PLATFORM", platform()));
    assert!(all_match(&lines(transcript), &lines(&outcome.expect_code(0).stdout)), "{outcome}");
}
