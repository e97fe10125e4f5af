#!/usr/bin/env python3
"""Loads a server under `record --last` and under plain `record`, and then plants a fault and replays the end."""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import tempfile
import time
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
    requests = 20_000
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
    disk: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)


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


def measure(hindsight: str, server: Redis | Apache, options: list[str], seconds: float, home: Path) -> Samples:
    port = free_port()
    command = [hindsight, "record", "-o", "rec", *options, "--", *preloading(hindsight, home)]
    samples, environment = Samples(), {**os.environ, "HINDSIGHT_LOG": "hindsight_vmm::recorder::snapshots=debug"}
    with open(home / "messages", "w") as log:
        words = command + server.command(home, port)
        recorder = subprocess.Popen(words, cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        connect(port).close()
        server.fill(port)
        end = time.monotonic() + seconds
        while (start := time.monotonic()) < end:
            server.load(port)
            samples.rates.append(server.requests / (time.monotonic() - start))
            samples.disk.append(disk_use(home / "rec"))
            status = Path(f"/proc/{recorder.pid}/status").read_text()
            samples.memory.append(int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024)
        with connect(port) as client:
            for request in server.fault:
                client.sendall(request)
                client.recv(4096)
    finally:
        recorder.send_signal(signal.SIGTERM)
        recorder.wait()
    return samples


def report_own_forks(hindsight: str, server: Redis | Apache, seconds: float, home: Path) -> None:
    """Times five native forks of a process that serves, between which the server is loaded for so long."""
    port = free_port()
    with open(home / "messages", "w") as log:
        words = preloading(hindsight, home) + server.command(home, port)
        process = subprocess.Popen(words, cwd=home, stdout=log, stderr=log, start_new_session=True)
    try:
        connect(port).close()
        server.fill(port)
        for _ in range(5):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                server.load(port)
            with connect(port) as client:
                client.sendall(server.fork)
                client.recv(4096)
        count = len(output("pgrep", "--session", process.pid).split())
    finally:
        process.terminate()
        process.wait()
    times = [float(it) for it in re.findall(r"fork=([\d.]+)", (home / server.errors).read_text())]
    print(f"its own fork: median {statistics.median(times):.1f} ms, longest {max(times):.1f} ms; processes: {count}")


def thirds(values: list[float]) -> str:
    return ", ".join(f"{max(values[len(values) * it // 3 : len(values) * (it + 1) // 3]):.0f}" for it in range(3))


def report_window(hindsight: str, samples: Samples, home: Path) -> None:
    units = {"s": 1e3, "ms": 1.0, "µs": 1e-3}
    found = re.findall(r"pause=([\d.]+)(\w+)", (home / "messages").read_text())
    pauses = [float(number) * units[unit] for number, unit in found]
    print(f"  most disk in each third: {thirds(samples.disk)} MiB; most memory: {thirds(samples.memory)} MiB")
    print(f"  {len(pauses)} snapshots; median pause {statistics.median(pauses):.1f} ms, longest {max(pauses):.1f} ms")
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
    parser.add_argument("--plain-minutes", type=float, default=2, help="before and after; it fills the disk fast")
    parser.add_argument("--last", default="60s")
    arguments = parser.parse_args()
    plain: tuple[list[str], float] = ([], arguments.plain_minutes)
    for name in arguments.servers:
        server: Redis | Apache = Redis() if name == "redis" else Apache()
        if arguments.plain_minutes:
            with scratch() as home:
                report_own_forks(arguments.hindsight, server, 6 * arguments.plain_minutes, Path(home))
        for options, minutes in (plain, (["--last", arguments.last], arguments.minutes), plain):
            if minutes:
                with scratch() as home:
                    samples = measure(arguments.hindsight, server, options, 60 * minutes, Path(home))
                    rate = statistics.harmonic_mean(samples.rates)
                    print(f"{name}, {' '.join(['record', *options])}: {rate:.0f} requests a second", flush=True)
                    if options:
                        report_window(arguments.hindsight, samples, Path(home))


if __name__ == "__main__":
    main()
