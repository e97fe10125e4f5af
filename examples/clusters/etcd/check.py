"""Writes a key through one member of etcd, and looks for all acknowledged keys through the next."""

import base64
import http.client
import json
import os
import sys
import time
from typing import Any


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def ask(member: str, verb: str, request: dict[str, object]) -> Any:
    """Gives None if there is no answer."""
    try:
        connection = http.client.HTTPConnection(member, 2379, timeout=1)
        connection.request("POST", f"/v3/kv/{verb}", json.dumps(request))
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


if os.environ.get("HINDSIGHT_NODE") != "checker":
    sys.exit("this runs only in a simulation: see explore.sh")
everything = {"key": encoded("a"), "range_end": encoded("z"), "serializable": sys.argv[1] == "serializable"}
acknowledged = set()
time.sleep(3)
for turn in range(20):
    writer, reader, key = "abc"[turn % 3], "bca"[turn % 3], encoded(f"key{turn}")
    if ask(writer, "put", {"key": key, "value": key}):
        acknowledged.add(key)
    time.sleep(0.3)
    answer = ask(reader, "range", everything)
    if answer and acknowledged - {it["key"] for it in answer.get("kvs", [])}:
        sys.exit(f"in turn {turn}, {reader} lacks a write that was acknowledged")
