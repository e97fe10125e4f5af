//! `hindsight record`.

mod crashes;
mod label;

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hindsight_host_world::Launch;
use hindsight_kernel::LaunchError;
use hindsight_replay_log::{Crash, LogError, Recording, WindowOptions};
use hindsight_vmm::{ExitStatus, Recorder, VirtualCpu, VmmError};

use self::crashes::CrashSaver;
use crate::arguments::{Keep, RecordArguments};
use crate::{data_directory, signal_exit, terminal, text, timeout, watchdog};

// As `env` and `timeout` have them.
pub const TIMED_OUT: u8 = 124;
pub const FAILED: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// If it is `off`, every system call goes through the kernel. Tests compare the two ways.
const FAST_PATH_VARIABLE: &str = "HINDSIGHT_FAST_PATH";

pub fn run(arguments: &RecordArguments) -> ExitCode {
    exit_code(record(arguments))
}

/// Ends as the program did, or says why it did not run.
pub fn exit_code(ended: Result<ExitStatus>) -> ExitCode {
    match ended {
        Ok(ExitStatus::Exited(code)) => code.into(),
        Ok(ExitStatus::Killed(signal)) => signal_exit::die_of(signal),
        Err(error) => {
            terminal::say_error(&error);
            ExitCode::from(match error.downcast_ref::<LaunchError>() {
                Some(error) if error.is_not_found() => NOT_FOUND,
                None | Some(LaunchError::Directory { .. } | LaunchError::Kernel { .. }) => FAILED,
                Some(_) => CANNOT_EXECUTE,
            })
        }
    }
}

fn record(arguments: &RecordArguments) -> Result<ExitStatus> {
    let started = Instant::now();
    watchdog::start(arguments.timeout);
    let unset = |name: &OsStr| {
        name == FAST_PATH_VARIABLE
            || arguments.unset_env.iter().any(|pattern| pattern.matches(&name.to_string_lossy()))
    };
    let mut launch =
        Launch::prepare(&arguments.command, arguments.kernel.resolve().as_ref(), unset)?;
    let label = label::choose(arguments.label.as_deref(), &arguments.command[0]);
    let (path, mut recorder) = create_recording(arguments, label.as_deref())?;
    watchdog::look_after(path.clone());
    recorder.log_mut().stop_on_failure(arguments.max_size, Box::new(warn_stopped));
    label.iter().try_for_each(|label| recorder.log_mut().set_label(label))?;
    let crash = watch_for_crash(&mut recorder);
    let saver = arguments.last.map(|last| keep_last(&mut recorder, last, &path)).transpose()?;
    if arguments.output.is_none() && arguments.keep == Keep::All {
        terminal::say(format_args!("recording to {}", path.display()));
    }
    launch.has_fast_path = std::env::var_os(FAST_PATH_VARIABLE).is_none_or(|value| value != "off");
    (launch.cores, launch.is_counted) = (arguments.cores, arguments.counted);
    launch.chaos = arguments.chaos.map(|seed| seed.unwrap_or_else(announce_chaos_seed));
    let timed_out = Rc::new(Cell::new(false));
    if let Some(limit) = arguments.timeout {
        let timed_out = Rc::clone(&timed_out);
        launch.limit_time(
            limit.saturating_sub(started.elapsed()),
            Box::new(move |machine, threads| {
                timed_out.set(true);
                machine.note_timeout();
                timeout::report(limit, machine, threads);
            }),
        );
    }
    let ended =
        hindsight_host_world::record(launch, recorder, &mut |notice| terminal::warn(notice));
    saver.into_iter().for_each(CrashSaver::finish);
    let ended = ended.map(|it| if timed_out.get() { ExitStatus::Exited(TIMED_OUT) } else { it });
    let is_wanted = match ended {
        Ok(ExitStatus::Exited(0)) => arguments.keep == Keep::All || crash.get().is_some(),
        Ok(_) => true,
        Err(_) => path.exists() && !never_ran(&path),
    };
    if !is_wanted {
        discard(&path);
    } else if fs::symlink_metadata(&path).is_err() {
        terminal::warn(format_args!(
            "the recording {} was moved or removed meanwhile",
            path.display()
        ));
    } else if arguments.keep == Keep::All {
        data_directory::share_files(&path);
    } else {
        data_directory::share_files(&path);
        let reason = crash.get().filter(|_| matches!(ended, Ok(ExitStatus::Exited(0))));
        let reason = reason.map(|&Crash { pid, signal }| {
            format!("process {pid} {}; ", text::ending(ExitStatus::Killed(signal)))
        });
        terminal::say(format_args!("{}kept {}", reason.unwrap_or_default(), path.display()));
    }
    Ok(ended?)
}

fn keep_last(recorder: &mut Recorder, last: Duration, path: &Path) -> Result<CrashSaver> {
    let (saver, crashes) = CrashSaver::start(path.components().collect())?;
    let warn = |error: &LogError| {
        terminal::warn(format_args!("the recording grows until a snapshot can be taken: {error}"))
    };
    let on_crash = Box::new(move |crash, barrier| _ = crashes.send((crash, barrier)));
    recorder.keep_last(WindowOptions { last, on_trouble: Box::new(warn), on_crash })?;
    Ok(saver)
}

/// Gives the place where the first crash of any process will be.
fn watch_for_crash(recorder: &mut Recorder) -> Arc<OnceLock<Crash>> {
    let first = Arc::new(OnceLock::new());
    let noted = Arc::clone(&first);
    recorder.log_mut().observe(move |event| {
        if let Some(crash) = Crash::in_event(event) {
            noted.get_or_init(|| crash);
        }
    });
    first
}

fn warn_stopped(reason: &LogError) {
    terminal::warn(format_args!(
        "recording stopped: {reason}; what came before is kept, and the program runs on"
    ));
}

/// The program may have removed it, or moved it and put something else there.
fn discard(path: &Path) {
    if fs::symlink_metadata(path).is_ok()
        && let Err(error) = hindsight_replay_log::remove(path)
    {
        terminal::warn(error);
    }
}

fn announce_chaos_seed() -> u64 {
    let seed = RandomState::new().hash_one(()) >> 32;
    terminal::say(format_args!("scheduling with --chaos={seed}"));
    seed
}

/// The path is absolute, because the guest may change the working directory.
fn create_recording(
    arguments: &RecordArguments,
    label: Option<&str>,
) -> Result<(PathBuf, Recorder)> {
    let platform = arguments.platform.resolve_for_recording()?;
    loop {
        let program = &arguments.command[0];
        let path = match (&arguments.output, &arguments.output_dir) {
            (Some(path), _) => path.clone(),
            (None, Some(directory)) => data_directory::next_in(directory, label, program)?,
            (None, None) => data_directory::next_recording(program)?,
        };
        let absolute = std::path::absolute(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        let cpu = VirtualCpu::new(arguments.cpu.into());
        match Recorder::create_real(&path, &arguments.command, platform, cpu) {
            // Another recorder took the name.
            Err(VmmError::Log(LogError::Exists { .. })) if arguments.output.is_none() => {}
            created => return Ok((absolute, created?)),
        }
    }
}

/// Whether the log holds no more than the event that loads the program.
fn never_ran(path: &Path) -> bool {
    let events = Recording::open(path).and_then(|recording| recording.events());
    events.is_ok_and(|events| events.take(2).count() < 2)
}
