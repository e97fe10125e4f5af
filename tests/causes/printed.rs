//! A printed line is a place.

use super::*;

fn talk() -> Recording {
    build("talk.c", "0").1.record("process")
}

#[test]
fn a_line_leads_to_the_code_that_has_put_it_into_its_buffer() {
    let recording = talk();
    let look = ["frame function main", "info locals"];
    has(&gdb(&recording, "output:^job [57] is", &look), &["// to the log", "job = 5"]);
    has(
        &gdb(&recording, "start", &[&[r"goto output:row 3 \(of"][..], &look].concat()),
        &["// buffered", "row = 3"],
    );
    let refused =
        |place| run(recording.command("debug").args(["--at", place])).expect_code(2).stderr.clone();
    has(&refused("output:job 10"), &["no process writes a line that matches job 10"]);
    has(&refused("output:("), &["not a regular expression"]);
}

#[test]
fn origins_give_the_process_and_the_moment_of_each_line() {
    let recording = talk();
    let processes = run(recording.command("ps").arg("--json")).json();
    let outcome = run(recording.command("replay").args(["--origins", "--no-progress"]));
    assert!(
        outcome
            .expect_code(0)
            .stdout
            .lines()
            .all(|it| it.starts_with(&format!("[{} ", processes[0]["pid"]))),
        "{outcome}"
    );
    let origin = outcome.stderr.strip_prefix(&format!("[{} ", processes[1]["pid"])).unwrap();
    let (moment, _) = origin.split_once("] the child ends\n").unwrap();
    has(&gdb(&recording, moment, &["x/s $rsi"]), &["\"the child ends\\n"]);
    assert_eq!(run(recording.command("replay").args(["--origins", "-j2"])).stdout, outcome.stdout);
}

#[test]
fn dump_shows_text_and_peers() {
    let dump = run(&mut talk().command("dump")).expect_code(0).stdout.clone();
    let (_, rest) = dump.split_once(" connect(4, {").unwrap();
    let server = rest.split_once('}').unwrap().0;
    assert!(server.starts_with("127.0.0.1:"), "{dump}");
    has(
        &dump,
        &[
            r#"write(2, "the child ends\n", 15"#,
            &format!(r#"write(4<{server}>, "ping\n", 5"#),
            " read(5<127.0.0.1:",
            r#">, "ping\n", 16"#,
        ],
    );
}
