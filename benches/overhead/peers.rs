//! Other tools that translate or record a program. They are slow, so each runs a few, once.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::bench::{Bench, Job, NATIVE};
use crate::child::{Finished, is_installed, run};
use crate::programs::named;
use crate::qemu;
use crate::results::{Figure, Table};

const PROGRAMS: [&str; 2] = ["gzip", "perl"];

pub fn valgrind(bench: &Bench) -> Result<()> {
    if !is_installed("valgrind", &["valgrind"]) {
        return Ok(());
    }
    for name in PROGRAMS {
        let job = named(name)?.job(bench)?;
        let native = bench.run(NATIVE, &job)?;
        let peer = run(bench.command("valgrind")?.args(["-q", "--tool=none"]).args(&job.words))?;
        report(bench, name, "valgrind", &peer, &native)?;
    }
    Ok(())
}

pub fn qemu(bench: &Bench) -> Result<()> {
    if !is_installed("QEMU", &[qemu::PROGRAM, "busybox"]) {
        return Ok(());
    }
    let running =
        || format!("/boot/vmlinuz-{}", rustix::system::uname().release().to_string_lossy());
    let kernel = bench.options.kernel.clone().unwrap_or_else(|| PathBuf::from(running()));
    if let Err(error) = File::open(&kernel) {
        ensure!(bench.options.kernel.is_none(), "{}: {error}", kernel.display());
        println!("QEMU: skipped: {}: {error}; name a kernel with --kernel", kernel.display());
        return Ok(());
    }
    let jobs: Vec<Job> =
        PROGRAMS.iter().map(|name| named(name)?.job(bench)).collect::<Result<_>>()?;
    let peers = qemu::record(bench, &kernel.canonicalize()?, &jobs)?;
    for ((name, job), peer) in PROGRAMS.iter().zip(&jobs).zip(peers) {
        let mut native = bench.run(NATIVE, job)?;
        native.stdout = qemu::checksum(bench, &native.stdout)?;
        report(bench, name, "QEMU", &peer, &native)?;
    }
    Ok(())
}

fn report(bench: &Bench, name: &str, tool: &str, peer: &Finished, native: &Finished) -> Result<()> {
    ensure!(peer.stdout == native.stdout, "{name} printed something else under {tool}");
    bench.results.add(Figure::ratio(Table::Peers, name, tool, &[peer.seconds], &[native.seconds]))
}
