//! The user's own gdb, hooks and pretty-printers.

use std::os::unix::fs::PermissionsExt;

use super::*;

const HOOKS: &str = r#"
define hook-print
  if 1
    echo before print\n
  end
end
define hookpost-print
  python
for word in ["after"]:
    print(word, "print")
  end
end
define hook-stepi
  echo before stepi\n
end
"#;

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_chosen_gdb_has_printers_and_keeps_the_users_hooks() {
    let (recording, home) = (build("containers.cc", &[]).record(platform()), scratch());
    let gdb = home.path().join("my gdb");
    fs::write(&gdb, "#!/bin/sh\necho my own gdb\nexec gdb \"$@\"\n").unwrap();
    fs::set_permissions(&gdb, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(home.path().join(".gdbinit"), HOOKS).unwrap();
    let debug = |options: &[&str]| {
        let mut command = recording.command("debug");
        command.env("HOME", home.path()).env_remove("XDG_CONFIG_HOME");
        command.env_remove("DEBUGINFOD_URLS").args(["--at", "failure", "--gdb"]).arg(&gdb);
        command.args(["--", "-batch"]).args(options);
        let commands = ["print primes", "print count()", "output calls", "reverse-stepi"];
        run(command.args(commands.iter().flat_map(|command| ["-ex", command])))
    };

    let outcome = debug(&[]);
    let vector = "$1 = std::vector of length 3, capacity 3 = {2, 3, 5}";
    shows(outcome.expect_code(0), &["my own gdb", "before print", vector, "after print"]);
    // The call is undone, so Hindsight's hook has run too.
    shows(&outcome, &["$2 = 1\nafter print\n0before stepi"]);
    assert!(!outcome.stderr.contains("Python") && !outcome.stderr.contains("rror"), "{outcome}");

    // Without its data directory, gdb has no working Python.
    let outcome = debug(&["-nx", "--data-directory", home.path().to_str().unwrap()]);
    shows(outcome.expect_code(0), &["_M_start", "$2 = 1\n0"]);
    assert!(!outcome.stderr.contains("commands.gdb"), "{outcome}");

    let mut replay = recording.command("replay");
    shows(run(replay.args(["--on-failure", "gdb", "--gdb"]).arg(&gdb)).expect_code(1), &["my own"]);
    refuses(&recording, &["--gdb", "no-such-gdb"], "no-such-gdb is not installed");
}

#[test]
fn rusts_printers_load_at_the_first_value() {
    let directory = scratch();
    let program = directory.path().join("containers");
    let source = checkout("tests/guests/gdb/containers.rs");
    run(Command::new("rustc").arg("-g").arg(source).arg("-o").arg(&program)).expect_code(0);
    let script: Script = &[
        ("frame function containers::main", &[]),
        ("print primes", &["$1 = Vec(size=3) = {2, 3, 5}"]),
    ];
    let outcome = converse(&Program::new(program).record(platform()), &["--at", "end"], script);
    lacks(&outcome, "Python");
}
