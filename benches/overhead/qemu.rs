//! Runs jobs in a Linux that QEMU records.
//!
//! The guest's clock counts instructions, so the host times each job between two lines on the
//! console. Booting is left out.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::bench::{Bench, Job, NATIVE};
use crate::child::{Finished, find, run, watch};

pub const PROGRAM: &str = "qemu-system-x86_64";
const INTERVAL: Duration = Duration::from_millis(5);
const MARK: &str = "@mark";
const SUM: &str = "@sum ";

/// Gives each job's [`checksum`] in place of its output.
pub fn record(bench: &Bench, kernel: &Path, jobs: &[Job]) -> Result<Vec<Finished>> {
    write_initrd(bench, jobs)?;
    let mut qemu = bench.command(PROGRAM)?;
    qemu.args(["-accel", "tcg", "-cpu", "max", "-m", "512"]);
    qemu.args(["-icount", "shift=auto,rr=record,rrfile=qemu.log"]);
    qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
    qemu.args(["-serial", "file:console", "-append", "console=ttyS0 quiet panic=-1"]);
    qemu.args(["-initrd", "initrd", "-kernel"]).arg(kernel);

    fs::write(bench.path("console"), "")?;
    let read = || {
        String::from_utf8_lossy(&fs::read(bench.path("console")).unwrap_or_default()).into_owned()
    };
    let mut marks = Vec::new();
    watch(&mut qemu, INTERVAL, || marks.resize(read().matches(MARK).count(), Instant::now()))?;

    let console = read();
    let sums = console.lines().filter_map(|line| Some(line.split_once(SUM)?.1.trim()));
    let finished = marks.chunks_exact(2).zip(sums).map(|(marks, sum)| Finished {
        seconds: (marks[1] - marks[0]).as_secs_f64(),
        first_threads_share: None,
        stdout: sum.into(),
    });
    Some(Vec::from_iter(finished))
        .filter(|finished| finished.len() == jobs.len())
        .with_context(|| format!("the guest stopped early: {console}"))
}

pub fn checksum(bench: &Bench, output: &[u8]) -> Result<Vec<u8>> {
    fs::write(bench.path("output"), output)?;
    Ok(bench.run(NATIVE, &Job::new(&["busybox", "md5sum", "output"]))?.stdout.trim_ascii().into())
}

fn write_initrd(bench: &Bench, jobs: &[Job]) -> Result<()> {
    let root = bench.path("root");
    let busybox = install(bench, &root, "busybox")?;
    let mut init = format!("#!{busybox} sh\nset -e\nexport LC_ALL=C\n");
    writeln!(init, "{busybox} mkdir -p /dev\n{busybox} mount -t devtmpfs dev /dev")?;
    for job in jobs {
        let (program, arguments) = (install(bench, &root, &job.words[0])?, &job.words[1..]);
        for input in arguments.iter().filter(|word| bench.path(word).is_file()) {
            fs::copy(bench.path(input), root.join(input))?;
        }
        writeln!(init, "echo {MARK}\n{program} {} >output\necho {MARK}", arguments.join(" "))?;
        writeln!(init, "echo \"{SUM}$({busybox} md5sum output)\"")?;
    }
    // The console needs a moment to drain.
    writeln!(init, "{busybox} sleep 1\n{busybox} poweroff -f")?;
    fs::write(root.join("init"), init)?;
    fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
    let archive = "cd root && find . | busybox cpio -o -H newc >../initrd";
    bench.run(NATIVE, &Job::new(&["sh", "-c", archive])).map(drop)
}

/// Copies a program and its libraries to the same paths below `root`, and gives the program's.
fn install(bench: &Bench, root: &Path, name: &str) -> Result<String> {
    let program = find(name).with_context(|| format!("{name} is not installed"))?;
    let program = program.display().to_string();
    // ldd fails on a static program, which needs nothing.
    let listing =
        run(bench.command("ldd")?.arg(&program)).map(|ldd| ldd.stdout).unwrap_or_default();
    let listing = String::from_utf8(listing)?;
    for file in listing.split_whitespace().chain([program.as_str()]) {
        if let Some(relative) = file.strip_prefix('/') {
            let copy = root.join(relative);
            fs::create_dir_all(copy.parent().context("a file has a folder")?)?;
            fs::copy(file, copy)?;
        }
    }
    Ok(program)
}
