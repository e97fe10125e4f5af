//! Recording a command against the real machine.

use std::env;
use std::ffi::{OsStr, OsString};
use std::num::NonZero;
use std::rc::Rc;
use std::time::Duration;

use hindsight_kernel::{
    GuestKernel, LaunchError, OnTimeout, Program, RealTimeOptions, RunError, find_program,
    run_in_real_time,
};
use hindsight_vmm::{ExitStatus, Recorder};

use crate::HostWorld;
use crate::alarm::Alarm;

/// Where the C library looks when `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// A command whose program has been found, opened and checked.
pub struct Launch {
    world: HostWorld,
    program: Program,
    /// The seed of a schedule that is unfair on purpose, if one is wanted.
    pub chaos: Option<u64>,
    /// The most threads that run at a time, if that is not left to the kernel.
    pub cores: Option<NonZero<usize>>,
    /// If not, every system call goes through the kernel.
    pub has_fast_path: bool,
    /// No thread runs directly.
    pub is_counted: bool,
    time_limit: Option<(Duration, OnTimeout)>,
}

impl Launch {
    /// The program gets the recorder's environment, directory and inheritable descriptors, less the
    /// variables whose names are `unset`.
    pub fn prepare(
        command: &[OsString],
        kernel: Option<&GuestKernel>,
        unset: impl Fn(&OsStr) -> bool,
    ) -> Result<Self, LaunchError> {
        let name = command.first().ok_or(LaunchError::NoCommand)?;
        let world = HostWorld::new()?;
        let path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
        let environment = env::vars_os().filter(|(name, _)| !unset(name));
        let directories = Vec::from_iter(env::split_paths(&path));
        let program = find_program(&world, name, &directories, command, environment, kernel)?;
        Ok(Self {
            world,
            program,
            chaos: None,
            cores: None,
            has_fast_path: true,
            is_counted: false,
            time_limit: None,
        })
    }

    /// After this much real time, `on_timeout` sees the threads and all processes are killed.
    pub fn limit_time(&mut self, limit: Duration, on_timeout: OnTimeout) {
        self.time_limit = Some((limit, on_timeout));
    }
}

/// Runs the command against the host until it has ended, and finishes the recording.
///
/// From here on, signals sent to this process go to the guest. `notice` gets one-line warnings.
pub fn record(
    launch: Launch,
    recorder: Recorder,
    notice: &mut dyn FnMut(&str),
) -> Result<ExitStatus, RunError> {
    let Launch { world, program, chaos, cores, has_fast_path, is_counted, time_limit } = launch;
    world.catch_signals();
    let (limit, on_timeout) = time_limit.unzip();
    let alarm = limit.map(Alarm::start).transpose();
    let _alarm =
        alarm.map_err(|it| RunError::World { action: "start a timer", errno: it.into() })?;
    run_in_real_time(
        Rc::new(world),
        program,
        recorder,
        RealTimeOptions { chaos, cores, has_fast_path, is_counted, on_timeout },
        notice,
    )
}
