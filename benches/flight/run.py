#!/usr/bin/env python3
"""Loads a server under `record --last`, in turns with one under plain `record`, and then plants a fault and replays the end."""

import argparse
import json
import math
import os
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
KEYS = 1_000_000


def output(*words: object) -> str:
    return subprocess.run([str(it) for it in words], check=True, capture_output=True, text=True).stdout


class Redis:
    """It has 1 GB of values, and the load overwrites them at random."""

    requests = 200_000
    fault = (b"ECHO OVERDRAW\r\n", b"ECHO AUDIT\r\n")
    fork, errors = b"ECHO FORK\r\n", "messages"

    def command(self, home: Path, port: int) -> list[str]:
        # The checker is the server under another name, in a package that starts no service.
        (home / "redis-server").symlink_to(shutil.which("redis-server") or shutil.which("redis-check-rdb") or "")
        options = f"--bind 127.0.0.1 --port {port}".split()
        return [str(home / "redis-server"), *options, "--save", ""]

    def fill(self, port: int) -> None:
        self.send(port, 3 * KEYS, "-P", "64")

    def load(self, port: int) -> None:
        self.send(port, self.requests)

    def send(self, port: int, count: int, *options: str) -> None:
        """Pages with equal values would be stored once."""
        command = ["set", "key:__rand_int__", "__rand_int__".ljust(1000, "x")]
        output("redis-benchmark", "-p", port, "-r", KEYS, "-n", count, "-q", *options, *command)


class Apache:
    requests = 10_000
    fault = (b"HEAD /OVERDRAW HTTP/1.1\r\nHost: a\r\n\r\n", b"HEAD /AUDIT HTTP/1.0\r\n\r\n")
    fork, errors = b"HEAD /FORK HTTP/1.0\r\n\r\n", "httpd.log"

    def command(self, home: Path, port: int) -> list[str]:
        programs, name, modules = (output("apxs", "-q", it).strip() for it in ("SBINDIR", "TARGET", "LIBEXECDIR"))
        (home / "www").mkdir()
        (home / "www/index.html").write_text("<h1>It works</h1>\n")
        settings = (HERE.parent / "overhead/programs/httpd.conf").read_text()
        (home / "httpd.conf").write_text(settings.replace(":port", str(port)).replace(":modules", modules))
        return [f"{programs}/{name}", "-DFOREGROUND", "-d", str(home), "-f", "httpd.conf"]

    def fill(self, port: int) -> None:
        self.load(port)

    def load(self, port: int) -> None:
        summary = output("ab", "-q", "-c", 16, "-n", self.requests, f"http://127.0.0.1:{port}/index.html")
        assert re.search(r"Failed requests: +0\n", summary) and "Non-2xx" not in summary, summary


@dataclass
class Samples:
    rates: list[float] = field(default_factory=list)
    plain_rates: list[float] = field(default_factory=list)
    disk: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    forks: list[float] = field(default_factory=list)
    processes: int = 0


def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def connect(port: int) -> socket.socket:
    deadline = time.monotonic() + 30
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, "the server does not start"
            time.sleep(0.1)


def disk_use(recording: Path) -> float:
    """Files come and go meanwhile, which du complains of."""
    return int(subprocess.run(["du", "-sk", recording], capture_output=True, text=True).stdout.split()[0]) / 1024


def preloading(hindsight: str, home: Path) -> list[str]:
    """The words before a command that is to have the fault. Apache's children give up root's rights."""
    os.chmod(home, 0o711)
    output("cc", "-g", "-O2", "-shared", "-fPIC", output(hindsight, "cflags").strip(), HERE / "fault.c", "-o", home / "f.so")
    return ["env", f"LD_PRELOAD={home}/f.so"]


@contextmanager
def serving(hindsight: str, server: Redis | Apache, wrapper: list[str], home: Path) -> Iterator[tuple[int, int]]:
    """Starts the server after the words of `wrapper`, and fills it. Gives the pid and the port."""
    port, environment = free_port(), {**os.environ, "HINDSIGHT_LOG": "hindsight_vmm::recorder::snapshots=debug"}
    with open(home / "messages", "w") as log:
        words = wrapper + preloading(hindsight, home) + server.command(home, port)
        process = subprocess.Popen(words, cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        connect(port).close()
        server.fill(port)
        yield process.pid, port
    finally:
        process.terminate()
        process.wait()


def ask(port: int, *requests: bytes) -> None:
    with connect(port) as client:
        for request in requests:
            client.sendall(request)
            client.recv(4096)


def rate(server: Redis | Apache, port: int) -> float:
    start = time.monotonic()
    server.load(port)
    return server.requests / (time.monotonic() - start)


def pauses(home: Path) -> list[list[float]]:
    """Those of each snapshot so far, in ms."""
    units = {"s": 1e3, "ms": 1.0, "µs": 1e-3, "ns": 1e-6}
    lists = re.findall(r"pauses=\[(.*)\]", (home / "messages").read_text())
    return [[float(it) * units[unit] for it, unit in re.findall(r"([\d.]+)(\w+)", text)] for text in lists]


def fork_under_load(server: Redis | Apache, port: int) -> None:
    """A snapshot competes with the load for cores, so the fork that it is compared with must too."""
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.load, port)
        time.sleep(0.1)
        ask(port, server.fork)
        load.result()


