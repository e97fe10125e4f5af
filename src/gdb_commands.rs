//! What `when`, `goto`, `process`, `checkpoint`, `restart`, `failures` and `blame` do in gdb.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use hindsight_analysis::{AnalysisError, Catalog, FailureDetails};
use hindsight_gdb_bridge::Guide;
use hindsight_symbols::Search;
use hindsight_timeline::Timeline;
use hindsight_vmm::{Failure, Moment, Pid, ReplayError, Site};

use crate::place::Place;
use crate::report::diagnostic::{blame_lines, verdict};
use crate::text::{self, printable};
use crate::travel::Traveller;

const USAGE: &str = "the commands are when, checkpoint, goto WHERE, process PID, restart [N], failures and blame [N]";

const MOST_REPEATS: usize = 10;

pub struct Commands<'a> {
    search: &'a Search,
    catalog: OnceCell<Catalog>,
    checkpoints: Vec<(Moment, Option<Pid>)>,
    /// The failure that was last visited.
    failure: Option<(Moment, Failure)>,
    /// What the running command has to say, even if it then fails.
    lines: Vec<String>,
}

impl<'a> Commands<'a> {
    pub fn new(search: &'a Search, failure: Option<&FailureDetails>) -> Self {
        let failure = failure.map(|details| (details.moment, details.failure.clone()));
        Self {
            search,
            catalog: OnceCell::new(),
            checkpoints: Vec::new(),
            failure,
            lines: Vec::new(),
        }
    }

    fn travel(&mut self, traveller: &mut Traveller, command: &str) -> Result<()> {
        let details = match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["failures"] => return self.list_failures(traveller),
            ["goto", place] => place.parse().and_then(|it| traveller.aim_at(it).go(it))?,
            ["goto"] => bail!("goto needs a place: try `help goto`"),
            ["blame", number] => traveller.leave_process().go(format!("blame:{number}").parse()?)?,
            ["blame"] => match self.failure.clone() {
                Some((moment, failure)) => {
                    traveller.leave_process().seek(moment)?;
                    let details = FailureDetails::gather(traveller.timeline, failure, self.search)?;
                    Some(traveller.go_to_blame(details)?)
                }
                None => traveller.leave_process().go(Place::Blame(1))?,
            },
            ["process", pid] => {
                let pid = pid.parse().ok().context("process needs a pid: try `help process`")?;
                traveller.go_to_process(Pid(pid)).map(|()| None)?
            }
            ["restart"] => self.restart(traveller, Some(self.checkpoints.len()))?,
            ["restart", number] => self.restart(traveller, number.parse().ok())?,
            _ => bail!("{USAGE}"),
        };
        if let Some(details) = details {
            let source = details.site.as_ref().map_or(details.failure.site.to_string(), |site| {
                format!("{}:{}: {}", site.file, site.line, site.expression)
            });
            self.lines.extend(headline(&details.failure, &source, details.moment));
            self.lines.extend(blame_lines(&details.entry(text::describe_writer), false));
            self.failure = Some((details.moment, details.failure));
        }
        traveller.settle_process()?;
        traveller.timeline.save_if_slow(&mut traveller.interrupted)?;
        self.lines.push(when(traveller.timeline));
        Ok(())
    }

    fn restart(
        &self,
        traveller: &mut Traveller,
        number: Option<usize>,
    ) -> Result<Option<FailureDetails>> {
        let kept = number.and_then(|number| self.checkpoints.get(number.checked_sub(1)?));
        let &(moment, pid) = kept.context("there is no such checkpoint")?;
        traveller.leave_process().go(Place::Moment(moment))?;
        pid.into_iter().for_each(|pid| traveller.choose_process(pid));
        Ok(None)
    }

    fn list_failures(&mut self, traveller: &mut Traveller) -> Result<()> {
        let searched = traveller.find_all_failures();
        let failures = traveller.timeline.failures();
        if failures.is_empty() {
            self.lines.push("no assertion is known to fail".to_owned());
            return searched;
        }
        self.lines.push("these assertions fail; `goto failure:N` goes to one".to_owned());
        let sites: BTreeSet<_> = failures.iter().map(|found| found.site).collect();
        let shown = failures.len().min(sites.len() + MOST_REPEATS);
        for (number, found) in (1..).zip(&failures[..shown]) {
            let source = self.source(traveller.timeline, Some(found.site), &found.failure);
            self.lines.push(format!("  {number:<3} {source}"));
            self.lines.push(format!("      at moment {} in process {}", found.moment, found.pid));
        }
        if shown < failures.len() {
            self.lines.push(format!("  and the same ones again, up to {}", failures.len()));
        }
        searched
    }

    /// What the source says of an assertion. Its process need not exist at present.
    fn source(&self, timeline: &Timeline, site: Option<Site>, failure: &Failure) -> String {
        if let Some(text) = failure.check.and_then(|number| timeline.check_text(number)) {
            return text.to_string();
        }
        let catalog = self.catalog.get_or_init(|| Catalog::new(timeline.recording(), None));
        match site.map(|site| catalog.site(site)).map(|it| (it.file, it.line, it.expression)) {
            Some((Some(file), Some(line), Some(expression))) => {
                format!("{}:{line}: {expression}", self.search.source_map.apply(&file))
            }
            _ => failure.site.to_string(),
        }
    }
}

