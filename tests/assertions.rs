//! Assertions end to end: the guest API, their evaluation at replay, and the sandbox's rules.

use std::fs;
use std::process::Command;

use crate::harness::{Build, Program, Replayed, TempDir, checkout, guest, platforms, run, scratch};
use serde_json::{Value, json};

const FALSE: &str = "false";
const CRASHED: &str = "assertion-crashed";

/// Checks that the program's assertions all hold, or are skipped, and leave it as it would be
/// without them. Gives the replays with assertions.
#[track_caller]
fn leaves_no_trace(program: &Program, evaluated: u64, skipped: u64) -> Vec<Replayed> {
    let native = program.native();
    native.expect_code(0);
    let mut all = Vec::new();
    for platform in crate::harness::sample(platforms()) {
        let recording = program.record(platform);
        assert_eq!(recording.outcome.expect_code(0).stdout, native.stdout);
        let plain = recording.replay(platform, &["--no-asserts"]);
        assert_eq!(plain.report["assertions"]["evaluated"], 0, "{}", plain.outcome);
        for replayed in recording.check_replays() {
            let counts = json!({ "evaluated": evaluated, "failed": 0, "skipped": skipped });
            assert_eq!(replayed.report["assertions"], counts, "{}", replayed.outcome);
            assert_eq!(replayed.report["digest"], plain.report["digest"]);
            all.push(replayed);
        }
    }
    all
}

/// Checks that replay stops at the line of `source` that ends in `site: NAME`, and that nothing of
/// the program after it runs, in the body or out of it. Gives the report's failure.
#[track_caller]
fn fails_at(program: &Program, source: &str, name: &str, kind: &str) -> Value {
    let text = fs::read_to_string(checkout("tests/guests/assertions").join(source)).unwrap();
    let line = text.lines().position(|line| line.ends_with(&format!("site: {name}"))).unwrap() + 1;
    let mut failure = Value::Null;
    for platform in crate::harness::sample(platforms()) {
        let recording = program.record(platform);
        recording.outcome.expect_code(0);
        recording.replay(platform, &["--no-asserts"]).outcome.expect_code(0);
        let Replayed { outcome, report } =
            recording.replay(platform, &["--assert-limit", "10000000"]);
        assert_eq!(outcome.expect_code(1).stdout, "before\n");
        assert!(!outcome.stderr.contains("ran on\n"), "{outcome}");
        assert_eq!(report["result"], "failed");
        assert_eq!(report["assertions"]["failed"], 1);
        failure = report["failures"][0].clone();
        assert_eq!(failure["kind"], kind, "{outcome}");
        assert_eq!(failure["line"], line, "{outcome}");
        assert!(failure["file"].as_str().unwrap().ends_with(source), "{failure}");
    }
    failure
}

#[track_caller]
fn assert_printed(replays: &[Replayed], text: &str) {
    for Replayed { outcome, .. } in replays {
        assert_eq!(outcome.stderr.matches(text).count(), 1, "{text:?} in {outcome}");
    }
}

mod header {
    use super::*;

    const STRICT: [&str; 6] =
        ["-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wconversion", "-Werror"];
    const BUILDS: [&[&str]; 4] = [
        &["-O0"],
        &["-O2", "-flto", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"],
        &["-Os", "-fPIC"],
        &["-O3", "-static", "-fno-pie", "-masm=intel"],
    ];

    fn shapes(compiler: &'static str, standard: &str, flags: &[&str]) -> Program {
        let build = Build::new("assertions/shapes.c").compiler(compiler);
        let build = build.flags([checkout("tests/guests/assertions/shapes_main.c")]);
        // The C++ drivers take these sources for C++, and one of them warns that it does.
        build.flags([standard, "-Wno-deprecated"]).flags(STRICT).flags(flags).finish()
    }

    fn every_build_works(compiler: &'static str, standards: [&str; 2], sites: u64) {
        for (flags, standard) in BUILDS.into_iter().zip(standards.into_iter().cycle()) {
            let replays = leaves_no_trace(&shapes(compiler, standard, flags), sites, 0);
            assert_eq!(replays[0].outcome.stdout, "0\n");
            for text in ["plain\n", "vmware 1\n", "nested 1\n", "block 2\n"] {
                assert_printed(&replays, text);
            }
        }
        let inline = shapes(compiler, standards[0], &["-DVASSERT_ALWAYS_EXECUTE"]).native();
        assert_eq!(inline.expect_code(0).stdout, "3\n");
        assert_eq!(inline.stderr, "plain\nvmware 1\nnested 2\nblock 2\n");
    }

    #[test]
    fn works_in_c_with_gcc() {
        every_build_works("gcc", ["-std=c99", "-std=gnu17"], 16);
    }

    #[test]
    fn works_in_c_with_clang() {
        every_build_works("clang", ["-std=c99", "-std=gnu17"], 16);
    }

    #[test]
    fn works_in_cpp_with_gcc() {
        every_build_works("g++", ["-std=c++11", "-std=c++20"], 28);
    }

    #[test]
    fn works_in_cpp_with_clang() {
        every_build_works("clang++", ["-std=c++11", "-std=c++20"], 28);
    }

    #[test]
    fn always_execute_aborts_natively() {
        use std::os::unix::process::ExitStatusExt;
        let build = Build::new("assertions/failures.c").flags(["-DVASSERT_ALWAYS_EXECUTE"]);
        let outcome = build.finish().arg("message").native();
        assert_eq!(outcome.status.signal(), Some(libc::SIGABRT), "{outcome}");
        assert!(outcome.stderr.contains("assertion failed: seven < 7: 7% of"), "{outcome}");
    }
}

mod verdicts {
    use super::*;

