# The command `origin`. It finds where a value is, and Hindsight follows it back from there.

import re

import gdb

# In the processor's order.
REGISTERS = ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi"]
REGISTERS += ["r%d" % number for number in range(8, 16)]


def in_register(name: str, size: int) -> str:
    if re.fullmatch(r"[xyz]mm\d+", name):
        return "vector %s %d" % (name[3:], size)
    whole = re.sub(r"^(r\d+)[dwl]$", r"\1", re.sub(r"^e", "r", name))
    if whole not in REGISTERS:
        raise gdb.GdbError("origin cannot follow $" + name)
    return "register %d" % REGISTERS.index(whole)


def storage(expression: str) -> str:
    value = gdb.parse_and_eval(expression)
    if value.is_optimized_out:
        raise gdb.GdbError("that value is optimized out here")
    size = value.type.strip_typedefs().sizeof
    if value.address is not None:
        return "memory %d %d" % (int(value.address), size)
    if re.fullmatch(r"\$[a-z]\w+", expression):
        return in_register(expression[1:], size)
    # Only this error tells which register holds a variable.
    try:
        gdb.parse_and_eval("&(%s)" % expression)
    except gdb.error as error:
        named = re.search(r"in register \$(\w+)", str(error))
        if named:
            return in_register(named.group(1), size)
    raise gdb.GdbError("that value is computed and is kept nowhere; ask for what it is made of")


class Origin(gdb.Command):
    """Follow a value backward, through registers, copies and memory, to where it was made.
    Usage: origin EXPRESSION"""

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        if not argument.strip():
            raise gdb.GdbError("origin needs an expression")
        try:
            place = storage(argument.strip())
        except gdb.error as error:
            raise gdb.GdbError(str(error)) from None
        thread, level = gdb.selected_thread(), 0
        frame = gdb.selected_frame().newer()
        while frame is not None:
            frame, level = frame.newer(), level + 1
        gdb.execute("monitor plan origin %d %s" % (thread.ptid[1] or thread.ptid[2], place))
        gdb.execute("hindsight-travel")
        thread.switch()
        gdb.execute("select-frame level %d" % level)


Origin("origin", gdb.COMMAND_DATA, gdb.COMPLETE_EXPRESSION)
