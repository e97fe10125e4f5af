"""Adds numbers to a set on the primary that one Sentinel names, and after the faults looks for each acknowledged one."""

import os
import socket
import sys
import time
from typing import Any, BinaryIO


def reply(stream: BinaryIO) -> Any:
    line = stream.readline().decode()
    kind, text = line[:1], line[1:-2]
    if kind == "*":
        return [reply(stream) for _ in range(int(text))]
    if kind == "$":
        return stream.read(int(text) + 2)[:-2].decode()
    if kind not in ("+", ":"):
        raise OSError(line)
    return text


def ask(host: str, port: int, *commands: str) -> Any:
    """Gives the reply to the last, or None if any fails."""
    try:
        with socket.create_connection((host, port), 1) as connection, connection.makefile("rb") as stream:
            connection.sendall("".join(f"{it}\r\n" for it in commands).encode())
            return [reply(stream) for _ in commands][-1]
    except OSError:
        return None


def primary(sentinel: str) -> str:
    return (ask(sentinel, 26379, "SENTINEL get-master-addr-by-name main") or ["10.0.0.2"])[0]


if os.environ.get("HINDSIGHT_NODE") != "checker":
    sys.exit("this runs only in a simulation: see explore.sh")
start, acknowledged, number = time.monotonic(), set(), 0
time.sleep(3)
while time.monotonic() < start + 15:
    number += 1
    if sys.argv[1] == "wait":
        is_safe = ask(primary("a"), 6379, f"SADD numbers {number}", "WAIT 2 500") == "2"
    else:
        is_safe = ask(primary("a"), 6379, f"SADD numbers {number}") == "1"
    if is_safe:
        acknowledged.add(str(number))
    time.sleep(0.3)
for _ in range(60):
    time.sleep(2)
    named = {primary(it) for it in "abc"}
    if len(named) == 1 and (members := ask(named.pop(), 6379, "SMEMBERS numbers")) is not None:
        lost = acknowledged - set(members)
        sys.exit(f"{len(lost)} of {len(acknowledged)} acknowledged writes are lost" if lost else 0)
sys.exit("the Sentinels have not agreed on a primary that answers")
