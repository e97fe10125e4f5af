//! Debuggers that Hindsight does not start: lldb, and gdb under VS Code.

use serde_json::Value;

use super::interface::Interface;
use super::symbols::Split;
use super::*;

/// The command line that the server printed for `debugger`, with more arguments.
pub fn connection(server: &Child, debugger: &str, arguments: &[&str]) -> Command {
    let said = server.stderr();
    let line = said.lines().find(|line| line.trim().starts_with(&format!("{debugger} "))).unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("exec {line} \"$@\" 2>&1"), "bash"]).args(arguments);
    shell
}

fn connect(server: &Child, debugger: &str, arguments: &[&str]) -> Outcome {
    run(connection(server, debugger, arguments).env_remove("DEBUGINFOD_URLS"))
}

pub fn lldb(recording: &Recording, options: &[&str], script: Script) -> Outcome {
    let (server, _) = listen(recording, options);
    let mut arguments = vec!["--no-lldbinit", "--batch"];
    arguments.extend(script.iter().flat_map(|step| ["-o", step.0]));
    let expected: Vec<&str> = script.iter().flat_map(|step| step.1).copied().collect();
    let outcome = connect(&server, "lldb", &arguments);
    shows(outcome.expect_code(0), &expected);
    server.wait().expect_code(0);
    outcome
}

#[test]
fn lldb_gets_backtraces_and_breakpoints() {
    let (site, call) = (line("ledger.c", "VASSERT_MSG"), line("ledger.c", "in main"));
    for (platform, recording) in record(build("ledger.c", &[])) {
        let at_failure: Script = &[
            ("bt", &["frame #0", "amount=70", &site, "frame #1", &call, "libc.so.6"]),
            ("frame variable *account", &["balance = -21"]),
            ("breakpoint set --name fee", &["Breakpoint 1: where"]),
            ("continue", &["stop reason = breakpoint 1.1", "fee(amount=100)"]),
            ("finish", &["Return value: (int) $0 = 10"]),
            ("next", &["after the fee"]),
        ];
        lldb(&recording, &["--platform", platform, "--at", "failure"], at_failure);
        let from_start: Script = &[
            ("breakpoint set --name printf", &[]),
            ("continue", &["stop reason = breakpoint 1."]),
            ("bt", &["libc.so.6", "amount=40", &call]),
            ("breakpoint delete 1", &[]),
            ("continue", &["stop reason = assertion failed", &site]),
        ];
        lldb(&recording, &["--platform", platform], from_start);
    }
}

#[test]
fn lldb_stops_in_a_library_that_is_loaded_later() {
    let library = build("plugin.c", &["-shared", "-fPIC"]);
    let recording = build("host.c", &[]).arg(library.path()).record(platform());
    let script: Script = &[
        ("breakpoint set --name scale", &["no locations (pending)"]),
        ("continue", &["stop reason = breakpoint 1.", "scale(value=1)"]),
        ("continue", &["stop reason = breakpoint 1.", "scale(value=2)"]),
    ];
    lldb(&recording, &[], script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn lldb_sees_threads_and_separate_debug_files() {
    let listed = ["#1: tid", "audit(", "name = 'auditor'", "name = 'threads'", "name = 'worker-0'"];
    let recording = build("threads.c", &[]).record(platform());
    lldb(&recording, &["--at", "failure"], &[("thread list", &listed)]);

    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let split = Split::new(&[build_id], true);
        let directory = split.debug_file.parent().unwrap().to_str().unwrap();
        let options = ["--at", "failure", "--debug-dir", directory];
        lldb(&split.recording, &options, &[("frame variable amount", &["amount = 70"])]);

        let (server, _) = listen(&split.recording, &options);
        shows(&connect(&server, "gdb", &["-nx", "-batch", "-ex", "print amount"]), &["$1 = 70"]);
        server.wait().expect_code(0);
    }
}

/// Does what VS Code's C/C++ extension does with a configuration.
fn launch(configuration: &Value) -> (Child, Interface) {
    let text = |name: &str| configuration[name].as_str().unwrap();
    let mut command = Command::new(text("debugServerPath"));
    command.args(text("debugServerArgs").split(' ')).current_dir(text("cwd"));
    let mut server = Child::start(command.env_remove("DEBUGINFOD_URLS"), b"");
    server.wait_until(|server| server.stderr().contains(text("serverStarted")));

    let mut gdb = Interface::start(&[text("miDebuggerPath")], 300);
    let run_all = |gdb: &mut Interface, list: &str| {
        for command in configuration[list].as_array().unwrap() {
            gdb.ask(command["text"].as_str().unwrap(), "^done");
        }
    };
    gdb.ask("-gdb-set mi-async on", "^done");
    run_all(&mut gdb, "setupCommands");
    gdb.ask(&format!("-file-exec-and-symbols {}", text("program")), "^done");
    gdb.ask(&format!("-target-select remote {}", text("miDebuggerServerAddress")), "^connected");
    run_all(&mut gdb, "postRemoteConnectCommands");
    (server, gdb)
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_launch_configuration_works_through_the_machine_interface() {
    let whole = build("ledger.c", &[]).record(platform());
    let splits = ["-Wl,--build-id", "-Wl,--build-id=none"].map(|id| Split::new(&[id], true));
    let mut cases = vec![(&whole, None)];
    cases.extend(splits.iter().map(|split| (&split.recording, split.debug_file.parent())));
    for (recording, directory) in cases {
        let (mut command, data) = (recording.command("debug"), scratch());
        command.env("XDG_DATA_HOME", data.path().join("my data"));
        command.args(["--at", "failure", "--print-launch-json"]).env_remove("DEBUGINFOD_URLS");
        command.args(directory.iter().flat_map(|path| ["--debug-dir".as_ref(), path.as_os_str()]));
        let (server, mut gdb) =
            launch(&run(&mut command).expect_code(0).json()["configurations"][0]);

        let frames = gdb.ask("-stack-list-frames", "^done");
        assert!(frames.contains(r#"func="withdraw""#) && frames.contains("ledger.c"), "{frames}");
        gdb.ask("-break-insert fee", "^done");
        let stop = gdb.ask("-exec-continue", "*stopped");
        assert!(stop.contains("breakpoint-hit") && stop.contains(r#"value="100""#), "{stop}");
        let stop = gdb.ask("-exec-continue --reverse", "*stopped");
        assert!(stop.contains(r#"value="70""#), "{stop}");
        gdb.ask("when", "@\"hindsight: at moment");
        gdb.ask("-gdb-exit", "^exit");
        server.wait().expect_code(0);
    }
}
