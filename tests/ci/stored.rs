//! `ls`, `rm`, `verify`, `doctor REC`, `completions` and `man`.

use std::fs;

use hindsight_replay_log::{Recording, Writer};
use serde_json::json;

use super::{Home, expect_words};
use crate::harness::Child;

#[test]
fn ls_shows_each_state_and_its_names_can_be_used() {
    let home = Home::new();
    assert_eq!(home.ok("hindsight ls").stdout, "");
    assert_eq!(home.listed("", "name"), json!([]));
    home.sh("hindsight ls missing").expect_code(2);
    home.ok("hindsight record true && hindsight record echo a && hindsight cflags");
    home.ok("truncate -s 30 data/hindsight/true-1/log && mkdir -p data/hindsight/other/files");

    let mut running =
        Child::start(home.command("hindsight").args(["record", "sleep", "1000"]), b"");
    running.wait_until(|_| home.listed("", "started").get(2).is_some_and(|it| it.is_string()));
    assert_eq!(home.listed("", "state"), json!(["damaged", "complete", "recording"]));
    expect_words(&home.sh("hindsight rm sleep-3").expect_code(2).stderr, &["still being recorded"]);
    drop(running);
    assert_eq!(home.listed("", "state"), json!(["damaged", "complete", "incomplete"]));
    expect_words(&home.ok("hindsight ls").stdout, &["echo-2", "exit 0", "echo a"]);

    assert_eq!(home.ok("hindsight replay echo-2").stdout, "a\n");
    expect_words(&home.ok("hindsight rm").stderr, &["removed", "sleep-3"]);
    home.ok("hindsight rm true-1");
    assert_eq!(home.listed("", "name"), json!(["echo-2"]));
}

#[test]
fn rm_removes_recordings_and_nothing_else() {
    let home = Home::new();
    home.ok("hindsight record -o r true && hindsight pack r -o p && hindsight verify p
        mkdir -p empty app/files app2/files holder && echo text | tee text app/log app/files/a
        cp -r r holder/r && cp -r r noted && cp -r r filled && touch noted/notes filled/files/mine
        ln -s r link && ln -s p pack-link");
    let before = home.ok("find . | sort").stdout;
    let others = ["empty", "app", "app2", "text", "holder", "noted", "filled", "link", "link/"];
    for name in others.into_iter().chain(["pack-link", "r/files", "r/log", ".", "missing"]) {
        let outcome = home.sh(&format!("hindsight rm {name}"));
        expect_words(&outcome.expect_code(2).stderr, &[name]);
    }
    assert_eq!(home.ok("find . | sort").stdout, before);

    home.ok("mkdir r/checkpoints && ln -s ../../app r/checkpoints/link && rm holder/r/log");
    home.sh("hindsight rm r/ text p holder/r").expect_code(2);
    home.ok("test ! -e r -a ! -e p -a ! -e holder/r -a -e text -a -e app/files/a");
    assert_eq!(home.ok("find cache -name log").stdout, "");
}

#[test]
fn verify_names_every_damaged_file() {
    let home = Home::new();
    home.ok("hindsight record -o r true");
    expect_words(&home.ok("hindsight verify r").stdout, &["r is intact"]);
    let names = home.ok("ls r/files").stdout;
    let names: Vec<_> = names.lines().collect();
    let [first, second, third] = [names[0], names[1], names[2]];
    home.ok(&format!("cd r/files; mv {first} x; mv {second} {first}; mv x {second}; rm {third}"));
    for verb in ["verify", "doctor"] {
        let outcome = home.sh(&format!("hindsight {verb} r"));
        expect_words(&outcome.expect_code(4).stderr, &[first, second, third, "the copy of /"]);
    }
    home.sh("hindsight replay r").expect_code(4);
    home.sh("hindsight pack r -o p").expect_code(4);
}

#[test]
fn a_stored_file_past_the_limit_is_refused_unread() {
    let home = Home::new();
    home.ok("hindsight record -o r true && truncate -s 100G r/files/*");
    for verb in ["verify", "replay"] {
        let outcome = home.sh(&format!("hindsight {verb} r"));
        expect_words(&outcome.expect_code(4).stderr, &["r/files/", "limit of 64 GiB"]);
    }
}

#[test]
fn doctor_says_whether_a_recording_can_be_replayed_and_debugged_here() {
    let home = Home::new();
    home.ok("echo 'int main() {}' > a.c && gcc -g a.c && hindsight record -o r ./a.out");
    expect_words(&home.ok("hindsight doctor r").stdout, &["can replay", "1 of 1 sources"]);
    fs::remove_file(home.path("a.c")).unwrap();
    expect_words(&home.ok("hindsight doctor r").stdout, &["0 of 1 sources"]);

    let mut header = Recording::open(&home.path("r")).unwrap().header().clone();
    header.cpu.vendor = "Elsewhere".into();
    header.cpu.features.push("avx9000".into());
    let trailer = hindsight_replay_log::Trailer {
        ending: hindsight_replay_log::Ending::Exited(0),
        digest: Default::default(),
    };
    Writer::create(&home.path("alien"), &header).unwrap().finish(trailer).unwrap();
    let outcome = home.sh("hindsight doctor alien");
    expect_words(&outcome.expect_code(2).stderr, &["lacks", "avx9000"]);
    expect_words(&outcome.stdout, &["Elsewhere"]);
}

#[test]
fn bash_completes_verbs_and_options() {
    let home = Home::new();
    let complete = |words: &str, last: u8| {
        let ask = format!(
            "COMP_WORDS=({words}); COMP_CWORD={last}
            _hindsight hindsight ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        home.ok(&format!("hindsight completions bash > c && bash -c '. ./c; {ask}'")).stdout
    };
    assert_eq!(complete("hindsight veri", 1), "verify\n");
    assert_eq!(complete("hindsight record --unset", 2), "--unset-env\n");
    expect_words(&home.ok("hindsight completions zsh").stdout, &["#compdef hindsight"]);
    home.sh("hindsight completions csh").expect_code(2);
}

#[test]
fn the_man_page_has_every_verb() {
    let home = Home::new();
    let (page, help) = (home.ok("hindsight man").stdout, home.ok("hindsight --help").stdout);
    let verbs = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let verbs: Vec<_> = verbs.map_while(|line| line.split_whitespace().next()).collect();
    assert!(verbs.contains(&"pack"), "{help}");
    for verb in verbs.into_iter().filter(|verb| *verb != "help") {
        expect_words(&page, &[&format!(".SH \"HINDSIGHT {}\"", verb.to_uppercase())]);
    }
    expect_words(&page, &[".TH hindsight 1", r"\-\-output\-dir", "EXIT STATUS"]);
}
