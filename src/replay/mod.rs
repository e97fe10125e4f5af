//! `hindsight replay`.
//!
//! Jobs evaluate the recording in stretches, and one ledger joins these in order. Where a stretch ends
//! depends on the host's speed, on `--jobs` and on interruptions, so no result may depend on it.

mod crew;
mod job;
mod ledger;
mod progress;
mod session;
mod store;
mod survey;

use std::io::{IsTerminal, stdin, stdout};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hindsight_replay_log::Recording;
use hindsight_symbols::Search;
use hindsight_vmm::{Digest, Moment, ReplayOptions, Silence};

use self::job::Job;
use self::ledger::Ledger;
use self::progress::Progress;
use self::session::{Session, is_signalled};
use self::store::Store;
use self::survey::Survey;
use crate::arguments::{OnFailure, ReplayArguments, Shard, ShardChoice};
use crate::catalog::Catalog;
use crate::confine::confine;
use crate::console::StandardStreams;
use crate::failure::FailureDetails;
use crate::interrupt;
use crate::place::{self, Place};
use crate::report::{DebugCommand, Outputs, Report, ShardNote, Task, Verdict};
use crate::status::Status;
use crate::travel::Traveller;
use crate::{attachments, data_directory, debug, debug_info, signal_exit, terminal};

/// After a signal, the time to save the report in. Output that nobody reads could block for ever.
const GRACE: Duration = Duration::from_secs(20);

/// What the options come to, before the recording is opened.
struct Request<'a> {
    arguments: &'a ReplayArguments,
    options: ReplayOptions,
    path: &'a Path,
    shard: Option<Shard>,
    outputs: Outputs,
}

