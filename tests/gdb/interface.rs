//! A conversation with gdb through its machine interface.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};
use std::process::{Command, Stdio};

use crate::harness::Child;

pub struct Interface {
    _gdb: Child,
    input: PipeWriter,
    output: BufReader<PipeReader>,
}

impl Interface {
    /// `words` are a command that starts gdb and takes more of its arguments. It ends after `seconds`.
    pub fn start(words: &[impl AsRef<OsStr>], seconds: u32) -> Self {
        let ((stdin, input), (output, stdout)) = (pipe().unwrap(), pipe().unwrap());
        let mut command = Command::new("timeout");
        command.arg(seconds.to_string()).args(words).args(["-nx", "--interpreter=mi"]);
        command.env_remove("DEBUGINFOD_URLS").stdin(stdin).stdout(stdout).stderr(Stdio::null());
        Self { _gdb: Child::start_uncaptured(&mut command), input, output: BufReader::new(output) }
    }

    /// Sends a command, and gives the first line that starts as `awaited` does.
    #[track_caller]
    pub fn ask(&mut self, command: &str, awaited: &str) -> String {
        writeln!(self.input, "{command}").unwrap();
        let ends = |line: &String| line.starts_with(awaited) || line.starts_with("^error");
        // The banner of gdb 18 is not UTF-8 here.
        let lines = (&mut self.output).split(b'\n').map_while(Result::ok);
        let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        let line = lines.find(ends).unwrap_or_default();
        assert!(line.starts_with(awaited), "{command} gave {line:?}");
        line
    }
}
