# Keeps the user's breakpoints through a program that lacks their functions.
#
# gdb disables a breakpoint that it cannot set again after an exec. Here the program that has it may well
# come back, so it is enabled again for each new program.

from typing import List, Optional, Tuple

import gdb

# The breakpoints that were enabled when the replay began to move, with their hit counts. None while it
# stands still, which is when the user can disable one.
moving: Optional[List[Tuple[gdb.Breakpoint, int]]] = None
# Those that gdb has disabled.
lost: List[gdb.Breakpoint] = []


def note_losses() -> None:
    """One that was hit, and still has a place, is disabled by `enable once`."""
    for it, hits in moving or []:
        if it.is_valid() and not it.enabled and (it.pending or it.hit_count == hits):
            lost.append(it)


def on_resume(_event: object) -> None:
    global moving
    if moving is None:
        own = [it for it in gdb.breakpoints() if it.type == gdb.BP_BREAKPOINT]
        moving = [(it, it.hit_count) for it in own if it.enabled]


def on_file(event: "gdb.NewObjFileEvent") -> None:
    """gdb sets breakpoints again just after it has read a new program."""
    file = event.new_objfile
    if moving is not None and file.progspace and file.filename == file.progspace.filename:
        note_losses()
        while lost:
            it = lost.pop()
            if it.is_valid():
                it.enabled = True
                moving.append((it, it.hit_count))


def on_stop(_event: object = None) -> None:
    global moving
    note_losses()
    moving = None


def on_change(changed: gdb.Breakpoint) -> None:
    if moving is None:
        lost[:] = [it for it in lost if it is not changed]


gdb.events.cont.connect(on_resume)
gdb.events.new_objfile.connect(on_file)
gdb.events.breakpoint_modified.connect(on_change)
gdb.events.stop.connect(on_stop)
gdb.events.inferior_call.connect(on_stop)
gdb.events.before_prompt.connect(on_stop)
