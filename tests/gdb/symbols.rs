//! Debug information and sources that are not in the recording, in reports and in gdb.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use crate::harness::TempDir;

use super::front_ends::connection;
use super::*;

/// A recording of the ledger without its debug information, which is in `debug_file`.
pub struct Split {
    pub recording: Recording,
    pub debug_file: PathBuf,
    build_id: String,
    /// Where the program lay.
    home: PathBuf,
    work: TempDir,
}

impl Split {
    pub fn new(flags: &[&str], with_link: bool) -> Self {
        let (program, work) = (build("ledger.c", flags), scratch());
        let (home, debug_file) = (work.path().join("bin"), work.path().join("ledger.dbg"));
        let stripped = home.join("ledger");
        fs::create_dir(&home).unwrap();
        let objcopy = |options: &[&str], to: &Path| {
            let mut command = Command::new("objcopy");
            run(command.current_dir(&work).args(options).arg(program.path()).arg(to))
                .expect_code(0);
        };
        objcopy(&["--only-keep-debug", "--compress-debug-sections"], &debug_file);
        let link = with_link.then_some("--add-gnu-debuglink=ledger.dbg");
        objcopy(&Vec::from_iter(link.into_iter().chain(["--strip-all"])), &stripped);
        let notes = run(Command::new("readelf").arg("-n").arg(&stripped).env("LC_ALL", "C")).stdout;
        let id = notes.split("Build ID: ").nth(1).and_then(|rest| rest.lines().next());
        let recording = Program::new(&stripped).record(platform());
        fs::remove_file(stripped).unwrap();
        Self { recording, debug_file, build_id: id.unwrap_or("").to_owned(), home, work }
    }

    /// Moves the debug file to this path below the test's directory.
    fn move_to(&mut self, path: impl AsRef<Path>) {
        let path = self.work.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::rename(&self.debug_file, &path).unwrap();
        self.debug_file = path;
    }

    fn directory(&self, name: &str) -> String {
        self.work.path().join(name).to_str().unwrap().to_owned()
    }

    /// Checks that both the report and gdb know the source line.
    #[track_caller]
    fn expect_found(&self, options: &[&str]) {
        let call = line("ledger.c", "in main");
        let script: Script = &[
            ("", &["#0  withdraw at ", "#1  main at ", &call]),
            ("backtrace", &["amount=70", "in main ()", &call]),
        ];
        lacks(
            &converse(&self.recording, &[options, &["--at", "failure"]].concat(), script),
            "warning",
        );
    }

    #[track_caller]
    fn expect_missing(&self, options: &[&str]) -> Outcome {
        let options = [options, &["--at", "failure"]].concat();
        let outcome = converse(&self.recording, &options, &[("backtrace", &["#0", "in ?? ()"])]);
        lacks(&outcome, "withdraw");
        outcome
    }
}

