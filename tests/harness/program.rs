//! A program with its arguments and input, and the ways to run it.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use super::{Child, Outcome, Recording, TempDir, Variant, hindsight, scratch, variants};

/// Each run gets an empty working directory of its own, unless one is named.
#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    input: Vec<u8>,
    directory: Option<PathBuf>,
    record_options: Vec<OsString>,
    launcher: Vec<OsString>,
    build_directory: Option<Arc<TempDir>>,
}

impl Program {
    /// An existing program, by its path or its name in `PATH`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            input: Vec::new(),
            directory: None,
            record_options: Vec::new(),
            launcher: Vec::new(),
            build_directory: None,
        }
    }

    pub(super) fn owning(mut self, build_directory: TempDir) -> Self {
        self.build_directory = Some(Arc::new(build_directory));
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    pub fn current_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.directory = Some(directory.into());
        self
    }

    /// An option for `hindsight record`, such as `--cpu=host`.
    pub fn record_option(mut self, option: impl AsRef<OsStr>) -> Self {
        self.record_options.push(option.as_ref().to_owned());
        self
    }

    /// A command that runs its further arguments. It starts the recorder, or the native run.
    pub fn launched_by(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.launcher.extend(words.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Runs it with no Hindsight.
    #[track_caller]
    pub fn native(&self) -> Outcome {
        self.native_while(|_| {})
    }

    /// Runs it with no Hindsight, and meanwhile lets `drive` act on it.
    #[track_caller]
    pub fn native_while(&self, drive: impl FnOnce(&mut Child)) -> Outcome {
        let work = scratch();
        let mut child = self.start(Command::new(&self.path), &work);
        drive(&mut child);
        child.wait()
    }

    /// Records it, whatever its status.
    #[track_caller]
    pub fn record(&self, platform: &str) -> Recording {
        self.record_while(platform, |_| {})
    }

    /// Records it, and meanwhile lets `drive` wait for output, connect to it or send it signals.
    #[track_caller]
    pub fn record_while(&self, platform: &str, drive: impl FnOnce(&mut Child)) -> Recording {
        self.record_with(hindsight(), platform, |child, _| drive(child))
    }

    /// [`Self::record`] in a variant.
    #[track_caller]
    pub fn record_as(&self, variant: Variant) -> Recording {
        self.record_as_while(variant, |_| {})
    }

    /// [`Self::record_while`] in a variant.
    #[track_caller]
    pub fn record_as_while(&self, variant: Variant, drive: impl FnOnce(&mut Child)) -> Recording {
        self.record_watched(variant, |child, _| drive(child))
    }

    /// The same, where `drive` also gets the path of the recording that is being made.
    #[track_caller]
    pub fn record_watched(
        &self,
        variant: Variant,
        drive: impl FnOnce(&mut Child, &Path),
    ) -> Recording {
        let mut command = hindsight();
        variant.switch_fast_path(&mut command);
        self.record_with(command, variant.platform, drive).made_as(variant)
    }

    #[track_caller]
    fn record_with(
        &self,
        mut command: Command,
        platform: &str,
        drive: impl FnOnce(&mut Child, &Path),
    ) -> Recording {
        let (home, work) = (scratch(), scratch());
        let path = home.path().join("recording");
        command.args(["record", "--platform", platform, "-o"]).arg(&path);
        command.args(&self.record_options).arg("--").arg(&self.path);
        let mut child = self.start(command, &work);
        drive(&mut child, &path);
        Recording::new(home, path, child.wait())
    }

    /// Checks that it exits with 0 natively, then does [`Self::matches_native`].
    #[track_caller]
    pub fn round_trip(&self) -> Outcome {
        let native = self.native();
        self.compare_with(native.expect_code(0));
        native
    }

    /// Checks that in each variant it has its native status and standard output when recorded,
    /// and that each recording replays. Gives the native outcome.
    #[track_caller]
    pub fn matches_native(&self) -> Outcome {
        let native = self.native();
        self.compare_with(&native);
        native
    }

    /// For a program whose output differs between runs: checks that it exits with 0 natively and
    /// when recorded in each variant, and that each recording replays.
    #[track_caller]
    pub fn round_trip_varying(&self) -> Vec<Recording> {
        self.native().expect_code(0);
        let mut recordings = Vec::new();
        for variant in variants() {
            let recording = self.record_as(variant);
            recording.outcome.expect_code(0);
            recording.check_replays();
            recordings.push(recording);
        }
        recordings
    }

    #[track_caller]
    fn compare_with(&self, native: &Outcome) {
        use std::os::unix::process::ExitStatusExt;
        // Leaves out whether a core was dumped.
        let ending = |outcome: &Outcome| (outcome.status.code(), outcome.status.signal());
        for variant in variants() {
            let recording = self.record_as(variant);
            let recorded = &recording.outcome;
            assert!(
                ending(recorded) == ending(native) && recorded.stdout_bytes == native.stdout_bytes,
                "the recorded run differs from the native one\n{native}\n{recorded}"
            );
            recording.check_replays();
        }
    }

    #[track_caller]
    fn start(&self, command: Command, work: &TempDir) -> Child {
        let mut command = self.behind_launcher(command);
        command.args(&self.arguments).envs(self.environment.iter().cloned());
        command.current_dir(self.directory.as_deref().unwrap_or(work.path()));
        Child::start(&mut command, &self.input)
    }

    fn behind_launcher(&self, command: Command) -> Command {
        let Some((program, arguments)) = self.launcher.split_first() else { return command };
        let mut launcher = Command::new(program);
        launcher.args(arguments).arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => launcher.env(name, value),
                None => launcher.env_remove(name),
            };
        }
        launcher
    }
}