    #[track_caller]
    fn fails(name: &str, kind: &str) -> Value {
        fails_at(&guest("assertions/failures.c").arg(name), "failures.c", name, kind)
    }

    #[test]
    fn a_false_assertion_has_its_text_and_backtrace() {
        let failure = fails("text", FALSE);
        assert_eq!(failure["expression"], r#"seven % 2 == 0 && strchr("%d {a|b} \"\\", '}')"#);
        assert_eq!(failure["backtrace"][0]["function"], "falsehoods");
        assert_eq!(failure["backtrace"][0]["line"], failure["line"]);
        assert_eq!(failure["backtrace"][1]["function"], "main");
    }

    #[test]
    fn messages_are_formatted_and_long_ones_cut() {
        assert_eq!(fails("message", FALSE)["message"], "7% of \"é\"\n\x1b");
        assert_eq!(fails("long-message", FALSE)["message"], format!("{:<4095}", 7));
    }

    #[test]
    fn two_sites_on_a_line_are_told_apart() {
        assert_eq!(fails("second", FALSE)["expression"], "seven == 8");
    }

    #[test]
    fn a_failure_in_a_block_names_its_check() {
        let failure = fails("block", FALSE);
        assert!(failure["message"].as_str().unwrap().ends_with(": seven == 9"), "{failure}");
    }

    #[test]
    fn a_failure_names_its_thread() {
        let failure = fails("thread", FALSE);
        assert_ne!(failure["tid"], failure["pid"]);
        assert_eq!(failure["backtrace"][0]["function"], "in_thread");
    }

    #[test]
    fn a_fault_is_a_crash() {
        for name in ["load", "store", "call", "divide"] {
            fails(name, CRASHED);
        }
    }

    #[test]
    fn a_stack_overflow_is_a_crash() {
        fails("stack", CRASHED);
        fails("thread-stack", CRASHED);
    }

    #[test]
    fn ending_the_process_is_a_crash() {
        for name in ["abort", "exit", "kill"] {
            fails(name, CRASHED);
        }
    }

    #[test]
    fn leaving_the_body_is_a_crash() {
        for compiler in ["gcc", "clang"] {
            let program = Build::new("assertions/failures.c").compiler(compiler).finish();
            for name in ["return", "goto", "break", "longjmp", "longjmp-here"] {
                fails_at(&program.clone().arg(name), "failures.c", name, CRASHED);
            }
        }
    }

    #[test]
    fn an_endless_loop_is_a_timeout() {
        fails("loop", "assertion-timeout");
    }

    #[test]
    fn an_exception_is_a_crash_only_if_it_leaves_the_body() {
        for compiler in ["g++", "clang++"] {
            let program = Build::new("assertions/exceptions.cpp").compiler(compiler).finish();
            leaves_no_trace(&program, 3, 0);
            for name in ["uncaught", "here", "caller"] {
                fails_at(&program.clone().arg(name), "exceptions.cpp", name, CRASHED);
            }
        }
    }

    #[test]
    fn sites_work_in_a_library_that_is_loaded_and_unloaded() {
        let plugin = Build::new("assertions/plugin.c").flags(["-shared", "-fPIC"]).finish();
        let loader = guest("assertions/loader.c").arg(plugin.path()).args(["1", "2", "3"]);
        leaves_no_trace(&loader, 3, 0);
        let failure = fails_at(&loader.arg("12"), "plugin.c", "plugin", FALSE);
        assert_eq!(failure["message"], "12 is large");
    }
}

mod rust {
    use super::*;

