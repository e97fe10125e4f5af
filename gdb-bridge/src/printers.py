# Loads this machine's pretty-printers, each when the program turns out to need it.
#
# A recording may come from a stranger. It decides which language's printers are wanted, and for Python
# which version, but never a path. Nothing is looked for in the working directory either.

import contextlib
import io
import os
import re
import sys
import types
from typing import Any, Callable, List, Set

import gdb

RUST_TYPE = re.compile(r"&|alloc::|core::|std::(collections|ffi|path)::")
CXX_TYPE = re.compile(r"std::|__gnu_cxx::")
PYTHON_FILE = re.compile(r"(?:lib)?python([0-9]\.[0-9]{1,2})[a-z]*(\.so.*)?$")

tried: Set[object] = set()
# Rust's printers fail on some types of C, so they are shown only Rust's.
rust = types.SimpleNamespace(pretty_printers=[])


def installed(program: str) -> List[str]:
    """The real paths of the programs of that name on PATH."""
    paths = [os.path.join(directory, program) for directory in os.get_exec_path()]
    return [os.path.realpath(it) for it in paths if os.path.isabs(it) and os.access(it, os.X_OK)]


def prefixes(program: str) -> List[str]:
    return [os.path.dirname(os.path.dirname(path)) for path in installed(program)]


def matches(patterns: List[str]) -> List[str]:
    import glob

    return [path for it in patterns if os.path.isabs(it) for path in sorted(glob.glob(it))[::-1]]


def run_first(patterns: List[str]) -> None:
    """Runs the first of the scripts that works. Go's would announce itself."""
    for path in matches(patterns):
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            with open(path, "rb") as script:
                exec(compile(script.read(), path, "exec"), {"__name__": "__main__", "__file__": path})
            return


def load_cxx() -> None:
    homes = [it + "/share/gcc*/python/libstdcxx" for it in prefixes("g++") + ["/usr"]]
    sys.path.extend(os.path.dirname(home) for home in matches(homes)[:1])
    from libstdcxx.v6 import register_libstdcxx_printers  # type: ignore[import-not-found]

    register_libstdcxx_printers(None)


def load_rust() -> None:
    import subprocess

    # rustup goes by the name that it is run under, and by files in the working directory.
    sysroot = subprocess.check_output(
        ["rustc", "--print", "sysroot"],
        executable=installed("rustc")[0],
        cwd="/",
        env=dict(os.environ, RUSTUP_AUTO_INSTALL="0"),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=10,
    )
    sys.path.append(matches([os.fsdecode(sysroot).strip() + "/lib/rustlib/etc"])[0])
    import gdb_lookup  # type: ignore[import-not-found]

    gdb_lookup.register_printers(rust)


def load_python(version: str) -> None:
    name = "python" + version
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    patterns = [path + "-gdb.py" for path in installed(name)]
    for root in ["/usr/share/gdb/auto-load/usr", "/usr/lib/debug/usr"]:
        patterns += ["%s/bin/%s-gdb.py" % (root, name), "%s/lib*/lib%s.so*-gdb.py" % (root, name)]
    run_first(patterns + ["%s/versions/*/bin/%s-gdb.py" % (pyenv, name)])


def load_go() -> None:
    roots = [it for it in [os.environ.get("GOROOT")] if it] + prefixes("go")
    run_first([root + "/src/runtime/runtime-gdb.py" for root in roots])


def once(load: Callable[..., None], *arguments: str) -> bool:
    """Says whether this was the first try. Printers that are missing or broken are done without."""
    if (load, arguments) in tried:
        return False
    tried.add((load, arguments))
    with contextlib.suppress(Exception):
        load(*arguments)
    return True


def on_file(event: Any) -> None:
    with contextlib.suppress(Exception):
        name = os.path.basename(event.new_objfile.username)
        python = PYTHON_FILE.match(name)
        if python:
            once(load_python, python.group(1))
        elif name.startswith("libstdc++.so"):
            once(load_cxx)
        elif ".so" not in name and event.new_objfile.lookup_global_symbol("runtime.main"):
            # Go's printers belong to one file, and go with it at an exec.
            load_go()


class OnValue:
    """Sees the values that no printer takes. A static library has no file to be known by."""

    name, enabled, subprinters = "hindsight", True, None

    def __call__(self, value: gdb.Value) -> Any:
        kind = value.type.strip_typedefs()
        if kind.code == gdb.TYPE_CODE_REF:
            kind = kind.target().strip_typedefs()
        tag = kind.tag or ""
        if RUST_TYPE.match(tag):
            once(load_rust)
            return rust.pretty_printers[0](value) if rust.pretty_printers else None
        return gdb.default_visualizer(value) if CXX_TYPE.match(tag) and once(load_cxx) else None


gdb.events.new_objfile.connect(on_file)
gdb.pretty_printers.append(OnValue())