impl Guide for Commands<'_> {
    fn describe(&mut self, timeline: &mut Timeline, failure: &Failure) -> String {
        self.failure = Some((timeline.moment(), failure.clone()));
        let source = self.source(timeline, timeline.site(failure), failure);
        join(headline(failure, &source, timeline.moment()))
    }

    fn answer(&mut self, timeline: &mut Timeline, command: &str) -> Option<String> {
        Some(match command.split_whitespace().next().unwrap_or_default() {
            "when" => when(timeline),
            "checkpoint" => match timeline.checkpoint() {
                Ok(()) => {
                    self.checkpoints.push((timeline.moment(), timeline.followed()));
                    format!("checkpoint {} is {}", self.checkpoints.len(), when(timeline))
                }
                Err(error) => printable(error.to_string()),
            },
            "goto" | "process" | "restart" | "failures" | "blame" => return None,
            _ => USAGE.to_owned(),
        })
    }

    fn run(
        &mut self,
        timeline: &mut Timeline,
        command: &str,
        pid: Pid,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<String, ReplayError> {
        let bookmark = timeline.bookmark()?;
        let mut traveller =
            Traveller { timeline, search: self.search, pid: Some(pid), interrupted };
        let travelled = self.travel(&mut traveller, command);
        let mut lines = std::mem::take(&mut self.lines);
        if let Err(error) = travelled {
            timeline.follow(pid);
            timeline.return_to(&bookmark)?;
            match error.downcast::<ReplayError>() {
                Ok(error) => return Err(error),
                Err(error) => match error.downcast::<AnalysisError>() {
                    Ok(AnalysisError::Replay(error)) => return Err(error),
                    Ok(error) => lines.push(error.to_string()),
                    Err(error) => lines.push(format!("{error:#}")),
                },
            }
        }
        Ok(join(lines))
    }
}

fn when(timeline: &Timeline) -> String {
    let process = timeline.followed().map(|pid| format!(" in process {pid}")).unwrap_or_default();
    format!("at moment {} ({}){process}", timeline.moment(), text::time(timeline.clock()))
}

fn headline(failure: &Failure, source: &str, moment: Moment) -> Vec<String> {
    let mut lines = vec![format!("{} at {source}", verdict(failure.kind.into()))];
    if !failure.message.is_empty() {
        lines.push(format!("  {}", printable(failure.message.trim_ascii_end())));
    }
    lines.push(format!("  at moment {moment}"));
    lines
}

/// The bridge names Hindsight before the first line. Those that are indented continue the last.
fn join(lines: Vec<String>) -> String {
    let mut text = String::new();
    for line in lines {
        let start = if line.starts_with(' ') { "\n" } else { "\nhindsight: " };
        text += &format!("{}{}", if text.is_empty() { "" } else { start }, printable(line));
    }
    text
}