#[test]
fn a_debug_file_is_found_by_build_id() {
    let mut split = Split::new(&["-Wl,--build-id"], false);
    let place = format!(".build-id/{}/{}.debug", &split.build_id[..2], &split.build_id[2..]);
    for below in ["", "usr/lib/debug/"] {
        split.move_to(format!("a b:c/{below}{place}"));
        split.expect_found(&["--debug-dir", "/", "--debug-dir", &split.directory("a b:c")]);
    }
    split.expect_missing(&[]);
    refuses(&split.recording, &["--debug-dir", &split.directory("absent")], "No such file");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_debug_file_is_found_by_its_link() {
    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let mut split = Split::new(&[build_id], true);
        for place in ["ledger.dbg", ".debug/ledger.dbg"] {
            split.move_to(split.home.join(place));
            split.expect_found(&[]);
        }
        split.move_to("symbols/ledger.dbg");
        split.expect_found(&["--debug-dir", &split.directory("symbols")]);

        let options = ["--debug-dir", &split.directory("symbols")];
        let report = split.recording.replay(platform(), &options).report;
        assert_eq!(report["failures"][0]["backtrace"][0]["function"], "withdraw");
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_debug_file_from_another_build_is_named_and_not_used() {
    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let (split, other) = (Split::new(&[build_id], true), Split::new(&[build_id, "-O1"], true));
        let outcome = split.expect_missing(&["--debug-dir", &other.directory("")]);
        shows(&outcome, &["ledger.dbg is not from the same build as"]);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn moved_sources_are_found_through_the_map() {
    let (sources, work) = (checkout("tests/guests/gdb"), scratch());
    let moved = work.path().join("my \"sources\"");
    fs::create_dir(&moved).unwrap();
    fs::copy(sources.join("ledger.c"), moved.join("ledger.c")).unwrap();
    let prefix = format!("-ffile-prefix-map={}=/build/gone", sources.display());
    let recording = build("ledger.c", &[&prefix]).record(platform());

    let lost: Script = &[("list", &["/build/gone/ledger.c"])];
    lacks(&converse(&recording, &["--at", "failure"], lost), "after the fee");
    let rule = format!("/build/gone={}", moved.display());
    let place = format!("{}/{}", moved.display(), line("ledger.c", "VASSERT_MSG"));
    let found: Script = &[("list", &[&place, "#0  withdraw at ", &place, "after the fee"])];
    converse(&recording, &["--at", "failure", "--source-map", &rule], found);
    refuses(&recording, &["--source-map", "/build/gone"], "it has no `=`");
}

/// A debuginfod server that has one file. Gives its URL, and the paths that it is asked for.
fn serve(path: String, content: Vec<u8>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (asked, requests) = channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let wanted = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
            let (status, body) = if wanted == path { (200, &content[..]) } else { (404, &[][..]) };
            let _ = asked.send(wanted.to_owned());
            let head = format!("HTTP/1.0 {status} -\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
        }
    });
    (url, requests)
}

/// Runs the command with these servers and this cache.
fn with_debuginfod(command: &mut Command, urls: &str, cache: &TempDir) -> Outcome {
    command.env("DEBUGINFOD_URLS", urls).env("DEBUGINFOD_CACHE_PATH", cache.path());
    run(command.env("no_proxy", "*"))
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn debuginfod_is_asked_once_for_the_report_and_for_gdb() {
    let split = Split::new(&["-Wl,--build-id"], false);
    let path = format!("/buildid/{}/debuginfo", split.build_id);
    let (empty, _) = serve(String::new(), Vec::new());
    let (url, requests) = serve(path.clone(), fs::read(&split.debug_file).unwrap());
    let (urls, call) = (format!("{empty} {url}/"), line("ledger.c", "in main"));

    // At the start there is no report, so only gdb asks.
    for (at, command) in [("failure", "frame"), ("start", "continue")] {
        let cache = scratch();
        for _ in 0..2 {
            let mut debug = split.recording.command("debug");
            let mut debug = batch(debug.args(["--debuginfod", "--at", at, "--"]), &[command, "up"]);
            let outcome = with_debuginfod(&mut debug, &urls, &cache);
            shows(outcome.expect_code(0), &["amount=70", "in main ()", &call]);
            assert_eq!(outcome.stdout.contains("#0  withdraw at "), at == "failure", "{outcome}");
        }
        assert_eq!(requests.try_iter().filter(|asked| *asked == path).count(), 1);
    }
}

/// Gives what a report, gdb, lldb and `doctor` say with these options and servers.
fn ask_everyone(split: &Split, options: &[&str], urls: &str) -> Vec<Outcome> {
    let (cache, mut outcomes) = (scratch(), Vec::new());
    let command = |verb| {
        let mut command = split.recording.command(verb);
        command.args(options);
        command
    };
    let gdb = batch(command("debug").args(["--at", "failure", "--"]), &["backtrace"]);
    for mut command in [command("replay"), command("doctor"), gdb] {
        outcomes.push(with_debuginfod(&mut command, urls, &cache));
    }
    let mut server = command("debug");
    server.args(["--at", "failure", "--listen", "0"]).env("DEBUGINFOD_URLS", urls);
    let mut server = Child::start(server.env("DEBUGINFOD_CACHE_PATH", cache.path()), b"");
    server.wait_until(|server| server.stderr().contains("'gdb-remote "));
    let mut lldb = connection(&server, "lldb", &["--no-lldbinit", "--batch", "-o", "bt"]);
    outcomes.push(with_debuginfod(&mut lldb, urls, &cache));
    outcomes.push(server.wait());
    outcomes
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn debuginfod_is_not_asked_without_consent_or_where_signatures_are_required() {
    let split = Split::new(&["-Wl,--build-id"], false);
    let path = format!("/buildid/{}/debuginfo", split.build_id);
    let (url, requests) = serve(path, fs::read(&split.debug_file).unwrap());
    let (empty, others) = serve(String::new(), Vec::new());
    let (strict, mixed) = (format!("ima:enforcing {url}"), format!("{empty} ima:enforcing {url}"));
    for (options, urls) in
        [(&[][..], &url), (&["--debuginfod"], &strict), (&["--debuginfod"], &mixed)]
    {
        let outcomes = ask_everyone(&split, options, urls);
        assert_eq!(requests.try_iter().collect::<Vec<_>>(), [""; 0], "{options:?} with {urls}");
        outcomes.iter().for_each(|outcome| lacks(outcome, "withdraw"));
        shows(&outcomes[2], &["#0", "in ?? ()"]);
        shows(&outcomes[3], &["frame #0"]);
        let is_named = outcomes[0].stderr.contains(&format!("{url} is not asked"));
        assert_eq!(is_named, !options.is_empty(), "{}", outcomes[0]);
    }
    assert_ne!(others.try_iter().count(), 0);
}

#[test]
fn a_debuginfod_server_that_sends_something_else_is_named() {
    let split = Split::new(&["-Wl,--build-id"], false);
    let (url, _) = serve(format!("/buildid/{}/debuginfo", split.build_id), b"<html>".to_vec());
    let cache = scratch();
    let mut replay = split.recording.command("replay");
    let outcome = with_debuginfod(replay.arg("--debuginfod"), &url, &cache);
    let said = &outcome.expect_code(1).stderr;
    assert!(said.contains(&format!("{url}: what it sent is not the debug file")), "{outcome}");
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}
