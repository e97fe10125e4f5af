//! Starts a server on loopback, times a native client against it, and stops it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::bench::{Bench, Job, Place};
use crate::child::{Finished, LONGEST_RUN, Running};
use crate::workload::Run;

const LONGEST_START: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_millis(2);

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

pub struct Server(Running);

impl Server {
    /// Returns when the server has answered the request.
    pub fn start(bench: &Bench, place: Place, job: &Job, port: u16, request: &str) -> Result<Self> {
        // Apache signals its process group, so it needs a session of its own. Ctrl-C does not
        // reach that, so it also needs a signal when the benchmark ends.
        let mut command = bench.command("setpriv")?;
        command.args(["--pdeathsig", "TERM", "setsid"]);
        let running = Running::start(command.args(bench.wrapper(place)?).args(&job.words))?;
        while let Err(error) = ask(port, request) {
            ensure!(running.elapsed() < LONGEST_START, "the server does not answer: {error}");
            if running.ends_within(INTERVAL)? {
                let stdout =
                    running.finish(LONGEST_RUN).context("the server did not start")?.stdout;
                bail!("the server ended at once: {}", String::from_utf8_lossy(&stdout));
            }
        }
        Ok(Self(running))
    }

    /// A replay is compared with the server's life so far, as its end is mostly waiting.
    pub fn stop(self, client: &Finished) -> Result<Run> {
        let seconds = self.0.elapsed().as_secs_f64();
        self.0.terminate()?;
        let whole = Finished { seconds, ..self.0.finish(LONGEST_RUN)? };
        Ok(Run { seconds: client.seconds, whole, outcome: Vec::new() })
    }
}

fn ask(port: u16, request: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(LONGEST_START))?;
    stream.write_all(request.as_bytes())?;
    stream.read_exact(&mut [0])
}