def measure(hindsight: str, server: Redis | Apache, last: int, seconds: float, home: Path) -> Samples:
    """Between two snapshots a server under plain `record` has a turn, and a native one forks."""
    samples, record = Samples(), [hindsight, "record", "-o", "rec"]
    with (
        scratch() as native,
        scratch() as other,
        serving(hindsight, server, [], Path(native)) as (native_pid, native_port),
        serving(hindsight, server, [*record, "--"], Path(other)) as (_, plain_port),
        serving(hindsight, server, [*record, "--last", f"{last}s", "--"], home) as (pid, port),
    ):
        snapshots, plain_due = 0, math.inf
        while sum(server.requests / it for it in samples.rates) < seconds:
            samples.rates.append(rate(server, port))
            samples.disk.append(disk_use(home / "rec"))
            status = Path(f"/proc/{pid}/status").read_text()
            samples.memory.append(int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024)
            if len(pauses(home)) > snapshots:
                snapshots, plain_due = len(pauses(home)), time.monotonic() + last / 4
            elif time.monotonic() > plain_due:
                samples.plain_rates.append(rate(server, plain_port))
                fork_under_load(server, native_port)
                plain_due = math.inf
        samples.forks = [float(it) for it in re.findall(r"fork=([\d.]+)", Path(native, server.errors).read_text())]
        samples.processes = len(output("pgrep", "--session", native_pid).split())
        ask(port, *server.fault)
    return samples


def compare(hindsight: str, server: Redis | Apache, last: int, starts: int) -> None:
    """Rounds differ by a fifth, and so do servers. So new ones take equal turns, in alternating order."""
    record, server.requests = [hindsight, "record", "-o", "rec"], server.requests // 2
    rates: list[list[float]] = [[], []]
    for _ in range(starts):
        with (
            scratch() as home,
            scratch() as other,
            serving(hindsight, server, [*record, "--"], Path(other)) as (_, plain_port),
            serving(hindsight, server, [*record, "--last", f"{last}s", "--"], Path(home)) as (_, port),
        ):
            for side in [0, 1, 1, 0] * 6:
                rates[side].append(rate(server, [port, plain_port][side]))
    report_rates(*rates)


def report_rates(*rates: list[float]) -> None:
    own, plain = (statistics.harmonic_mean(it) for it in rates)
    print(f"  {own:.0f} requests a second, and {plain:.0f} under plain record")


def thirds(values: list[float]) -> str:
    return ", ".join(f"{max(values[len(values) * it // 3 : len(values) * (it + 1) // 3]):.0f}" for it in range(3))


def spread(times: list[float]) -> str:
    return f"median {statistics.median(times):.2f} ms, longest {max(times):.2f} ms"


def report_window(hindsight: str, samples: Samples, home: Path) -> None:
    times = pauses(home)
    report_rates(samples.rates, samples.plain_rates)
    print(f"  most disk in each third: {thirds(samples.disk)} MiB; most memory: {thirds(samples.memory)} MiB")
    print(f"  the longest pause of each of {len(times)} snapshots: {spread([max(it) for it in times])}")
    print(f"  all the pauses of each together: {spread([sum(it) for it in times])}")
    print(f"  a native fork of one of its {samples.processes} processes: {spread(samples.forks)}")
    start = time.monotonic()
    subprocess.run([hindsight, "replay", home / "rec", "--report", home / "report.json"], capture_output=True)
    report = json.loads((home / "report.json").read_text())
    assert report["result"] == "failed", report
    blame = report["failures"][0]["blame"][0]
    assert blame["confirmed"] and blame["backtrace"][0]["function"] == "overdraw", blame
    print(f"  the fault is replayed and blamed in {time.monotonic() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hindsight", type=os.path.abspath)
    parser.add_argument("--servers", nargs="+", choices=["redis", "apache"], default=["redis", "apache"])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--last", type=int, default=60, help="in seconds")
    parser.add_argument("--compare", type=int, metavar="STARTS", help="only compare throughput, more exactly")
    arguments = parser.parse_args()
    for name in arguments.servers:
        print(name)
        server: Redis | Apache = Redis() if name == "redis" else Apache()
        if arguments.compare:
            compare(arguments.hindsight, server, arguments.last, arguments.compare)
            continue
        with scratch() as home:
            samples = measure(arguments.hindsight, server, arguments.last, 60 * arguments.minutes, Path(home))
            report_window(arguments.hindsight, samples, Path(home))


if __name__ == "__main__":
    main()
