# Keeps the user's hooks. gdb has one of each, so defining Hindsight's replaces those of a gdbinit.

import re
from typing import Dict

import gdb


def hooks() -> Dict[str, str]:
    """The body of each hook, by name."""
    listed = gdb.execute("show user", to_string=True)
    parts = re.split(r'(?m)^User command "(.*)":\n', listed)
    commands = zip(parts[1::2], parts[2::2])
    return {name: body for name, body in commands if re.search(r"(^| )hook(post)?-", name)}


def merge() -> None:
    """Hindsight's part runs next to the command, so that it cannot be skipped or undone."""
    for name, ours in hooks().items():
        theirs = own.get(name, ours)
        if theirs != ours:
            body = ours + theirs if "hookpost-" in name else theirs + ours
            confirms = gdb.parameter("confirm")
            gdb.execute("set confirm off")
            try:
                gdb.execute("define %s\n%send" % (name, body))
            finally:
                gdb.execute("set confirm " + ("on" if confirms else "off"))


own = hooks()
