//! VMware's table: Apache under `ab`, with the detectors of `examples/apache-apr`.

use anyhow::{Context, Result, ensure};

use crate::bench::{Bench, NATIVE, Place, checkout};
use crate::child::run;
use crate::results::{Figure, Table};
use crate::samples::{Samples, median};

const REQUESTS: u32 = 10_000;
const LOG_BYTES_TARGET: f64 = 200.0;
const SITES_TARGET: f64 = 1.02;
const CHECKS_TARGET: f64 = 1.5;

/// As `serve.sh` names it.
type Detector = &'static str;

const NONE: Detector = "none";
const GUARDS: Detector = "guards";
const INLINE: Detector = "inline";
const VIRTUAL: Detector = "vassert";

#[derive(Default)]
struct Served {
    seconds: f64,
    /// Known only for a recording.
    log_bytes: f64,
    /// Known only for a recording with the virtual detector.
    replay_seconds: f64,
}

type Runs = Samples<(Place, Detector), Served>;

pub fn measure(bench: &Bench) -> Result<()> {
    let runs = serve_all(bench)?;
    for (detector, name) in
        [(NONE, "no detector"), (INLINE, "inline detector"), (VIRTUAL, "virtual detector")]
    {
        for place in bench.places() {
            let time = median(&seconds(&runs, place, detector));
            bench.results.add(Figure::new(Table::Vmware, name, place, time, " s"))?;
        }
    }
    let inline = seconds(&runs, NATIVE, INLINE);
    for &platform in &bench.platforms {
        let recorded = seconds(&runs, platform, VIRTUAL);
        let replayed = runs.pick((platform, VIRTUAL), |served| served.replay_seconds);
        for (name, times, target) in [
            ("virtual detector recorded, against inline natively", recorded, 1.0),
            ("replay with all checks, against inline natively", replayed, CHECKS_TARGET),
        ] {
            let figure = Figure::ratio(Table::Assertions, name, platform, &times, &inline);
            bench.results.add(figure.at_most(target))?;
        }
        let log = median(&runs.pick((platform, NONE), |served| served.log_bytes));
        let each = log / f64::from(bench.size(REQUESTS));
        let figure = Figure::new(Table::Footprint, "Apache's log, a request", platform, each, " B");
        bench.results.add(figure.at_most(LOG_BYTES_TARGET))?;
    }
    for place in bench.places() {
        let [with, without] = [VIRTUAL, GUARDS].map(|detector| seconds(&runs, place, detector));
        let name = "VAssert sites, against guards only";
        let figure = Figure::ratio(Table::Assertions, name, place, &with, &without);
        bench.results.add(figure.at_most(SITES_TARGET))?;
    }
    Ok(())
}

fn seconds(runs: &Runs, place: Place, detector: Detector) -> Vec<f64> {
    runs.pick((place, detector), |served| served.seconds)
}

/// Serves with each detector in each place, and replays the recordings of the virtual one.
fn serve_all(bench: &Bench) -> Result<Runs> {
    let build = format!("BUILD={}", bench.path("apache").display());
    run(bench.command("make")?.arg("-C").arg(checkout("examples/apache-apr")).arg(build))?;
    let with_detectors = |place| [NONE, INLINE, GUARDS, VIRTUAL].map(|detector| (place, detector));
    let sides = Vec::from_iter(bench.places().into_iter().flat_map(with_detectors));
    bench.take_turns(&sides, |(place, detector)| {
        let mut served = Served { seconds: serve(bench, place, detector)?, ..Served::default() };
        if place != NATIVE {
            served.log_bytes = bench.info()?["log_bytes"].as_f64().context("no log size")?;
        }
        if place != NATIVE && detector == VIRTUAL {
            let (replay, evaluated) = bench.replay(place, &[])?;
            let requests = u64::from(bench.size(REQUESTS));
            ensure!(evaluated > requests, "only {evaluated} checks were evaluated");
            served.replay_seconds = replay.seconds;
        }
        Ok(served)
    })
}

/// The time that `ab` reports. The script fails if any request does.
fn serve(bench: &Bench, place: Place, detector: Detector) -> Result<f64> {
    let mut script = bench.command(checkout("examples/apache-apr/serve.sh"))?;
    script.args(["-b", "apache", "-c", "1", "-n", &bench.size(REQUESTS).to_string(), detector]);
    let output = String::from_utf8(run(script.args(bench.wrapper(place)?))?.stdout)?;
    let (mut requests, mut seconds) = (0, 0.0);
    for line in output.lines() {
        if let ["ab:", count, "x", _, "in", time, "seconds"] = Vec::from_iter(line.split(' '))[..] {
            requests += count.parse::<u32>()?;
            seconds += time.parse::<f64>()?;
        }
    }
    ensure!(requests == bench.size(REQUESTS), "requests are missing: {output}");
    Ok(seconds)
}
