//! Workloads that are a server under its usual load generator. No request may fail.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::bench::{Bench, Job, NATIVE, Place};
use crate::child::{find, run, run_within};
use crate::server::{Server, free_port};
use crate::workload::{Run, Workload};
use crate::{cores, inputs};

const REDIS_REQUESTS_EACH: u32 = 30_000;
const NGINX_REQUESTS: u32 = 12_000;
const APACHE_REQUESTS: u32 = 6_000;
const WEB_CLIENTS: &str = "16";

pub fn redis(bench: &Bench) -> Result<Workload<'_>> {
    // The checker is the server under another name, in a package that starts no service.
    let program = find("redis-server").or_else(|| find("redis-check-rdb"));
    symlink(program.context("redis is not installed")?, bench.path("redis-server"))?;
    let requests = bench.size(REDIS_REQUESTS_EACH).to_string();
    Ok(Workload::new(move |place, deadline| {
        let port = free_port()?;
        inputs::write_program(bench, "redis.conf", &[("port", &port.to_string())])?;
        let job = Job::new(&["./redis-server", "redis.conf"]);
        let server = Server::start(bench, place, &job, port, "PING\r\n")?;

        let address = ["-h", "127.0.0.1", "-p", &port.to_string()];
        let load = ["-q", "-t", "set,get", "-n", &requests];
        let client =
            run_within(bench.command("redis-benchmark")?.args(address).args(load), deadline)?;
        let counts = run(bench.command("redis-cli")?.args(address).args(["info", "commandstats"]))?;
        let counts = String::from_utf8(counts.stdout)?;
        for command in ["set", "get"] {
            let all = format!("cmdstat_{command}:calls={requests},");
            let is_served = |line: &str| {
                line.starts_with(&all) && line.contains("rejected_calls=0,failed_calls=0")
            };
            ensure!(counts.lines().any(is_served), "some requests failed: {counts}");
        }
        server.stop(&client)
    }))
}

pub fn nginx(bench: &Bench) -> Result<Workload<'_>> {
    let site = write_site(bench)?;
    Ok(Workload::new(move |place, deadline| {
        let (port, workers) = (free_port()?, cores::available()?.to_string());
        let values = [("port", &*port.to_string()), ("workers", &workers)];
        inputs::write_program(bench, "nginx.conf", &values)?;
        let job = Job::new(&["nginx", "-p", &site, "-c", "nginx.conf"]);
        serve_page(bench, place, &job, port, bench.size(NGINX_REQUESTS), deadline)
    }))
}

pub fn apache(bench: &Bench) -> Result<Workload<'_>> {
    let setting = |name| -> Result<String> {
        let value = bench.run(NATIVE, &Job::new(&["apxs", "-q", name]))?.stdout;
        Ok(String::from_utf8(value)?.trim().to_owned())
    };
    let program = format!("{}/{}", setting("SBINDIR")?, setting("TARGET")?);
    let (modules, site) = (setting("LIBEXECDIR")?, write_site(bench)?);
    Ok(Workload::new(move |place, deadline| {
        let port = free_port()?;
        let values = [("port", &*port.to_string()), ("modules", &modules)];
        inputs::write_program(bench, "httpd.conf", &values)?;
        let job = Job::new(&[&program, "-DFOREGROUND", "-d", &site, "-f", "httpd.conf"]);
        serve_page(bench, place, &job, port, bench.size(APACHE_REQUESTS), deadline)
    }))
}

/// Gives the servers' root. They may give up root's rights, so anyone can reach the page.
fn write_site(bench: &Bench) -> Result<String> {
    fs::create_dir_all(bench.path("www"))?;
    fs::write(bench.path("www/index.html"), "<h1>It works</h1>\n")?;
    for (name, mode) in [("", 0o711), ("www", 0o755), ("www/index.html", 0o644)] {
        fs::set_permissions(bench.path(name), Permissions::from_mode(mode))?;
    }
    inputs::word(&bench.path(""))
}

fn serve_page(
    bench: &Bench,
    place: Place,
    job: &Job,
    port: u16,
    requests: u32,
    deadline: Duration,
) -> Result<Run> {
    let server = Server::start(bench, place, job, port, "GET /index.html HTTP/1.0\r\n\r\n")?;
    let mut ab = bench.command("ab")?;
    ab.args(["-q", "-c", WEB_CLIENTS, "-n", &requests.to_string()]);
    let client = run_within(ab.arg(format!("http://127.0.0.1:{port}/index.html")), deadline)?;
    let summary = String::from_utf8_lossy(&client.stdout);
    let count =
        |name| summary.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    let counts = ["Complete requests:", "Failed requests:", "Non-2xx responses:"].map(count);
    ensure!(counts == [Some(requests), Some(0), None], "some requests failed: {summary}");
    server.stop(&client)
}
