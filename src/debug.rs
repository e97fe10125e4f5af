//! `hindsight debug`, and the two ways to put a debugger on a replay.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hindsight_analysis::{Detection, FailureDetails, open_timeline};
use hindsight_gdb_bridge::Listener;
use hindsight_symbols::Search;
use hindsight_timeline::{Purpose, Timeline};
use hindsight_vmm::{Console, Pid, Silence};

use crate::arguments::DebugArguments;
use crate::console::StandardStreams;
use crate::gdb_commands::Commands;
use crate::place::Place;
use crate::report::diagnostic;
use crate::status::Status;
use crate::text::{describe_writer, shell_word};
use crate::travel::{self, Traveller};
use crate::{attachments, debug_info, launch_json, terminal};

/// What `--listen` says once it is ready.
pub const WAITING: &str = "waiting for a debugger";

pub fn run(arguments: &DebugArguments) -> Result<Status> {
    if arguments.serve_debuginfod {
        return debug_info::serve_debuginfod().map(|()| Status::Passed);
    }
    let options = arguments.settings.options()?;
    let detection = arguments.settings.detectors.detection()?;
    let needs_assertions =
        matches!(arguments.at, Place::Failure(_) | Place::Blame(_)) && detection.is_none();
    ensure!(
        options.assertions || !needs_assertions,
        "--at failure and --at blame cannot go with --no-asserts"
    );
    let (recording, pid) = (arguments.recording.open()?, arguments.pid.map(Pid));
    let search = attachments::search_in(&recording, arguments.debug_info.search())?;
    let checks = arguments.settings.checks.link(&recording, &search)?;
    let options = hindsight_vmm::ReplayOptions { checks, ..options };
    // A wrong pid or a port that is taken should not come to light after a long replay.
    pid.map(|pid| travel::birth(&recording, pid)).transpose()?;
    let any_port = arguments.print_launch_json.then_some((Ipv4Addr::LOCALHOST, 0).into());
    let listener = arguments.listen.or(any_port).map(bind).transpose()?;
    match recording.trailer() {
        Ok(Some(_)) => {}
        Ok(None) => terminal::warn_incomplete(),
        Err(damage) => terminal::warn(damage),
    }
    let console: Box<dyn Console> = match arguments.print_launch_json {
        true => Box::new(Silence),
        false => StandardStreams::new(false).console(),
    };
    let mut timeline = open_timeline(&recording, options, console, Purpose::Debugging)?;
    let place = match &detection {
        Some(detection) => among_findings(&mut timeline, detection, arguments.at, pid, &search)?,
        None => arguments.at,
    };
    let failure = arrive(&mut timeline, place, pid, &search)?;

    let (gdb, failure) = (arguments.settings.gdb.as_path(), failure.as_ref());
    match listener {
        Some(listener) if arguments.print_launch_json => {
            let program = hindsight_gdb_bridge::program_file(&mut timeline, &search)?;
            let (address, is_latest) = (listener.address(), arguments.recording.is_latest());
            let json = launch_json::compose(
                recording.path(),
                (gdb, &program),
                &search,
                address,
                is_latest,
            )?;
            terminal::answer(format!("{json:#}\n"))?;
        }
        Some(listener) => await_debugger(&mut timeline, &search, failure, gdb, listener)?,
        None => start_gdb(&mut timeline, &search, failure, (gdb, &arguments.gdb_arguments))?,
    }
    Ok(Status::Passed)
}

/// What the place comes to if findings are failures too. It shows the finding, if it is one.
fn among_findings(
    timeline: &mut Timeline,
    detection: &Detection,
    place: Place,
    pid: Option<Pid>,
    search: &Search,
) -> Result<Place> {
    let (Place::Failure(number) | Place::Blame(number)) = place else { return Ok(place) };
    let traveller = &mut Traveller { timeline, search, pid, interrupted: &mut || false };
    let (found, finding) = travel::number_among_findings(traveller, detection, number)?;
    terminal::say_lines(finding.iter().flat_map(diagnostic::lines));
    match (place, found) {
        (Place::Blame(_), Place::Failure(number)) => Ok(Place::Blame(number)),
        (Place::Blame(_), _) => {
            bail!("only a false assertion has blame; use --at with one of the moments above")
        }
        _ => Ok(found),
    }
}

/// Goes to the place and says what is there. Without a `pid`, the process is the one that runs there.
fn arrive(
    timeline: &mut Timeline,
    place: Place,
    mut pid: Option<Pid>,
    search: &Search,
) -> Result<Option<FailureDetails>> {
    if place == Place::End {
        let (chosen, line) = travel::ending(timeline.recording(), pid)?;
        terminal::say(line);
        pid = Some(chosen);
    }
    pid.into_iter().for_each(|pid| timeline.follow(pid));
    let mut traveller = Traveller { timeline, search, pid, interrupted: &mut || false };
    let failure = match (place, pid) {
        (Place::Failure(number), Some(pid)) => Some(traveller.go_to_failure_in(pid, number)?),
        (Place::Blame(number), Some(pid)) => {
            let failure = traveller.go_to_failure_in(pid, number)?;
            Some(traveller.go_to_blame(failure)?)
        }
        (Place::Start, Some(pid)) => traveller.go_to_program(pid).map(|()| None)?,
        _ => traveller.go(place)?,
    };
    terminal::say_lines(
        failure.iter().flat_map(|it| diagnostic::lines(&it.entry(describe_writer))),
    );
    if let Some(pid) = pid {
        let exists = timeline.threads().iter().any(|thread| thread.pid == pid);
        ensure!(exists, "process {pid} does not exist at moment {}", timeline.moment());
    }
    timeline.save_if_slow(&mut || false)?;
    Ok(failure)
}

/// `failure` is the one that gdb's `blame` is about, until another is visited.
pub fn start_gdb(
    timeline: &mut Timeline,
    search: &Search,
    failure: Option<&FailureDetails>,
    gdb: (&Path, &[OsString]),
) -> Result<()> {
    let commands = &mut Commands::new(search, failure);
    let status = hindsight_gdb_bridge::run_gdb(timeline, search, commands, gdb)?;
    ensure!(status.success(), "gdb ended with {status}");
    Ok(())
}

pub fn bind(address: SocketAddr) -> Result<Listener> {
    let listener = TcpListener::bind(address).and_then(Listener::new);
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    if !address.ip().is_loopback() {
        terminal::warn(format_args!("anyone who can reach {address} can read the recording"));
    }
    Ok(listener)
}

pub fn await_debugger(
    timeline: &mut Timeline,
    search: &Search,
    failure: Option<&FailureDetails>,
    gdb: &Path,
    listener: Listener,
) -> Result<()> {
    let heading = format!("hindsight: {WAITING} on {}; connect with one of", listener.address());
    let line = |words: Vec<String>| {
        words.iter().fold("   ".to_owned(), |line, word| line + " " + &shell_word(word.as_bytes()))
    };
    Ok(listener.serve(
        timeline,
        search,
        &mut Commands::new(search, failure),
        &mut |mut commands| {
            commands[0][0] = gdb.to_string_lossy().into_owned();
            terminal::say_lines([heading.clone()].into_iter().chain(commands.map(line)));
        },
    )?)
}
