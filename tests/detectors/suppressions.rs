//! Valgrind's files, as people have them.

use super::*;
use crate::harness::{run, scratch};

const SAVED: &str = "\
# Known since the port.
==4242== Invalid write of size 1
==4242==    at 0x48468E4: strcpy (vg_replace_strmem.c:553)
{
   <insert_a_suppression_name_here>
   Memcheck:Addr1
   obj:*/vgpreload_memcheck*.so
   fun:new_t?g
}

{
\tthe name of a tag
\tMemcheck:Leak
\tmatch-leak-kinds: definite,indirect
\tfun:*alloc
\t...
\tfun:main\x20
}
{
   a count that may be low
   drd,Helgrind:Race
   src:tags.c:21
   obj:/usr/libexec/valgrind/vgpreload_helgrind-amd64-linux.so
   fun:start_thread
   fun:clone
}
{
   none of these is the use after free
   Memcheck:Addr4
   fun:main
}
{
   nor this
   Memcheck:Param
   write(buf)
   ...
}
{
   nor this
   Memcheck:Cond
   ...
}";

#[test]
fn what_a_file_names_is_left_out_however_it_was_saved() {
    let (recording, directory) = (tags(), scratch());
    let (path, windows) =
        (directory.path().join("known.supp"), format!("\u{feff}{}", SAVED.replace('\n', "\r\n")));
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin = [b"# caf\xe9\n", SAVED.as_bytes()].concat();
    for (bytes, option) in
        [(SAVED.into(), "--keep-going"), (windows.into_bytes(), ""), (wide, ""), (latin, "")]
    {
        std::fs::write(&path, bytes).unwrap();
        let replayed =
            replay(&recording, &format!("--detect all {option} --suppress {}", path.display()));
        assert_eq!(kinds(&replayed.report), ["use-after-free"]);
    }
    std::fs::write(&path, SAVED.replace("Addr4", "Addr8")).unwrap();
    let passed = replay(&recording, &format!("--detect all --suppress {}", path.display()));
    says(passed.outcome.expect_code(0), &["no finding", " suppressed"]);
}

#[test]
fn a_mistake_is_named_with_its_line_and_the_file_is_never_overwritten() {
    let (recording, directory) = (tags(), scratch());
    let path = directory.path().join("known.supp");
    let command = || {
        let mut command = recording.command("replay");
        command.args(["--detect", "all", "--suppress"]).arg(&path);
        command
    };
    says(run(&mut command()).expect_code(2), &["cannot read", "known.supp"]);
    for (text, words) in [
        ("leak:new_tag\n", "known.supp:1: expected the {"),
        ("\n{\nname\nMemcheck:Leak\nfun:malloc\n", "known.supp:2: this suppression has no }"),
        ("{\nname\nLeak\nfun:malloc\n}", "known.supp:3: expected TOOL:KIND"),
        ("{\nname\nMemcheck:Leak\nfunc:malloc\nfun:main\n}", "known.supp:4: expected a frame"),
    ] {
        std::fs::write(&path, text).unwrap();
        says(run(&mut command()).expect_code(2), &[words]);
    }
    std::fs::write(&path, SAVED).unwrap();
    says(run(command().arg("--report").arg(&path)).expect_code(2), &["would overwrite"]);
    assert_eq!(std::fs::read_to_string(path).unwrap(), SAVED);
}
