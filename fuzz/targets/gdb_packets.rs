//! No conversation makes the bridge panic or hang. Each line of the input is a packet, which is framed
//! unless it starts with `$`, and sent to a replay of a frozen recording.

#![no_main]

use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::LazyLock;

use hindsight_gdb_bridge::{Guide, Listener};
use hindsight_replay_log::Recording;
use hindsight_symbols::Search;
use hindsight_timeline::{Purpose, Timeline};
use hindsight_vmm::{DEFAULT_ASSERTION_LIMIT, Failure, Moment, Pid, PlatformKind};
use hindsight_vmm::{ReplayError, ReplayOptions, Silence};
use tempfile::TempDir;

/// A replay may leave checkpoints in its recording, so this holds a copy.
static HOME: LazyLock<TempDir> = LazyLock::new(|| {
    let (home, original) = (tempfile::tempdir().unwrap(), hindsight_fuzz::frozen("processor"));
    assert!(
        Command::new("cp").arg("-r").arg(original).arg(home.path()).status().unwrap().success()
    );
    home
});

struct Mute;

impl Guide for Mute {
    fn describe(&mut self, _: &mut Timeline, _: &Failure) -> String {
        String::new()
    }

    fn answer(&mut self, _: &mut Timeline, command: &str) -> Option<String> {
        (command == "when").then(String::new)
    }

    fn run(
        &mut self,
        _: &mut Timeline,
        command: &str,
        _: Pid,
        _: &mut dyn FnMut() -> bool,
    ) -> Result<String, ReplayError> {
        Ok(command.to_owned())
    }
}

fn frame(line: &[u8]) -> Vec<u8> {
    if line.starts_with(b"$") {
        return line.into();
    }
    let sum = line.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte));
    [b"$", line, format!("#{sum:02x}").as_bytes()].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let recording = Recording::open(&HOME.path().join("processor")).unwrap();
    let options = ReplayOptions {
        platform: PlatformKind::Process,
        assertions: true,
        assertion_limit: DEFAULT_ASSERTION_LIMIT,
        checks: None,
    };
    let mut timeline =
        Timeline::open(&recording, options, Box::new(Silence), Purpose::Debugging).unwrap();
    timeline.seek(Moment::after(20), &mut || false).unwrap();

    let listener = Listener::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()).unwrap();
    let debugger = TcpStream::connect(listener.address()).unwrap();
    let packets: Vec<u8> = input.split(|&byte| byte == b'\n').flat_map(frame).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = (&debugger).write_all(&packets);
            debugger.shutdown(Shutdown::Write)
        });
        scope.spawn(|| io::copy(&mut &debugger, &mut io::sink()));
        let _ = listener.serve(&mut timeline, &Search::default(), &mut Mute, &mut |_| {});
        let _ = debugger.shutdown(Shutdown::Both);
    });
});