pub fn run(arguments: &ReplayArguments) -> Result<Status> {
    let path = arguments.recording.resolve();
    let files = [arguments.report.as_deref(), arguments.junit.as_deref()];
    let outputs =
        Outputs::create(files, path.as_ref().map_or(&[], std::slice::from_ref), arguments.resume)?;
    let resolve = || {
        anyhow::Ok((
            arguments.settings.options()?,
            path?,
            arguments.shard.map(ShardChoice::resolve).transpose()?,
        ))
    };
    let (options, path, shard) = resolve().inspect_err(|_| outputs.remove_if_empty())?;
    let request = Request { arguments, options, path: &path, shard, outputs };
    let status = request.carry_out().inspect_err(|error| {
        let mut report = request.blank_report();
        if !report.note_error(error) {
            request.outputs.remove_if_empty();
        } else if let Err(error) = request.outputs.write(&report, true) {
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
        self.arguments.settings.checks.words() + &debug_info::options(&search)
    }

    fn on_failure(&self) -> OnFailure {
        let on_terminal = stdin().is_terminal() && stdout().is_terminal();
        let default = if on_terminal { OnFailure::Gdb } else { OnFailure::Report };
        self.arguments.on_failure.unwrap_or(default)
    }

    /// Where checkpoints, reports and the state for `--resume` go.
    fn writable(&self, recording: &Recording) -> Vec<PathBuf> {
        // Not all of the cache, which also holds code for later recordings to run.
        let cache = ["checkpoints", "unfinished"].into_iter();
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
        let checks = crate::checks::prepare(&self.arguments.settings.checks, &recording, &search)?;
        let options = ReplayOptions { checks, ..self.options };
        let task = self.task(&recording, options, &search)?;
        let streams = StandardStreams::new(self.arguments.timestamps);
        let mut job = Job::open(&recording, options, streams.console())?;
        let ledger = self.open_ledger(&recording, &task, Catalog::new(&recording, checks))?;

        catch_signals();
        let survey = OnceLock::new();
        let mut session = Session {
            recording: &recording,
            options,
            search: &search,
            streams: &streams,
            survey: &survey,
            shard: self.shard,
            progress: (!self.arguments.no_progress).then(|| Progress::new(streams.clone())),
            ledger,
        };
        let outcome = std::thread::scope(|scope| {
            let take = || survey.set(Survey::take(&recording, task.from, task.to, &is_signalled));
            std::thread::Builder::new()
                .spawn_scoped(scope, take)
                .context("cannot start a thread")?;
            let to = self.narrow(&mut session)?;
            anyhow::Ok(
                to.map_or(Ok(false), |to| session.run(&mut job, self.arguments.jobs.into(), to)),
            )
        })?;
        streams.make_way();
        job.timeline.save_failures();
        let status = self.conclude(&mut session, outcome)?;
        if !is_signalled() {
            interrupt::release_signals();
            self.hand_over(&mut job, &session).unwrap_or_else(|error| terminal::say_error(&error));
        }
        Ok(status)
    }

    fn task(&self, recording: &Recording, options: ReplayOptions, search: &Search) -> Result<Task> {
        let ReplayOptions { assertions, assertion_limit, checks, .. } = options;
        let locate = |place, is_end| match place {
            Place::Start => Ok(Moment::after(0)),
            Place::End => Ok(Moment::END),
            Place::Moment(moment) => Ok(moment),
            Place::Time(time) => before_event(recording, place::moment_at(recording, time)?.event),
            Place::Failure(_) | Place::Blame(_) => {
                ensure!(assertions, "a failure cannot be found with --no-asserts");
                let timeline = &mut Job::open(recording, options, Silence)?.timeline;
                Traveller { timeline, search, pid: None, interrupted: &mut || false }.go(place)?;
                // The span includes the failure or the write that it is named after.
                Ok(if is_end { timeline.moment().just_after() } else { timeline.moment() })
            }
        };
        let from = locate(self.arguments.from, false).context("--from")?;
        let to = locate(self.arguments.to, true).context("--to")?;
        ensure!(from < to, "--from must come before --to");
        Ok(Task {
            release: env!("CARGO_PKG_VERSION").to_owned(),
            recording: format!("{:032x}", recording.identity()?),
            assertions,
            assert_limit: assertion_limit.0,
            keep_going: self.arguments.keep_going,
            checks: checks.map(|checks| format!("{:x}", checks.identity)),
            from,
            to,
        })
    }

    fn open_ledger(
        &self,
        recording: &Recording,
        task: &Task,
        catalog: Catalog,
    ) -> Result<Ledger<'_>> {
        let store = Store::new(&self.outputs, self.arguments.report.as_deref(), task, self.shard);
        let earlier = if self.arguments.resume { store.load(task, self.shard)? } else { None };
        match earlier.as_ref().and_then(|report| report.unfinished.as_ref()) {
            Some(state) => terminal::say(format_args!("resuming at {}", state.reached)),
            None if self.arguments.resume => terminal::say("nothing to resume, so starting afresh"),
            None => {}
        }
        let mut report = earlier.unwrap_or_else(|| self.blank_report());
        // One that was being examined is about to be shown in full.
        let pending = report.unfinished.iter().flat_map(|state| &state.examining).count();
        let known = report.failures.iter().rev().skip(pending).rev();
        known.for_each(|failure| terminal::say_lines(failure.lines()));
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
        Ok(Ledger::new(report, task, catalog, store))
    }

    /// Moves the ledger to the start of this machine's part, and gives its end, unless it is stopped.
    fn narrow(&self, session: &mut Session<'_>) -> Result<Option<Moment>> {
        let state = &mut session.ledger.state;
        if self.shard.is_none()
            && (state.task.from, state.task.to) == (Moment::after(0), Moment::END)
        {
            return Ok(Some(Moment::END));
        }
        let survey = session.survey.wait();
        if let Some(moment) = survey.missing {
            bail!("this recording has no moment {moment}");
        }
        if is_signalled() {
            return Ok(None);
        }
        let cuts = survey.share(self.shard);
        state.reached = state.reached.max(cuts[0].moment);
        Ok(Some(cuts[cuts.len() - 1].moment))
    }

    /// Writes the report and the summary.
    fn conclude(&self, session: &mut Session<'_>, outcome: Result<bool>) -> Result<Status> {
        let (ledger, mut troubles) = (&mut session.ledger, Vec::new());
        let is_finished = match outcome {
            // The survey may have been stopped.
            Ok(is_finished) => is_finished && !is_signalled(),
            Err(error) if ledger.report.note_error(&error) => true,
            // A scheduler signals every process of a job, and so kills those that hold the guests.
            Err(_) if is_signalled() => false,
            Err(error) if ledger.work.is_none() => return Err(error),
            Err(error) => {
                troubles.push(error);
                false
            }
        };
        if is_finished && self.options.assertions {
            ledger.report.sites.extend(ledger.catalog.all(&session.survey.wait().files));
        }
        ledger.close(is_finished, self.arguments.strict);
        // What comes before damage still replays, and may be all that was asked for.
        let damage = session.recording.trailer().err().filter(|_| ledger.report.error.is_none());
        if damage.is_some() && ledger.report.result == Verdict::Incomplete {
            ledger.report.result = Verdict::Passed;
        }
        troubles.extend(
            [ledger.save_last(), session.streams.check()].into_iter().filter_map(Result::err),
        );
        troubles.iter().for_each(terminal::say_error);

        damage.into_iter().for_each(terminal::warn);
        let mut command = DebugCommand::new(self.path, &ledger.state.task, self.debug_options());
        command.is_numbered &= self.shard.is_none_or(|shard| shard.index == 1);
        ledger.report.summarise(&ledger.state.task, &command);
        // Trouble with the report or the output hides no worse news, but is never a pass.
        Ok(match ledger.report.status() {
            Status::Passed | Status::Incomplete if !troubles.is_empty() => Status::CannotStart,
            status => status,
        })
    }

    /// Gives the first failure to a debugger, if that is wanted.
    fn hand_over(&self, job: &mut Job, session: &Session<'_>) -> Result<()> {
        let Session { ledger, search, .. } = session;
        let choice = self.on_failure();
        let Some(found) = &ledger.state.first else { return Ok(()) };
        if matches!(choice, OnFailure::Report) || ledger.report.status() != Status::Failed {
            return Ok(());
        }
        if !ledger.is_cut_short() || ledger.first.is_none() {
            job.visit(found, &|| false)?;
        }
        // It may have been found before the replay was resumed.
        let gathered = FailureDetails::gather(&mut job.timeline, found.failure.clone(), search)?;
        let details = ledger.first.as_ref().unwrap_or(&gathered);
        if matches!(choice, OnFailure::Gdb) {
            return debug::start_gdb(&mut job.timeline, search, Some(details), &[]);
        }
        let listener = debug::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        debug::await_debugger(&mut job.timeline, search, Some(details), listener)
    }
}

/// What an event prints bears its time, and so belongs to the span that starts then.
fn before_event(recording: &Recording, number: u64) -> Result<Moment> {
    let event = recording.events_from(number)?.next().transpose()?;
    Ok(event.and_then(|event| event.moment(number)).unwrap_or(Moment::after(0)))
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