    fn build(optimisation: &str) -> (TempDir, Program) {
        let directory = scratch();
        let rustc = |source: &str, options: &[&str]| {
            let mut command = Command::new("rustc");
            command.args(["--edition=2024", "-g", optimisation]).args(options);
            command.arg("-L").arg(directory.path()).arg("--out-dir").arg(directory.path());
            run(command.arg(checkout(source))).expect_code(0);
        };
        rustc("vassert-guest/src/lib.rs", &["--crate-type=rlib", "--crate-name=vassert_guest"]);
        rustc("tests/guests/assertions/guest.rs", &["--extern=vassert_guest", "-Dwarnings"]);
        let program = Program::new(directory.path().join("guest"));
        (directory, program)
    }

    fn macros_work(optimisation: &str) {
        let (_directory, program) = build(optimisation);
        assert_printed(&leaves_no_trace(&program, 5, 0), "largest of [1, 2, 3] is Some(3)\n");
        let fails = |name, kind| fails_at(&program.clone().arg(name), "guest.rs", name, kind);
        assert_eq!(fails("false", FALSE)["expression"], r#"format!("{{{}%", items[0]) == "\"""#);
        assert_eq!(fails("message", FALSE)["message"], "left: [1, 2, 3]");
        fails("panic", CRASHED);
        fails("question-mark", CRASHED);
    }

    #[test]
    fn macros_work_unoptimised() {
        macros_work("-Copt-level=0");
    }

    #[test]
    fn macros_work_optimised() {
        macros_work("-Copt-level=3");
    }
}

mod stores {
    use super::*;

    macro_rules! are_undone {
        ($($name:ident),*) => {$(
            #[test]
            fn $name() {
                leaves_no_trace(&guest("assertions/stores.c").arg(stringify!($name)), 1, 0);
            }
        )*};
    }

    are_undone!(memset, memcpy, rep, vectors, atomics, bit_offsets, saved_state, millions);
}

mod sandbox {
    use super::*;

    fn case(name: &str) -> Program {
        guest("assertions/sandbox.c").arg(name)
    }

    #[test]
    fn vector_x87_and_mxcsr_state_is_restored() {
        leaves_no_trace(&case("registers"), 1, 0);
    }

    #[test]
    fn errno_and_thread_locals_are_restored() {
        leaves_no_trace(&case("thread_state"), 5, 0);
    }

    #[test]
    fn allocations_are_undone() {
        leaves_no_trace(&case("allocation"), 8, 0);
    }

    #[test]
    fn the_programs_mappings_survive() {
        leaves_no_trace(&case("mappings"), 4, 0);
    }

    #[test]
    fn rewritten_code_is_restored() {
        leaves_no_trace(&case("code"), 2, 0);
    }

    #[test]
    fn what_a_body_prints_goes_to_stderr() {
        let replays = leaves_no_trace(&case("printing"), 3, 0);
        assert_printed(&replays, "body to stdout\n");
        assert_printed(&replays, "body to stderr\n");
    }

    #[test]
    fn files_on_the_host_are_out_of_reach() {
        let directory = scratch();
        let file = directory.path().join("precious");
        fs::write(&file, "keep").unwrap();
        leaves_no_trace(&case("files").arg(&file), 9, 0);
        assert_eq!(fs::read_to_string(&file).unwrap(), "keep");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn every_site_is_evaluated_once_under_preemption() {
        leaves_no_trace(&guest("assertions/threads.c").arg("workers"), 4 * 50_000 * 2, 0);
    }

    #[test]
    fn sites_work_in_a_signal_handler() {
        leaves_no_trace(&guest("assertions/threads.c").arg("handler"), 3, 0);
    }

    #[test]
    fn a_body_that_would_block_is_skipped() {
        let replays = leaves_no_trace(&guest("assertions/threads.c").arg("blocking"), 5, 3);
        assert_printed(&replays, "logs need no lock\n");
    }
}
