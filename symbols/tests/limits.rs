//! Small files that would take a great deal of memory to read in full.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use hindsight_symbols::list_sites;

/// Builds a library with `count` sites, which all have the same 60,000 bytes for file and text.
fn build(library: &Path, count: usize) {
    let source = library.with_extension("s");
    let text = format!(
        ".section .rodata\ntext: .fill 60000, 1, 'a'\n.byte 0\n.text\n.rept {count}\n1: nop\n\
         .pushsection vassert_sites, \"a\"\n.long 1, 7, 1b - ., text - ., text - ., 0\n\
         .popsection\n.endr\n"
    );
    fs::write(&source, text).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.args(["-shared", "-nostdlib"]).arg(source).arg("-o").arg(library);
    assert!(gcc.status().unwrap().success());
}

#[test]
fn sites_are_listed_up_to_a_limit_on_their_text() {
    let home = tempfile::tempdir().unwrap();
    let library = home.path().join("library");
    for (count, listed) in [(10, 10), (100_000, (64 << 20) / 120_000)] {
        build(&library, count);
        assert_eq!(list_sites(&library).len(), listed);
    }
}

#[test]
fn a_huge_file_is_not_read() {
    let home = tempfile::tempdir().unwrap();
    let library = home.path().join("library");
    build(&library, 1);
    File::options().write(true).open(&library).unwrap().set_len(60 << 30).unwrap();
    assert_eq!(list_sites(&library).len(), 0);
}
