//! What gdb can see of a stopped thread, and the conditions that depend on it.

use super::*;

#[test]
fn every_kind_of_register_is_shown() {
    let avx = is_x86_feature_detected!("avx");
    let script: Script = &[
        ("break *registers_set", &[]),
        ("continue", &["Breakpoint 1"]),
        ("print/x $r13", &["= 0x1234"]),
        ("print $eflags", &["[ CF"]),
        ("print $st0", &["= 0.5"]),
        ("print/x $ftag", &["= 0x3fff"]),
        ("print $xmm3.v2_double", &["= {0.5, 0}"]),
        ("print/x $mxcsr", &["= 0x1f80"]),
        ("print $ymm9.v8_int32", &[if avx { "= {1, 2, 3, 4, 5, 6, 7, 8}" } else { "unavailable" }]),
        ("print $fs_base == thread_pointer", &["= 1"]),
        ("print $gs_base", &["= 0"]),
    ];
    debug(build("registers.c", &[]), "start", script);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn each_thread_has_its_own_thread_local_variables() {
    let library = build("locals_library.c", &["-shared", "-fPIC"]);
    let own: Script = &[
        ("print mine", &["$1 = 2"]),
        ("print aligned", &["$2 = 20"]),
        ("print &mine == where", &["$3 = 1"]),
        ("print (int) errno", &["$4 = 9"]),
        ("thread 1", &[]),
        ("print mine", &["$5 = 1"]),
        ("print aligned", &["$6 = 10"]),
    ];
    let loaded: Script = &[
        // The first thread has no copy, and each gdb has its own words for that.
        ("print theirs", &["thread-local"]),
        ("thread 2", &[]),
        ("print theirs", &["$7 = 42"]),
    ];
    for flags in [&[][..], &["-no-pie"]] {
        debug(build("locals.c", flags).arg(library.path()), "failure", &[own, loaded].concat());
    }
    debug(build("locals.c", &["-static"]), "failure", own);
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn thread_local_variables_are_right_after_a_library_was_unloaded_unseen() {
    let libraries = ["first", "second", "third"].map(|name| {
        build("locals_library.c", &["-shared", "-fPIC", &format!("-Dtheirs={name}_local")])
    });
    let program = build("unloader.c", &[]).args(libraries.iter().map(Program::path));
    let recording = program.record(platform());
    let with_gap: Script = &[("print {mine, second_local}", &["= {5, 22}"])];
    let with_reuse: Script = &[("print {mine, second_local, third_local}", &["= {5, 22, 33}"])];
    let on: Script = &[("continue", &["the third library has it"])];
    converse(&recording, &["--at", "failure"], &[with_gap, on, with_reuse].concat());
    let back: Script = &[("goto failure:1", &[])];
    converse(&recording, &["--at", "failure:2"], &[with_reuse, back, with_gap].concat());
    let again: Script = &[
        ("goto start", &[]),
        ("set breakpoint pending on", &[]),
        ("break set_theirs if value == 22", &[]),
        ("continue", &["set_theirs (value=22)"]),
        ("print first_local", &["= 11"]),
    ];
    converse(&recording, &["--at", "end"], again);
}

#[test]
fn a_signal_has_its_details() {
    let script: Script = &[
        ("print $_siginfo.si_signo", &["$1 = 5"]),
        ("continue", &["SIGUSR1"]),
        ("print $_siginfo.si_signo", &["$2 = 10"]),
        ("print $_siginfo.si_code", &["$3 = -6"]),
        ("continue", &["SIGSEGV"]),
        ("print $_siginfo.si_code", &["$4 = 1"]),
        ("print $_siginfo._sifields._sigfault.si_addr", &["$5 = (void *) 0x40"]),
    ];
    debug(build("signals.c", &[]), "start", script);
}

/// The log of packets can break into the line that shows the frame.
const ROUND: &str = r#"printf "round %d.\n", round"#;

#[test]
fn conditions_are_evaluated_without_waking_gdb() {
    let script: Script = &[
        ("break visit if round == 1500", &[]),
        ("break visit if totals.visits == 2500 && round % 2 == 0", &[]),
        ("set debug remote on", &[]),
        ("continue", &["Breakpoint 1, visit"]),
        (ROUND, &["round 1500."]),
        ("continue", &["Breakpoint 2, visit"]),
        (ROUND, &["round 2500."]),
        ("set debug remote off", &[]),
        ("break visit if round * 0.5 == 1255.0", &[]),
        ("continue", &["Breakpoint 3, visit", "=2510)"]),
        ("delete", &[]),
        // One that fails stops the program.
        ("break visit if *(int *)0 == round", &[]),
        ("continue", &["Cannot access memory", "Breakpoint 4, visit", "=2511)"]),
    ];
    for flags in [&[][..], &["-O2"]] {
        for outcome in debug(build("visits.c", flags), "start", script) {
            let stops = outcome.stdout.matches("Packet received: T05").count();
            assert!((2..20).contains(&stops), "{stops} stops in {outcome}");
        }
    }
}

/// A wrong answer of false would miss the round in which each is first true.
#[test]
fn every_operator_is_computed_as_gdb_would() {
    let conditions = [
        ("round * 7 - 3 == 697", 100),
        ("-round / 3 == -67 && -round % 3 == -1", 202),
        ("(unsigned long)round / 7 == 43 && (unsigned long)round % 7 == 2", 303),
        ("((long)round << 40 | 1) == 444202697621505", 404),
        ("-round >> 1 == -253 && (unsigned long)-round >> 63 == 1 && (round & 1)", 505),
        ("(~round ^ 5) == -604", 606),
        ("(signed char)round == -61 && (unsigned char)round == 195 && round < 800", 707),
        ("(unsigned long)-round < -807UL && -round > -809", 808),
        ("(round > 908 ? round : 2000) <= 909", 909),
        ("round / -1 == -1010", 1010),
        ("step / 3 - body->mass * 2 <= -37.02 && step >= 555.5 && 555.75 > step", 1111),
        ("(float)step + 0.1f == 606.1f && -round + step == -606", 1212),
    ];
    let breaks = Vec::from_iter(conditions.iter().map(|it| format!("break move if {}", it.0)));
    let rounds = Vec::from_iter(conditions.iter().map(|it| format!("round {}.", it.1)));
    let rounds = Vec::from_iter(rounds.iter().map(|it| [it.as_str()]));
    let mut script: Vec<(&str, &[&str])> = Vec::new();
    for (command, round) in breaks.iter().zip(&rounds) {
        script.extend([("delete", &[][..]), (command, &[]), ("continue", &[]), (ROUND, round)]);
    }
    for flags in [&[][..], &["-O2"]] {
        debug(build("bodies.c", flags), "start", &script);
    }
}

#[test]
fn floating_point_is_as_quick_under_other_commands() {
    let script: Script = &[
        ("break move if step > 200.25", &[]),
        ("set debug remote on", &[]),
        ("advance exit", &[]),
        (ROUND, &["round 401."]),
        ("condition 1 body->mass == 100.1f", &[]),
        ("up", &[]),
        ("set backtrace past-main", &[]),
        ("finish", &[]),
        (ROUND, &["round 1001."]),
    ];
    for outcome in debug(build("bodies.c", &["-static"]), "start", script) {
        let stops = outcome.stdout.matches("Packet received: T05").count();
        assert!((2..40).contains(&stops), "{stops} stops in {outcome}");
    }
}

#[test]
fn a_constant_keeps_its_fraction_whatever_the_command() {
    let script: Script = &[
        ("tbreak main", &[]),
        ("continue", &["main ()"]),
        ("break visit if round * 0.5 == 20.5", &[]),
        ("next", &["Breakpoint 2, visit", "=41)"]),
        // Only gdb can evaluate this one.
        ("condition 2 (round ^ 1) * 0.5 == 40.5 ? 1 : 0", &[]),
        ("continue", &["Breakpoint 2, visit", "=80)"]),
    ];
    debug(build("visits.c", &[]), "start", script);
}

#[test]
fn what_gdb_would_compile_wrongly_is_not_left_to_it() {
    let script: Script = &[
        ("break move if round > 205E-1", &[]),
        // There is no debug information here.
        ("break _start if $rdi == 1", &[]),
        ("continue", &["move", "=21)"]),
        ("condition 1 round * 2 > 0x1.8p5", &[]),
        ("continue", &["move", "=25)"]),
        ("condition 1 round > 30 && -round >> 1u < 0", &[]),
        ("continue", &["move", "=31)"]),
        ("condition 1 round * HALF == 20", &[]),
        ("continue", &["move", "=40)"]),
        // Whether gdb can compute with it or not, it stops.
        ("condition 1 *(__int128 *)body != 1", &[]),
        ("continue", &["move", "=41)"]),
        ("condition 1 round == 50", &[]),
        ("continue", &["move", "=50)"]),
        ("show breakpoint condition-evaluation", &["target"]),
    ];
    debug(build("bodies.c", &["-g3", "-DHALF=0.5"]), "start", script);
}

#[test]
fn a_false_condition_hides_nothing_else_at_its_address() {
    let script: Script = &[
        ("tbreak move", &[]),
        ("continue", &["move", "=0)"]),
        ("break move if round > 6", &[]),
        ("up", &[]),
        ("advance move", &["move", "=1)"]),
        ("up", &[]),
        ("break *$pc if 1 > $pc", &[]),
        ("down", &[]),
        ("finish", &["main"]),
        ("advance move", &["move", "=2)"]),
        ("condition 2 step > 2.25", &[]),
        ("dprintf move,\"at %d\\n\",round", &[]),
        ("continue", &["at 3\n", "at 4\n", "Breakpoint 2, move", "=5)"]),
    ];
    debug(build("bodies.c", &[]), "start", script);
}

#[test]
fn conditions_on_floating_point_do_not_wake_gdb_either() {
    let script: Script = &[
        ("break move if step > 200.25 && !(body->mass < 0)", &[]),
        ("set debug remote on", &[]),
        ("continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 401."]),
        ("condition 1 body->place[1] - step * 2 >= 1e5 || round < 0", &[]),
        ("continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 635."]),
        ("condition 1 body->mass == 100.1f", &[]),
        ("continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 1001."]),
        ("condition 1 total != total", &[]),
        ("continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 2001."]),
        ("condition 1 (double)round / -4 == -0.75", &[]),
        ("reverse-continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 3."]),
        ("condition 1 round < 2.5", &[]),
        ("reverse-continue", &["Breakpoint 1, move"]),
        (ROUND, &["round 2."]),
        ("set debug remote off", &[]),
        // Another breakpoint at the address is not hidden, and neither is one of gdb's own.
        ("up", &[]),
        ("advance move", &["move", "=3)"]),
        ("break move", &[]),
        ("continue", &["Breakpoint 2, move", "=4)"]),
    ];
    for flags in [&[][..], &["-O2"]] {
        for outcome in debug(build("bodies.c", flags), "start", script) {
            let stops = outcome.stdout.matches("Packet received: T05").count();
            assert!((5..40).contains(&stops), "{stops} stops in {outcome}");
        }
    }
}
