//! Taking a timeline to a [`Place`], for `debug --at` and for gdb's `goto`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use hindsight_analysis::report::Failure;
use hindsight_analysis::{Detection, FailureDetails, ToolRun};
use hindsight_kernel::signal_name;
use hindsight_replay_log::{Crash, Recording, TaskStart};
use hindsight_symbols::Search;
use hindsight_timeline::{Observer, ReplaySession, Resume, StopReason, Timeline};
use hindsight_vmm::{ExitStatus, FailureKind, Moment, Pid};

use crate::blame_progress::BlameProgress;
use crate::place::{self, Place};

/// Nothing that a debugger has set stops a traveller.
struct Deaf<'a>(&'a mut dyn FnMut() -> bool);

impl Observer for Deaf<'_> {
    fn interrupted(&mut self) -> bool {
        self.0()
    }

    fn wants(&mut self, _: &mut ReplaySession, _: &StopReason) -> bool {
        false
    }
}

pub struct Traveller<'a> {
    pub timeline: &'a mut Timeline,
    pub search: &'a Search,
    /// The process that the timeline follows, if that is settled.
    pub pid: Option<Pid>,
    pub interrupted: &'a mut dyn FnMut() -> bool,
}

impl Traveller<'_> {
    /// Gives the failure, if the place belongs to one. After an error the timeline may be anywhere.
    pub fn go(&mut self, place: &Place) -> Result<Option<FailureDetails>> {
        match *place {
            Place::Start => self.go_to_start()?,
            Place::End => self.seek(Moment::END)?,
            Place::Failure(number) => return self.go_to_failure(number).map(Some),
            Place::Blame(number) => {
                let failure = self.go_to_failure(number)?;
                return self.go_to_blame(failure).map(Some);
            }
            Place::Crash(number) => drop(self.go_to_crash(number)?),
            Place::Output(ref pattern) => self.go_to_output(pattern)?,
            Place::Time(time) => self.seek(place::moment_at(self.timeline.recording(), time)?)?,
            Place::Moment(moment) => {
                self.seek(moment)?;
                place::check_moment(moment, self.timeline.moment())?;
            }
        }
        Ok(None)
    }

    pub fn seek(&mut self, moment: Moment) -> Result<()> {
        check(self.timeline.seek(moment, &mut Deaf(self.interrupted))?).map(drop)
    }

    /// The first instruction of the process.
    fn go_to_start(&mut self) -> Result<()> {
        let Some(pid) = self.pid else { return self.seek(Moment::after(0)) };
        self.go_to_first_instruction(pid, birth(self.timeline.recording(), pid)?)
    }

    /// The first that the process executes from that moment on.
    pub fn go_to_first_instruction(&mut self, pid: Pid, from: Moment) -> Result<()> {
        self.seek(from)?;
        loop {
            match self.resume(Resume::UntilProcess(pid))? {
                StopReason::Stepped => return Ok(()),
                StopReason::LastMoment | StopReason::End => {
                    bail!("process {pid} executes no instruction in this recording")
                }
                _ => {}
            }
        }
    }

    /// In whichever process it is.
    pub fn go_to_failure(&mut self, number: usize) -> Result<FailureDetails> {
        match check(self.timeline.go_to_failure(number, &mut Deaf(self.interrupted))?)? {
            StopReason::Failure(failure) => {
                Ok(FailureDetails::gather(self.timeline, failure, self.search)?)
            }
            _ => match self.timeline.failures().len() {
                0 => bail!("no assertion fails in this recording"),
                last => bail!("there is no failure {number}: the last is {last}"),
            },
        }
    }

    /// Counts every failure of the process, from its start.
    pub fn go_to_failure_in(&mut self, pid: Pid, number: usize) -> Result<FailureDetails> {
        self.seek(birth(self.timeline.recording(), pid)?)?;
        let mut count = 0;
        loop {
            match self.resume(Resume::Continue)? {
                StopReason::Failure(failure) if count + 1 == number => {
                    return Ok(FailureDetails::gather(self.timeline, failure, self.search)?);
                }
                StopReason::Failure(_) => count += 1,
                StopReason::LastMoment | StopReason::End => {
                    ensure!(count > 0, "no assertion fails in process {pid}");
                    bail!("there is no failure {number} in process {pid}: the last is {count}");
                }
                _ => {}
            }
        }
    }

    /// From the failure, at which the timeline stands, to just before its likeliest cause.
    pub fn go_to_blame(&mut self, mut failure: FailureDetails) -> Result<FailureDetails> {
        ensure!(failure.failure.kind == FailureKind::False, "only a false assertion has blame");
        let mut progress = BlameProgress::new(self.timeline, self.interrupted);
        if !failure.find_blame(self.timeline, self.search, &mut progress)? {
            check(StopReason::Interrupted)?;
        }
        drop(progress);
        let likeliest = failure.likeliest_cause();
        self.seek(likeliest.context("nothing wrote the memory that the assertion read")?)?;
        Ok(failure)
    }

    /// Evaluates every assertion that has not been.
    pub fn find_all_failures(&mut self) -> Result<()> {
        check(self.timeline.go_to_failure(usize::MAX, &mut Deaf(self.interrupted))?).map(drop)
    }

    fn resume(&mut self, how: Resume) -> Result<StopReason> {
        check(self.timeline.resume(how, &mut Deaf(self.interrupted))?)
    }
}

