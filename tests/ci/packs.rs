//! `pack` and `unpack`, and packs as REC.

use std::fs;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{Home, expect_words};
use crate::harness::{Child, checkout};

/// A recording `r` of `echo hello`, and its pack `p`.
fn packed() -> Home {
    let home = Home::new();
    home.ok("hindsight record -o r echo hello && hindsight pack r -o p");
    home
}

#[test]
fn every_verb_takes_a_pack() {
    let home = packed();
    for verb in ["replay", "dump", "ps"] {
        let [direct, packed] =
            ["r", "p"].map(|it| home.ok(&format!("hindsight {verb} {it}")).stdout);
        assert_eq!(direct, packed);
    }
    let [direct, packed] =
        ["r", "p"].map(|it| home.ok(&format!("hindsight info --json {it}")).json());
    assert_eq!(direct["digest"], packed["digest"]);
    assert_eq!(packed["path"], json!(home.path("p").canonicalize().unwrap()));
    home.ok("hindsight verify p && hindsight doctor p && hindsight pack p -o again && cmp p again");
    home.ok("hindsight unpack p -o u && diff -r -x checkpoints r u");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_pack_debugs_with_source_after_the_build_tree_is_gone() {
    let split =
        "objcopy --only-keep-debug a a.dbg && strip a && objcopy --add-gnu-debuglink=a.dbg a";
    for (flags, then, options) in [
        ("", "true", ""),
        ("", split, ""),
        ("-Wl,--build-id=none", split, ""),
        ("-fdebug-prefix-map=\"$tree\"=.", "true", "--source-map .=\"$PWD/a tree\""),
    ] {
        let home = Home::new();
        home.ok("mkdir -p 'a tree/src' 'a tree/obj'");
        for file in ["check.h", "cli/asserting.c"] {
            let source = checkout("tests/guests").join(file);
            fs::copy(&source, home.path("a tree/src").join(source.file_name().unwrap())).unwrap();
        }
        let compile = "gcc -g -D_GNU_SOURCE \"$(hindsight cflags)\" ../src/asserting.c -o a";
        home.ok(&format!("cd 'a tree'; tree=$(pwd -P); cd obj; {compile} {flags} && {then}"));
        home.ok("hindsight record -o r 'a tree/obj/a' false");
        home.ok(&format!("hindsight pack r -o p --debug-info --sources {options}"));
        home.ok(
            "rm -r r 'a tree' && hindsight pack p -o q --debug-info --sources && hindsight rm p",
        );

        expect_words(
            &home.sh("hindsight replay q").expect_code(1).stderr,
            &["audit", "asserting.c:10"],
        );
        let gdb = home.ok("hindsight debug q --at failure -- -batch -ex list -ex 'print mode'");
        expect_words(&gdb.stdout, &["/* the false one */", "\"false\""]);
        assert!(!gdb.stderr.contains("more recent"), "{gdb}");
    }
}

#[test]
fn a_source_that_changed_after_the_run_is_named() {
    let home = Home::new();
    home.ok("echo 'int main() {}' > a.c && gcc -g a.c && hindsight record -o r ./a.out");
    let packed = home.ok("touch -d tomorrow a.c && hindsight pack r -o p --sources -v");
    expect_words(&packed.stderr, &["added", "a.c is newer than the recording"]);
}

#[test]
fn a_pack_never_overwrites_and_leaves_out_the_checkpoints() {
    let home = packed();
    home.ok("echo precious > taken && ln -s nowhere link");
    for name in ["taken", "link", "r"] {
        for verb in ["pack r", "unpack p"] {
            let outcome = home.sh(&format!("hindsight {verb} -o {name}"));
            expect_words(&outcome.expect_code(2).stderr, &[name, "already exists"]);
        }
    }
    home.ok("grep -q precious taken && ! test -e nowhere");
    home.ok("mkdir -p r/checkpoints && ln -s /nowhere r/checkpoints/odd && hindsight verify r");
    home.ok("hindsight pack r -o q && cmp p q");
}

#[test]
fn recordings_packs_and_copies_are_private_whatever_the_umask() {
    let home = Home::new();
    home.ok("echo 'int main() {}' > a.c && gcc -g a.c");
    home.ok(
        "umask 0; hindsight record --output-dir d/e ./a.out && hindsight pack d/e/* -o p --sources
        hindsight replay p && hindsight unpack p -o u",
    );
    assert_eq!(home.ok("find d p u cache -perm /077").stdout, "");
    expect_words(&home.ok("find cache").stdout, &["/log", "/a.c"]);
}

#[test]
fn any_damage_to_a_pack_is_found_although_it_has_been_used() {
    let home = packed();
    home.ok("hindsight replay p");
    let intact = fs::read(home.path("p")).unwrap();
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let edges = [12, 16, 24, 28, 32, 35, 40, intact.len() - 20, intact.len() - 1];
    let places: Vec<_> =
        (0..12).map(|_| random.random_range(12..intact.len())).chain(edges).collect();
    let mut forms = vec![[&intact[..], b"\0"].concat()];
    for at in places {
        let mut flipped = intact.clone();
        flipped[at] ^= 1 << random.random_range(0..8);
        forms.extend([flipped, intact[..at].to_vec()]);
    }
    for (form, verb) in forms.iter().zip(["replay", "verify", "info"].iter().cycle()) {
        fs::write(home.path("p"), form).unwrap();
        let outcome = home.sh(&format!("hindsight {verb} p"));
        expect_words(&outcome.expect_code(4).stderr, &["p is damaged at byte"]);
    }
}

#[test]
fn what_is_no_pack_or_a_newer_one_is_2() {
    let home = packed();
    let mut newer = b"HINDSIGHTPAK\x09\0\0\0".to_vec();
    newer.extend(xxhash_rust::xxh3::xxh3_64(&newer).to_le_bytes());
    fs::write(home.path("newer"), newer).unwrap();
    expect_words(&home.sh("hindsight replay newer").expect_code(2).stderr, &["newer", "format 9"]);
    home.ok("mkfifo fifo && touch empty");
    for name in ["fifo", "empty", "r/log"] {
        let outcome = home.sh(&format!("hindsight replay {name}"));
        expect_words(&outcome.expect_code(2).stderr, &[name, "not a recording"]);
    }
}

#[test]
fn the_start_of_a_cut_pack_still_replays() {
    let home = Home::new();
    home.build("ci/restless.c");
    let recorded = home.sh("hindsight record -o r ./restless read 80");
    home.ok("hindsight pack r -o p && truncate -s -100000 p");
    expect_words(
        &home.sh("hindsight unpack p -o u").expect_code(4).stderr,
        &["cut short", "(log)"],
    );
    let replayed = home.sh("hindsight replay u");
    let printed = &replayed.expect_code(4).stdout;
    assert!(printed.lines().count() > 10 && recorded.stdout.starts_with(printed), "{replayed}");
}

#[test]
fn many_can_open_a_pack_at_once_and_a_spoilt_copy_is_replaced() {
    let home = packed();
    let start = |()| Child::start(home.command("hindsight").args(["replay", "p"]), b"");
    for child in [(); 4].map(start) {
        assert_eq!(child.wait().expect_code(0).stdout, "hello\n");
    }
    home.ok("rm cache/hindsight/packs/*/files/* && hindsight replay p");
    home.ok(
        "set cache/hindsight/packs/*/log && printf spoilt | dd of=$1 bs=1 seek=200 conv=notrunc",
    );
    home.ok("hindsight replay p");
    home.ok(
        "mkdir tmp && XDG_CACHE_HOME=$PWD/p TMPDIR=$PWD/tmp hindsight replay p && ls tmp/*/*/log",
    );
}

#[test]
fn old_copies_are_removed() {
    let home = packed();
    home.ok("hindsight verify p && touch -d '8 days ago' cache/hindsight/packs/*.lock");
    home.ok("hindsight record -o s true && hindsight pack s -o q && hindsight verify q");
    home.ok("cmp cache/hindsight/packs/*/log s/log");
}

#[test]
fn a_link_in_a_recording_is_damage_and_is_not_packed() {
    for plant in [
        "mv r/log elsewhere && ln -s ../elsewhere r/log",
        "mv r/files elsewhere && ln -s ../elsewhere r/files",
        "set r/files/* && mv $1 elsewhere && ln -s ../../elsewhere $1",
        "mkdir -p r/sources/absolute elsewhere && ln -s ../../../elsewhere r/sources/absolute/a",
        "mkdir elsewhere && ln -s ../elsewhere r/debug",
    ] {
        let home = Home::new();
        home.ok(&format!("hindsight record -o r true && {plant}"));
        for verb in ["replay r", "verify r", "pack r -o p"] {
            let outcome = home.sh(&format!("hindsight {verb}"));
            expect_words(&outcome.expect_code(4).stderr, &["wrong type"]);
        }
        home.ok("hindsight rm r; test -e elsewhere && ! test -e p && ! ls .hindsight*");
    }
}

#[test]
fn split_debug_information_is_packed() {
    let home = Home::new();
    home.ok("mkdir build && cd build && echo 'int main(void) { int answer = 42; return answer - 42; }' > a.c");
    home.ok(
        "cd build && gcc -g -gsplit-dwarf -c a.c && gcc a.o && hindsight record -o ../r ./a.out",
    );
    home.ok("hindsight pack r -o p --debug-info && rm -r build");
    let gdb =
        home.ok("hindsight debug p -- -batch -ex 'break main' -ex continue -ex 'info locals'");
    expect_words(&gdb.stdout, &["answer = "]);
}
