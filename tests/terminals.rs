//! Terminals and job control, on the recorder's own terminal and on those that guests open.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::harness::{Child, HINDSIGHT, Outcome, Recording, TempDir, Variant, scratch, variants};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

const BASH: &str = "bash --norc -i";
const PROMPT: &str = "ready> ";
const CTRL_C: &str = "\x03";
const CTRL_G: &str = "\x07";
const CTRL_L: &str = "\x0c";
const CTRL_S: &str = "\x13";
const CTRL_X: &str = "\x18";
const CTRL_Z: &str = "\x1a";
/// Says `up` when it runs, and then repeats lines with `got-` in front.
const REPEATER: &str = "sh -c 'echo u\\p; exec sed s/^/got-/'";

round_trips! { "terminals/ptys.c":
    sessions_gain_and_lose_a_controlling_terminal => "controlling",
    keys_and_resizing_signal_the_foreground => "keys",
    background_jobs_stop_when_they_use_the_terminal => "background",
    a_closed_master_or_an_ended_leader_hangs_up => "hanging_up",
    a_full_terminal_that_was_passed_blocks_only_its_writer => "handed_over",
}

/// A user at a terminal.
struct Session {
    child: Child,
    master: File,
    /// What has been shown since the last thing that was expected.
    unread: String,
    home: TempDir,
}

impl Session {
    /// The command leads a session that the terminal controls.
    fn start(command: &str) -> Self {
        Self::start_script(&format!("exec <>$TERMINAL >&0 2>&0 {command}"))
    }

    /// The script has the terminal as its standard streams, which does not control it yet.
    fn start_script(script: &str) -> Self {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open =
            |path: &str, flags| File::from(rustix::fs::open(path, flags, Mode::empty()).unwrap());
        let (master, home) = (open("/dev/ptmx", flags | OFlags::NONBLOCK), scratch());
        unlockpt(&master).unwrap();
        let name = ptsname(&master, []).unwrap().into_string().unwrap();
        resize(&master, 24, 200);
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(home.path()).env_remove("HINDSIGHT_PLATFORM");
        shell.envs([("TERM", "vt100"), ("LC_ALL", "C"), ("SHELL", "/bin/sh"), ("PS1", PROMPT)]);
        shell.env("TERMINAL", &name).env("HOME", home.path()).env("HINDSIGHT", HINDSIGHT);
        shell.stdin(open(&name, flags)).stdout(open(&name, flags)).stderr(open(&name, flags));
        Self { child: Child::start_uncaptured(&mut shell), master, unread: String::new(), home }
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        let Self { child, master, unread, .. } = self;
        eprintln!("[expecting {text:?}]");
        child.wait_until(|_| {
            let mut shown = Vec::new();
            let _ = master.read_to_end(&mut shown);
            eprint!("{}", shown.escape_ascii());
            *unread += &String::from_utf8_lossy(&shown);
            unread.find(text).map(|start| drop(unread.drain(..start + text.len()))).is_some()
        });
        self
    }

    /// Types a line at the next prompt.
    #[track_caller]
    fn enter(&mut self, line: &str) -> &mut Self {
        self.expect(PROMPT).press(line).press("\n")
    }

    /// Takes a command that ends in [`REPEATER`] through Ctrl-Z, `bg`, `fg` and Ctrl-C.
    #[track_caller]
    fn control_job(&mut self, command: &str) -> &mut Self {
        self.enter(command).expect("up\r\n").press("one\n").expect("got-one");
        self.press(CTRL_Z).expect("Stopped");
        self.enter("bg; until jobs -l | grep 'tty input'; do sleep 0.05; done");
        self.expect("Stopped (tty input)").enter("fg").press("two\n").expect("got-two");
        self.press(CTRL_C).enter("echo status $?").expect("status 130")
    }

    #[track_caller]
    fn use_shell(&mut self) -> &mut Self {
        self.control_job(REPEATER);
        self.enter(
            "sh -c 'trap \"stty size; exit\" WINCH; echo u\\p; while :; do sleep 0.05; done'",
        );
        resize(&self.expect("up\r\n").master, 31, 190);
        self.expect("31 190").enter("echo own-$((1 + 1)) > /dev/tty").expect("own-2");
        self.enter("echo last-$((1 + 2)); exit 7").expect("last-3")
    }

