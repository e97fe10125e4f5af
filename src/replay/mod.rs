//! `hindsight replay`.

mod progress;
mod store;

use std::io::{IsTerminal, stdin, stdout};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hindsight_analysis::report::{Counts, Crash, Failure, Report, ShardNote, Task, Verdict};
use hindsight_analysis::{
    Conclusion, Detection, Evaluation, Listener, Settings, Shard, has_guest_kernel, open_timeline,
};
use hindsight_replay_log::Recording;
use hindsight_symbols::Search;
use hindsight_timeline::{Observer, Purpose, Timeline};
use hindsight_vmm::{Console, Digest, Moment, ReplayOptions, Silence};

use self::progress::Progress;
use self::store::Store;
use crate::arguments::{OnFailure, ReplayArguments, ShardChoice};
use crate::blame_progress::BlameProgress;
use crate::confine::confine;
use crate::console::{Prefixes, StandardStreams};
use crate::place::{self, Place};
use crate::report::{DebugCommand, Outputs, crash, diagnostic, page, summarise, tell_ways_to_gdb};
use crate::status::Status;
use crate::travel::{self, Traveller};
use crate::{
    attachments, data_directory, debug, debug_info, interrupt, signal_exit, terminal, text,
};

/// After a signal, the time to save the report in. Output that nobody reads could block for ever.
const GRACE: Duration = Duration::from_secs(20);

/// What the options come to, before the recording is opened.
struct Request<'a> {
    arguments: &'a ReplayArguments,
    options: ReplayOptions,
    path: &'a Path,
    shard: Option<Shard>,
    outputs: Outputs,
    detection: Option<Detection>,
}

/// Shows an evaluation on the standard streams, and keeps its unfinished report.
struct Presenter<'a> {
    streams: StandardStreams,
    progress: Option<Progress>,
    store: Store<'a>,
}

impl Listener for Presenter<'_> {
    fn console(&self) -> Box<dyn Console> {
        self.streams.console()
    }

    fn failure_found(&mut self, failure: &Failure) {
        self.streams.make_way();
        Moment::parse(&failure.scene.moment)
            .into_iter()
            .for_each(|it| self.streams.show_faults_up_to(it));
        terminal::say_lines(diagnostic::opening_lines(failure));
    }

    fn blame_observer<'a>(
        &self,
        timeline: &Timeline,
        interrupted: &'a mut dyn FnMut() -> bool,
    ) -> Box<dyn Observer + 'a> {
        match self.progress {
            Some(_) => Box::new(BlameProgress::new(timeline, interrupted)),
            None => Box::new(interrupted),
        }
    }

    fn blame_found(&mut self, failure: &Failure) {
        terminal::say_lines(diagnostic::blame_lines(failure, true));
    }

    fn progress(&mut self, work: u64, span: Range<u64>, counts: &mut dyn FnMut() -> Counts) {
        if let Some(progress) = &mut self.progress {
            progress.update(work, span, counts);
        }
    }

    fn begin_pass(&mut self, purpose: &str) {
        self.progress.iter_mut().for_each(|progress| progress.begin_pass(purpose));
    }

    fn crash(&mut self, it: &Crash) {
        self.streams.make_way();
        terminal::say_lines(crash::lines(it));
    }

    fn finding(&mut self, failure: &Failure) {
        self.streams.make_way();
        terminal::say_lines(diagnostic::lines(failure));
    }

    /// Trouble with the file is told at the end, if it lasts.
    fn save(&mut self, report: &Report) {
        let _ = self.store.save(report, false);
    }

    fn saves_each_failure(&self) -> bool {
        self.store.is_asked_for()
    }
}

