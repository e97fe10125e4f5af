//! Many recordings in one folder: their stored files, and removing the old ones.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use super::{Home, expect_words};

/// The inodes of the stored files of all the recordings in `all`.
fn copies(home: &Home) -> BTreeSet<u64> {
    let files = fs::read_dir(home.path("all"))
        .unwrap()
        .flat_map(|it| fs::read_dir(it.unwrap().path().join("files")).unwrap());
    files.map(|it| it.unwrap().metadata().unwrap().ino()).collect()
}

#[test]
fn stored_files_are_kept_once_and_a_damaged_copy_is_never_taken() {
    let home = Home::new();
    home.ok("cp /bin/echo program && seq 6 | xargs -P 3 -n 1 hindsight record --output-dir all ./program");
    assert_eq!(fs::metadata(home.path("program")).unwrap().nlink(), 1);
    // A reflink is an inode of its own.
    if home.sh("cp --reflink=always program clone").status.success() {
        return;
    }
    let each = fs::read_dir(home.path("all/program-1/files")).unwrap().count();
    assert_eq!(copies(&home).len(), each);
    assert_eq!(home.ok("find all/*/files -type f ! -perm 400").stdout, "");
    home.ok("mv all/program-1 moved && hindsight rm all/program-[2-5] && hindsight replay moved");

    home.ok("file=$(ls all/program-6/files/* | head -1) && chmod u+w $file && echo >> $file");
    let warned = home.ok("hindsight record --output-dir all ./program && hindsight record --output-dir all ./program");
    expect_words(&warned.stderr, &["program-6/files/", "does not have the content"]);
    home.ok("hindsight verify all/program-7 && hindsight replay all/program-8");
    assert_eq!(copies(&home).len(), each + 1);
}

#[test]
fn old_recordings_are_removed_by_age_and_by_size_and_nothing_else_is() {
    let home = Home::new();
    home.ok("for n in 1 2 3 4; do hindsight record -o r$n true && touch -d \"$((10 - n)) days ago\" r$n/log; done");
    home.ok("hindsight pack r1 -o p && mkdir other && echo > other/log && ln -s r1 link && touch -d 2001-01-01 p other other/log");
    home.ok("hindsight rm --in . --older-than 204h && [ -d other ] && [ -L link ]");
    assert_eq!(home.listed(".", "name"), json!(["r2", "r3", "r4"]));
    // They have one copy of their files between them.
    let size = home.listed(".", "bytes")[0].as_u64().unwrap();
    home.ok(&format!("hindsight rm --in . --keep-size {}", 4 * size));
    home.ok(&format!("head -c {size} /dev/urandom | hindsight record -o r5 cksum && hindsight rm --in . --keep-size {}", size * 5 / 2));
    assert!(home.listed(".", "name").as_array().unwrap().contains(&json!("r5")));
    home.ok("hindsight rm --in . --keep-size 1");
    assert_eq!(home.listed(".", "name"), json!([]));
    home.sh("hindsight rm --in .").expect_code(2);
    home.sh("hindsight rm other --older-than 1s").expect_code(2);
}

#[test]
fn ls_says_that_a_recording_timed_out() {
    let home = Home::new();
    home.sh("hindsight record --timeout 300ms -o r sleep 1000").expect_code(124);
    home.ok("hindsight pack r -o p");
    assert_eq!(home.listed(".", "timed_out"), json!([true, true]));
    expect_words(&home.ok("hindsight ls .").stdout, &["timed out"]);
}