    #[track_caller]
    fn use_editor(&mut self, command: &str) -> &mut Self {
        fs::write(self.home.path().join("keys"), "bind ^Z suspend main\n").unwrap();
        self.enter(&format!("{command} nano --rcfile keys note")).expect("New File");
        self.press("first_words").expect("Modified");
        self.press(CTRL_Z).expect("Stopped").enter("fg").expect("first_words");
        // It resets the terminal once more after that, and a Ctrl-S meanwhile would be flow control.
        self.press(CTRL_G).expect("help text").press(CTRL_X).expect("first_words");
        resize(&self.master, 40, 177);
        // Only a screen that has grown has this row.
        self.press(CTRL_L).expect("\x1b[39;");
        self.press(CTRL_S).expect("Wrote").press(CTRL_X).enter("rev note").expect("sdrow_tsrif")
    }

    #[track_caller]
    fn finish(self) -> Recording {
        let (outcome, path) = (self.child.wait(), self.home.path().join("rec"));
        Recording::new(self.home, path, outcome)
    }
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn recorder(variant: Variant) -> String {
    format!("{} -o rec --", variant.shell_words("\"$HINDSIGHT\""))
}

/// Runs a scenario natively and then recorded in each variant, where it gets the recorder's
/// words. Each replay must show `shown` again.
#[track_caller]
fn round_trip(shown: &str, scenario: impl Fn(&str) -> Recording) {
    let ending = |it: &Outcome| (it.status.code(), it.status.signal());
    let native = scenario("").outcome;
    for variant in variants() {
        let recording = scenario(&recorder(variant));
        assert_eq!(ending(&recording.outcome), ending(&native));
        let (info, replayed) = (recording.info(), recording.replay(variant.replay_platform, &[]));
        assert!(replayed.outcome.expect_code(0).stdout.contains(shown), "{}", replayed.outcome);
        assert!(info["complete"] == true && info["digest"] == replayed.report["digest"]);
    }
}

/// A round trip of [`Session::use_shell`].
#[track_caller]
fn shell_round_trip(start: impl Fn(&str) -> Session) {
    round_trip("last-3", |recorder| {
        let mut session = start(recorder);
        session.use_shell();
        session.finish()
    });
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn bash_controls_jobs_as_a_session_leader() {
    shell_round_trip(|recorder| Session::start(&format!("{recorder} {BASH}")));
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn bash_takes_a_terminal_that_controls_nobody() {
    shell_round_trip(|recorder| Session::start_script(&format!("exec {recorder} {BASH}")));
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn bash_controls_jobs_as_a_job_of_the_users_shell() {
    shell_round_trip(|recorder| {
        let mut session = Session::start(BASH);
        session.enter(&format!("{recorder} {BASH}; exit"));
        session
    });
}

#[test]
fn bash_controls_jobs_on_a_terminal_that_a_guest_made() {
    shell_round_trip(|recorder| {
        Session::start(&format!("{recorder} script -qec \"PS1='{PROMPT}' exec {BASH}\" /dev/null"))
    });
}

#[test]
fn the_users_shell_stops_and_continues_the_recorder() {
    round_trip("got-two", |recorder| {
        let mut session = Session::start(BASH);
        session.control_job(&format!("{recorder} {REPEATER}")).enter("exit");
        session.finish()
    });
}

#[test]
fn a_full_screen_editor_is_suspended_and_resized() {
    round_trip("first_words", |recorder| {
        let mut session = Session::start(BASH);
        session.use_editor(recorder).enter("exit");
        let recording = session.finish();
        let note = fs::read_to_string(recording.path().with_file_name("note"));
        assert_eq!(note.unwrap(), "first_words\n");
        recording
    });
}

#[test]
fn closing_the_terminal_ends_the_shell_and_its_jobs() {
    round_trip("up", |recorder| {
        let mut session = Session::start(&format!("{recorder} {BASH}"));
        session.enter("sh -c 'echo u\\p; exec sleep 1000'").expect("up\r\n");
        session.master = File::open("/dev/null").unwrap();
        session.finish()
    });
}