pub fn run(arguments: &ReplayArguments) -> Result<Status> {
    let path = arguments.recording.resolve();
    let files = [&arguments.report, &arguments.junit, &arguments.coverage, &arguments.html]
        .map(Option::as_deref);
    let inputs = path.iter().chain(arguments.settings.detectors.inputs()).cloned();
    let outputs = Outputs::create(files, &inputs.collect::<Vec<_>>(), arguments.resume)?;
    let resolve = || {
        anyhow::Ok((
            arguments.settings.options()?,
            path?,
            arguments.shard.map(ShardChoice::resolve).transpose()?,
            arguments.settings.detectors.detection()?,
        ))
    };
    let (options, path, shard, detection) = resolve().inspect_err(|_| outputs.remove_if_empty())?;
    let request = Request { arguments, options, path: &path, shard, outputs, detection };
    let status = request.carry_out().inspect_err(|error| {
        let mut report = request.blank_report();
        if !report.note_error(error.as_ref()) {
            request.outputs.remove_if_empty();
        } else if let Err(error) =
            request.outputs.write(&report, true).and(request.write_page(&report, None))
        {
            terminal::say_error(&error);
        }
    });
    interrupt::signal().map(signal_exit::die_of);
    status
}

impl Request<'_> {
    fn blank_report(&self) -> Report {
        let (platform, digest) =
            (self.options.platform.name().into(), Digest::default().to_string());
        Report { platform, digest, ..Report::default() }
    }

    fn debug_options(&self) -> String {
        let search = self.arguments.debug_info.search();
        self.arguments.settings.checks.words()
            + &debug_info::options(&search)
            + &self.arguments.recording.identities.words()
    }

    fn on_failure(&self) -> OnFailure {
        let on_terminal = stdin().is_terminal() && stdout().is_terminal();
        let default = if on_terminal { OnFailure::Gdb } else { OnFailure::Report };
        self.arguments.on_failure.unwrap_or(default)
    }

    /// Where checkpoints, reports and the state for `--resume` go.
    fn writable(&self, recording: &Recording) -> Vec<PathBuf> {
        // Not all of the cache, which also holds code for later recordings to run.
        let cache = ["checkpoints", "symbols", "unfinished"].into_iter();
        let cache = cache.filter_map(|name| Some(hindsight_cache::user_cache()?.join(name)));
        let cache = cache.filter(|it| data_directory::create(it).is_ok());
        let fixed = [recording.path().into(), "/dev/kvm".into()];
        fixed.into_iter().chain(cache).chain(self.outputs.directories()).collect()
    }

    /// Gives an error only before the replay has begun.
    fn carry_out(&self) -> Result<Status> {
        let recording = Recording::open(self.path)?;
        let search = attachments::search_in(&recording, self.arguments.debug_info.search())?;
        // gdb needs what confinement takes away.
        if matches!(self.on_failure(), OnFailure::Report) {
            confine(&self.writable(&recording)).context("cannot confine the replay")?;
        }
        let checks = self.arguments.settings.checks.link(&recording, &search)?;
        let options = ReplayOptions { checks, ..self.options };
        let task = self.task(&recording, options, &search)?;
        let settings = Settings {
            recording: &recording,
            options,
            search: &search,
            task: &task,
            shard: self.shard,
            jobs: self.arguments.jobs.into(),
            is_strict: self.arguments.strict,
            vocabulary: text::VOCABULARY,
            detection: self.detection.as_ref(),
            wants_coverage: self.outputs.coverage.is_some(),
            is_interrupted: &is_signalled,
        };
        let streams = StandardStreams::new(Prefixes {
            timestamps: self.arguments.timestamps,
            origins: self.arguments.origins,
            nodes: self.arguments.nodes,
        });
        if self.arguments.nodes || self.outputs.html.is_some() {
            recording.story()?.into_iter().for_each(|story| streams.tell(story, task.from));
        }
        self.outputs.html.iter().for_each(|_| streams.start_transcript());
        let store = Store::new(&self.outputs, self.arguments.report.as_deref(), &task, self.shard);
        let mut presenter = Presenter { streams: streams.clone(), progress: None, store };
        let evaluation = Evaluation::open(settings, &presenter)?;
        let report = self.starting_report(&recording, &task, &presenter.store)?;

        catch_signals();
        presenter.progress = (!self.arguments.no_progress).then(|| Progress::new(streams.clone()));
        let conclusion = evaluation.run(report, &mut presenter);
        streams.make_way();
        let mut conclusion = conclusion?;
        if conclusion.report.unfinished.is_none() && !conclusion.report.has_failed_assertion() {
            streams.show_faults_up_to(task.to);
        }
        let status = self.conclude(&recording, &mut conclusion, &task, &presenter);
        if !is_signalled() {
            interrupt::release_signals();
            self.hand_over(conclusion, &search).unwrap_or_else(|error| terminal::say_error(&error));
        }
        Ok(status)
    }

    fn task(&self, recording: &Recording, options: ReplayOptions, search: &Search) -> Result<Task> {
        let ReplayOptions { assertions, assertion_limit, checks, .. } = options;
        let locate = |place: &Place, is_end| match *place {
            Place::Start => Ok(Moment::after(0)),
            Place::End => Ok(Moment::END),
            Place::Moment(moment) => Ok(moment),
            Place::Time(time) => before_event(recording, place::moment_at(recording, time)?.event),
            Place::Failure(_) | Place::Blame(_) | Place::Crash(_) | Place::Output(_) => {
                let needs_assertions = matches!(place, Place::Failure(_) | Place::Blame(_));
                ensure!(
                    assertions || !needs_assertions,
                    "a failure cannot be found with --no-asserts"
                );
                let timeline =
                    &mut open_timeline(recording, options, Box::new(Silence), Purpose::Replaying)?;
                Traveller { timeline, search, pid: None, interrupted: &mut || false }.go(place)?;
                // The span includes the failure or the write that it is named after.
                Ok(if is_end { timeline.moment().just_after() } else { timeline.moment() })
            }
        };
        let from = locate(&self.arguments.from, false).context("--from")?;
        let to = locate(&self.arguments.to, true).context("--to")?;
        ensure!(from < to, "--from must come before --to");
        Ok(Task {
            release: env!("CARGO_PKG_VERSION").to_owned(),
            recording: format!("{:032x}", recording.identity()?),
            assertions,
            assert_limit: assertion_limit.0,
            keep_going: self.arguments.keep_going,
            checks: checks.map(|checks| format!("{:x}", checks.identity)),
            detection: self.detection.as_ref().map(Detection::identity),
            from,
            to,
        })
    }

    /// A blank one, or the unfinished one that `--resume` finds.
    fn starting_report(
        &self,
        recording: &Recording,
        task: &Task,
        store: &Store<'_>,
    ) -> Result<Report> {
        let earlier = if self.arguments.resume { store.load(task, self.shard)? } else { None };
        match earlier.as_ref().and_then(|report| report.unfinished.as_ref()) {
            Some(state) => terminal::say(format_args!("resuming at {}", state.reached)),
            None if self.arguments.resume => terminal::say("nothing to resume, so starting afresh"),
            None => {}
        }
        let mut report = earlier.unwrap_or_else(|| self.blank_report());
        // One that was being examined is about to be shown in full.
        let pending = report.unfinished.iter().flat_map(|state| &state.examining).count();
        let known =
            report.failures.iter().rev().skip(pending).rev().filter(|it| !it.kind.is_finding());
        known.for_each(|failure| terminal::say_lines(diagnostic::lines(failure)));
        report.platform = self.blank_report().platform;
        report.complete = matches!(recording.trailer(), Ok(Some(_)));
        let path = std::path::absolute(self.path)?.to_string_lossy().into_owned();
        let (strict, task) = (self.arguments.strict, task.clone());
        report.shard = self.shard.map(|shard| ShardNote {
            shard,
            task: task.clone(),
            strict,
            path,
            debug_options: self.debug_options(),
        });
        Ok(report)
    }

    /// Writes the report and the summary.
    fn conclude(
        &self,
        recording: &Recording,
        conclusion: &mut Conclusion,
        task: &Task,
        presenter: &Presenter<'_>,
    ) -> Status {
        let Conclusion { report, trouble, damage, coverage, .. } = conclusion;
        let mut troubles = Vec::from_iter(trouble.take().map(anyhow::Error::from));
        let mut command = DebugCommand::new(self.path, task, self.debug_options());
        command.is_numbered &= self.shard.is_none_or(|shard| shard.index == 1);
        let run = page::Run {
            recording,
            task,
            command: &command,
            transcript: presenter.streams.take_transcript(),
            story: presenter.streams.take_story(),
            verdict: self.arguments.verdict.as_deref(),
        };
        let written = [
            presenter.store.save(report, true),
            presenter.streams.check(),
            self.write_coverage(coverage.as_deref()),
            self.write_page(report, Some(run)),
        ];
        troubles.extend(written.into_iter().filter_map(Result::err));
        troubles.iter().for_each(terminal::say_error);

        damage.iter().for_each(terminal::warn);
        let can_detect = || has_guest_kernel(recording).is_ok_and(|it| !it);
        // "Passed" would be about the assertions alone.
        match self.arguments.verdict {
            Some(_) if report.result == Verdict::Passed => tell_ways_to_gdb(report, task, &command),
            _ => summarise(report, task, &command, &can_detect),
        }
        // Trouble with the report or the output hides no worse news, but is never a pass.
        match report.result.into() {
            Status::Passed | Status::Incomplete if !troubles.is_empty() => Status::CannotStart,
            status => status,
        }
    }

    fn write_page(&self, report: &Report, run: Option<page::Run<'_>>) -> Result<()> {
        self.outputs
            .html
            .as_ref()
            .map_or(Ok(()), |output| output.write(&page::to_html(report, run), true))
    }

    /// There is none if the replay has not finished. lcov refuses an empty file, so a shard with no lines leaves none.
    fn write_coverage(&self, text: Option<&str>) -> Result<()> {
        let Some(output) = &self.outputs.coverage else { return Ok(()) };
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            return output.write(text, true);
        }
        output.remove_if_empty();
        ensure!(
            text.is_none() || self.shard.is_some(),
            "there is no coverage, as no code that ran has debug information; build it with -g"
        );
        Ok(())
    }

    /// Gives the first failure to a debugger, if that is wanted.
    fn hand_over(&self, conclusion: Conclusion, search: &Search) -> Result<()> {
        let choice = self.on_failure();
        if matches!(choice, OnFailure::Report)
            || Status::from(conclusion.report.result) != Status::Failed
        {
            return Ok(());
        }
        let (mut timeline, details) = match conclusion.report.failures.first() {
            Some(first) if first.kind.is_finding() => {
                let (moment, mut timeline) =
                    (travel::moment_of(first)?, conclusion.into_timeline());
                Traveller {
                    timeline: &mut timeline,
                    search,
                    pid: None,
                    interrupted: &mut || false,
                }
                .seek(moment)?;
                (timeline, None)
            }
            _ => match conclusion.into_first_failure(search)? {
                Some((timeline, details)) => (timeline, Some(details)),
                None => return Ok(()),
            },
        };
        let gdb = &self.arguments.settings.gdb;
        if matches!(choice, OnFailure::Gdb) {
            return debug::start_gdb(&mut timeline, search, details.as_ref(), (gdb, &[]));
        }
        let listener = debug::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        debug::await_debugger(&mut timeline, search, details.as_ref(), gdb, listener)
    }
}

/// What an event prints bears its time, and so belongs to the span that starts then.
fn before_event(recording: &Recording, number: u64) -> Result<Moment> {
    let event = recording.events_from(number)?.next().transpose()?;
    Ok(event.and_then(|event| event.moment(number)).unwrap_or(Moment::after(0)))
}

fn is_signalled() -> bool {
    interrupt::signal().is_some()
}

fn catch_signals() {
    interrupt::catch_signals();
    let watch = || {
        while !is_signalled() {
            std::thread::sleep(Duration::from_secs(1));
        }
        std::thread::sleep(GRACE);
        interrupt::signal().map(signal_exit::die_of)
    };
    let _ = std::thread::Builder::new().spawn(watch);
}
