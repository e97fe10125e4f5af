//! Workloads that walk a big tree of files.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::bench::{Bench, Job, NATIVE};
use crate::child::run;
use crate::inputs;
use crate::workload::{Run, Workload};

const COPIED_FILES: u32 = 15_000;
const LARGEST_FILE: usize = 4096;
const TRACKED_FILES: u32 = 200_000;
const FILES_A_FOLDER: usize = 25;
const FOLDERS_A_FOLDER: usize = 100;

/// The test of the size makes it look at every file, and not only at the folders.
pub fn find(bench: &Bench) -> Result<Workload<'_>> {
    let sources = repository(bench)? + "/src";
    Ok(Workload::printing(bench, Job::new(&["find", &sources, "-type", "f", "-size", "+0"])))
}

pub fn git_status(bench: &Bench) -> Result<Workload<'_>> {
    Ok(Workload::printing(bench, Job::new(&["git", "-C", &repository(bench)?, "status"])))
}

pub fn copy(bench: &Bench) -> Result<Workload<'_>> {
    let count = bench.size(COPIED_FILES) as usize;
    let text = inputs::text(count + LARGEST_FILE);
    write_tree(&bench.path("tree"), count, |number| {
        &text[number..][..1 + number * 997 % LARGEST_FILE]
    })?;
    let copies = Cell::new(0);
    Ok(Workload::new(move |place, deadline| {
        // No copy is removed yet: ext4 is slow to make files while it steps around freed inodes.
        let copy = format!("copy{}", copies.replace(copies.get() + 1));
        inputs::write_back(&bench.path("tree"))?;
        let run = Run::of(bench, place, &Job::new(&["cp", "-r", "tree", &copy]), deadline)?;
        bench.run(NATIVE, &Job::new(&["diff", "-rq", "tree", &copy]))?;
        Ok(run)
    }))
}

/// Committed files, one of which has changed since. The rest are empty, as nothing reads them.
fn repository(bench: &Bench) -> Result<String> {
    let count = bench.size(TRACKED_FILES) as usize;
    inputs::kept(&format!("repository-{count}"), |folder| {
        write_tree(&folder.join("src"), count, |_| b"")?;
        let git = |line: &str| {
            let mut git = bench.command("git")?;
            git.args(["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]);
            run(git.args(["-c", "gc.auto=0"]).args(line.split(' ')).current_dir(folder))
        };
        for line in ["init -q", "add src", "commit -qm sources"] {
            git(line)?;
        }
        Ok(fs::write(folder.join("src/0/0/0"), "changed\n")?)
    })
}

fn write_tree<'a>(root: &Path, count: usize, contents: impl Fn(usize) -> &'a [u8]) -> Result<()> {
    for number in 0..count {
        let folder = number / FILES_A_FOLDER;
        let folder = root.join(format!("{}/{folder}", folder / FOLDERS_A_FOLDER));
        if number % FILES_A_FOLDER == 0 {
            fs::create_dir_all(&folder)?;
        }
        fs::write(folder.join(number.to_string()), contents(number))?;
    }
    Ok(())
}