pub fn moment_of(failure: &Failure) -> Result<Moment> {
    failure.order().1.context("the failure has no moment")
}

/// Resolves `failure:N` where detectors' findings count too, as they do in a report. For a finding it gives that as well.
pub fn number_among_findings(
    traveller: &mut Traveller<'_>,
    detection: &Detection,
    number: usize,
) -> Result<(Place, Option<Failure>)> {
    let (timeline, pid) = (&mut *traveller.timeline, traveller.pid);
    let (recording, options, span) =
        (timeline.recording(), timeline.options(), Moment::after(0)..Moment::END);
    let run = &mut ToolRun {
        recording,
        options,
        search: traveller.search,
        span,
        is_interrupted: &mut |_| false,
    };
    let mut findings = detection.run(run, number > 1 || pid.is_some())?.context("interrupted")?.0;
    findings.retain(|finding| pid.is_none_or(|pid| finding.scene.pid == pid.0));
    if options.assertions {
        timeline.go_to_failure(
            if pid.is_some() { usize::MAX } else { number },
            &mut Deaf(traveller.interrupted),
        )?;
    }
    // Each site's first failure comes before any repeat.
    let (known, mut sites) = (timeline.failures(), BTreeSet::new());
    let firsts = known
        .iter()
        .take_while(|it| sites.insert(it.site))
        .filter(|it| pid.is_none_or(|pid| it.pid == pid));
    let mut all: Vec<_> = firsts.map(|it| ((false, Some(it.moment)), None)).collect();
    ensure!(!all.is_empty() || !findings.is_empty(), "nothing fails in this recording");
    ensure!(
        !all.is_empty() || number <= findings.len(),
        "there is no failure {number}: the last is {}",
        findings.len()
    );
    all.extend(findings.into_iter().map(|it| (it.order(), Some(it))));
    all.sort_by_key(|it| it.0);
    let earlier = all.iter().take(number).filter(|it| it.1.is_some()).count();
    match all.into_iter().nth(number - 1).and_then(|it| it.1) {
        Some(finding) => Ok((Place::Moment(moment_of(&finding)?), Some(finding))),
        None => Ok((Place::Failure(number - earlier), None)),
    }
}

fn check(reason: StopReason) -> Result<StopReason> {
    ensure!(reason != StopReason::Interrupted, "interrupted");
    Ok(reason)
}

/// Just after the event that makes the process.
pub fn birth(recording: &Recording, wanted: Pid) -> Result<Moment> {
    let mut indexer = recording.indexer()?.with_processes();
    while indexer.next().transpose()?.is_some() {
        if let Some(TaskStart { pid, event }) = indexer.index().first_task(wanted) {
            ensure!(pid == wanted, "{wanted} is a thread of process {pid}; use --pid {pid}");
            return Ok(Moment::after(event));
        }
    }
    bail!("this recording has no process {wanted}; `hindsight ps` lists those that it has")
}

/// The process whose end to show, and a line about that end. Unless one is `wanted`, it is the first
/// process or, if that did not crash, the first that did.
pub fn ending(recording: &Recording, wanted: Option<Pid>) -> Result<(Pid, String)> {
    // A damaged log is the replay's to report, when it gets there.
    let (index, _) = recording.indexer()?.with_processes().finish();
    let first = index.processes().first().map(|process| process.pid);
    let pid = wanted.or(first).context("this recording has no process")?;
    let ends = index.processes().iter().filter(|it| it.pid == pid).filter_map(|it| it.end);
    let status = ends.map(|end| end.status).next_back();
    let has_crashed = status.is_some_and(|status| Crash::new(pid, status).is_some());
    let (pid, status) = match index.first_crash().filter(|_| wanted.is_none() && !has_crashed) {
        Some(Crash { pid, signal }) => (pid, Some(ExitStatus::Killed(signal))),
        None => (pid, status),
    };
    let line = match status {
        Some(ExitStatus::Killed(signal)) => format!("is killed here by {}", signal_name(signal)),
        Some(ExitStatus::Exited(code)) => format!("exits here with status {code}"),
        None => "is still running here, where the recording ends".to_owned(),
    };
    Ok((pid, format!("process {pid} {line}")))
}
