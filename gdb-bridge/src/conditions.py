# Compiles the conditions that have floating point, which gdb would evaluate itself at every hit.
#
# gdb still evaluates a condition wherever ours is not false, so whatever is not understood is left to it. It
# compiles the integer parts and the addresses. translator/src/condition/mod.rs describes the result.
#
# They are sent whenever a command runs the program, and hold until the next stop that the user sees.

import re
import struct
from functools import lru_cache
from itertools import islice
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

import gdb

NAMES = """float add sub mul div_signed div_unsigned rem_signed rem_unsigned lsh rsh_signed rsh_unsigned - - log_not
bit_and bit_or bit_xor bit_not equal less_signed less_unsigned ext ref8 ref16 ref32 ref64 - - - - - if_goto goto
const8 const16 const32 const64 reg end dup pop zero_ext swap - - - - - - pick rot""".split()
OPERAND_SIZES = dict(ext=1, zero_ext=1, pick=1, const8=1, const16=2, const32=4, const64=8, reg=2, goto=2, if_goto=2)
EVALUATION = "breakpoint condition-evaluation"
JUMPS = ("goto", "if_goto")
XMM = range(40, 56)
SIZES = {"float": 4, "f32": 4, "float32": 4, "double": 8, "f64": 8, "float64": 8}
# From the loosest to the tightest.
LEVELS = [["||"], ["&&"], ["==", "!="], ["<", ">", "<=", ">="], ["+", "-"], ["*", "/"]]
# A floating constant.
LITERAL = r"0[xX][\w.]*[pP][-+]?\w+|(?:\d[\d_]*(?:\.[\d_]*|(?=[eEf]))|\.\d+)(?:[eE][-+]?\d+)?\w*"
TOKEN = re.compile(LITERAL + r"|[\w$]+|->|::|<<|>>|[<>=!]=|&&|\|\||\S")
# Other languages have other literals and operators.
SOURCE = re.compile(r"(?:^|/)([\w+-]+|[\w.+-]+\.(?:c|cc|cpp|cxx|c\+\+|C|h|hh|hpp|hxx|inl|ipp|tcc|rs|go))\Z")

# An instruction's name and operand. That of a jump counts instructions from the next one. After `float` only `reg` has one.
Code = List[Tuple[str, Optional[int]]]


class Value(NamedTuple):
    code: Code
    # "signed", "unsigned", "bool", or the size of a floating type, which is held as a double.
    kind: object


class Unsupported(Exception):
    pass


def on_doubles(name: str) -> Code:
    return [("float", None), (name, None)]


def size_of(name: str, operand: Optional[int]) -> int:
    return 1 if operand is None else 1 + OPERAND_SIZES[name]


def assemble(code: Code) -> bytes:
    offsets, result = [0], b""
    for name, operand in code:
        offsets.append(offsets[-1] + size_of(name, operand))
    for index, (name, operand) in enumerate(code):
        result += bytes([1 + NAMES.index(name)])
        if operand is not None:
            size = OPERAND_SIZES[name]
            operand = offsets[index + 1 + operand] if name in JUMPS else operand % 256**size
            result += operand.to_bytes(size, "big")
    return result + bytes([1 + NAMES.index("end")])


def as_double(value: Value) -> Code:
    if value.kind in (4, 8):
        return value.code
    return value.code + on_doubles("ext" if value.kind == "signed" else "zero_ext")


def converted(value: Value, size: int) -> Code:
    return as_double(value) + (on_doubles("const32") if size == 4 and value.kind != 4 else [])


def truth(value: Value) -> Code:
    if value.kind in (4, 8):
        return value.code + [("const8", 0)] + on_doubles("equal") + [("log_not", None)]
    return value.code + [("log_not", None), ("log_not", None)]


def binary(operator: str, left: Value, right: Value) -> Value:
    negate: Code = [("log_not", None)]
    if operator in ("||", "&&"):
        rest = truth(right)
        test = [("dup", None)] + (negate if operator == "&&" else []) + [("if_goto", len(rest) + 1), ("pop", None)]
        return Value(truth(left) + test + rest, "bool")
    sizes = [size for size in (4, 8) if size in (left.kind, right.kind)]
    if not sizes:
        raise Unsupported
    both = converted(left, sizes[-1]) + converted(right, sizes[-1])
    if operator in ("+", "-", "*", "/"):
        name = {"+": "add", "-": "sub", "*": "mul", "/": "div_signed"}[operator]
        return Value(converted(Value(both + on_doubles(name), 8), sizes[-1]), sizes[-1])
    if operator in ("==", "!="):
        return Value(both + on_doubles("equal") + (negate if operator == "!=" else []), "bool")
    if operator[0] == ">":
        both += [("swap", None)]
    if len(operator) == 1:
        return Value(both + on_doubles("less_signed"), "bool")
    both += [("pick", 1), ("pick", 1)] + on_doubles("equal") + [("rot", None)]
    return Value(both + on_doubles("less_signed") + [("bit_or", None)], "bool")


def outermost(tokens: List[str]) -> List[int]:
    """The places of the tokens that are in no brackets. Of a pair of those, only the first counts."""
    depth, places = 0, []
    for index, token in enumerate(tokens):
        if depth == 0:
            places.append(index)
        depth += (token in ("(", "[")) - (token in (")", "]"))
    return places


def ends_operand(token: str) -> bool:
    return re.search(r"[\w)\]]\.?$", token) is not None


class Compiler:
    def __init__(self, address: int, locations: List[str]) -> None:
        """gdb takes no address for a scope, so one of the locations must stand for it."""
        self.address = address
        for self.location in locations:
            try:
                self.ask("maint agent-eval", "1")
                return
            except (Unsupported, gdb.error):
                pass
        raise Unsupported

    def ask(self, command: str, text: str, in_c: bool = False) -> str:
        # An error that left gdb.execute would put the command that is running the program into the background.
        catching = "%sthread apply %d -q -c" % ("with language c -- " if in_c else "", gdb.selected_thread().num)
        listings = gdb.execute("%s %s -at %s, %s" % (catching, command, self.location, text), to_string=True)
        if "Scope: " not in listings:
            raise gdb.error(listings)
        for listing in listings.split("Scope: ")[1:]:
            if int(listing.split()[0], 16) == self.address:
                return listing
        raise Unsupported

    def by_gdb(self, text: str, in_c: bool = False) -> Code:
        rows = re.findall(r"(?m)^ *(\d+)  (\w+) ?(-?\d+)?$", self.ask("maint agent-eval", text, in_c))
        places = [int(row[0]) for row in rows]
        code: Code = []
        for index, (_, name, digits) in enumerate(rows[:-1]):
            operand = int(digits) if digits else None
            # gdb would take the bits of a double in a register for an integer.
            if name not in NAMES or name == "reg" and int(digits) >= XMM.start:
                raise gdb.error("not an integer")
            code.append((name, places.index(int(digits)) - index - 1 if name in JUMPS else operand))
        if not code:
            raise Unsupported
        return code

    def expression(self, tokens: List[str]) -> Value:
        text = " ".join(tokens)
        # gdb would cut the fraction off a constant.
        if not any(it in SIZES or re.fullmatch(LITERAL, it) for it in tokens):
            try:
                is_signed = self.by_gdb("(%s) < 0" % text)[-1] in (("less_signed", None), ("const8", 1))
                return Value(self.by_gdb(text), "signed" if is_signed else "unsigned")
            except gdb.error:
                pass
        places = outermost(tokens)
        if any(re.fullmatch(r"[%&|^?=,@~'\"]|<<|>>|as", tokens[it]) for it in places):
            raise Unsupported
        is_cast = tokens[:1] + tokens[2:3] == ["(", ")"] and tokens[1] in ("float", "double")
        infix = [it for it in places if it > 0 and ends_operand(tokens[it - 1]) and not (is_cast and it == 3)]
        for level in LEVELS:
            for at in reversed(infix):
                if tokens[at] in level:
                    return binary(tokens[at], self.expression(tokens[:at]), self.expression(tokens[at + 1 :]))
        if is_cast:
            return Value(converted(self.expression(tokens[3:]), SIZES[tokens[1]]), SIZES[tokens[1]])
        if places == [0] and tokens[0] == "(":
            return self.expression(tokens[1:-1])
        if tokens[:1] in (["-"], ["!"]):
            inner = self.expression(tokens[1:])
            if tokens[0] == "-" and inner.kind in (4, 8):
                return Value(inner.code + [("const64", 1 << 63), ("bit_xor", None)], inner.kind)
            if tokens[0] == "!" and inner.kind == "bool":
                return Value(inner.code + [("log_not", None)], "bool")
            raise Unsupported
        return self.literal(text) if re.fullmatch(LITERAL, text) else self.variable(text)

    def literal(self, text: str) -> Value:
        value = gdb.parse_and_eval(text)
        if value.type.code != gdb.TYPE_CODE_FLT or value.type.sizeof not in (4, 8):
            raise Unsupported
        return Value([("const64", struct.unpack("Q", struct.pack("d", float(value)))[0])], value.type.sizeof)

    def variable(self, text: str) -> Value:
        symbol = gdb.lookup_symbol(text, gdb.block_for_pc(self.address))[0] if text.isidentifier() else None
        if symbol is not None and symbol.type is not None:
            name = symbol.type.strip_typedefs().unqualified().name
        else:
            # Only this error tells the type that an expression has in another scope.
            try:
                self.ask("maint agent-eval", text, in_c=True)
                raise Unsupported
            except gdb.error as error:
                name = "".join(re.findall(r"Unsupported type code `(\w+)'", str(error)))
        if name not in SIZES:
            raise Unsupported
        size = SIZES[name]
        try:
            code = self.by_gdb("&(%s)" % text, in_c=True) + [("ref%d" % (8 * size), None)]
        except gdb.error:
            code = [("float", None), ("reg", self.vector_register(text))]
        return Value(code + (on_doubles("ref32") if size == 4 else []), size)

    def vector_register(self, text: str) -> int:
        """A variable is in a register if that is all that a tracepoint would collect for it."""
        found = re.search(r"Reg mask:([ 0-9a-f]*)\n *0  end", self.ask("maint agent", text))
        mask = int.from_bytes(bytes.fromhex(found.group(1)), "little") if found else 0
        numbers = [number for number in range(XMM.stop) if mask >> number & 1]
        if len(numbers) != 1 or numbers[0] not in XMM:
            raise Unsupported
        return numbers[0] - XMM.start


def symbol_type(name: str, address: int) -> Optional[gdb.Type]:
    try:
        block = gdb.block_for_pc(address)
        if block is None:
            symbol = gdb.lookup_global_symbol(name) or gdb.lookup_static_symbol(name)
        else:
            symbol = gdb.lookup_symbol(name, block)[0] or gdb.lookup_symbol(name, block, gdb.SYMBOL_STRUCT_DOMAIN)[0]
        return symbol.type if symbol else None
    except (gdb.error, RuntimeError):
        return None


def macro_tokens(tokens: List[str], address: int) -> List[str]:
    """Those of all the macros that the tokens lead to."""
    try:
        bodies = dict(re.findall(r"(?m)^(?:#define |-D)(\w+)(.*)", gdb.execute("info macros *%d" % address, False, True)))
    except gdb.error:
        return []
    found = list(tokens)
    for token in found:
        found += TOKEN.findall(bodies.pop(token, ""))
    return found[len(tokens) :]


def has_mixed_shift(tokens: List[str], address: int) -> bool:
    """In bytecode a shift converts its left side to the type of its right, which does no harm if that is an int."""

    def is_int(token: str = "", after: str = ")") -> bool:
        found = symbol_type(token, address)
        is_narrow = found is not None and (found.sizeof < 4 or str(found.strip_typedefs().unqualified()) == "int")
        return (token.isdigit() or is_narrow) and after not in "+ - * / % [ ( . -> :: as".split()

    return any(it in ("<<", ">>") and not is_int(*tokens[at + 1 : at + 3]) for at, it in enumerate(tokens))


def may_load_wide(tokens: List[str], address: int) -> bool:
    """Whether the names lead to an integer of more than 8 bytes. gdb aborts if it compiles a load of one."""
    names = set(tokens + re.findall(r"[\w:]+", "".join(tokens)) + ["this"])
    found = [symbol_type(it, address) for it in names if re.match(r"[^\W\d]", it)]
    types = [it for it in found if it is not None]
    seen: Set[str] = set()
    # In Go a pointer can point to its own type.
    for it in (it.strip_typedefs() for it in islice(types, 10000)):
        if it.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_ENUM) and it.sizeof > 8:
            return True
        if it.code in (gdb.TYPE_CODE_PTR, gdb.TYPE_CODE_ARRAY, gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
            types.append(it.target())
        elif it.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION) and it.name not in seen:
            seen.update([it.name] if it.name else [])
            # Rust's tuples have fields such as __0.
            used = [f for f in it.fields() if f.is_base_class or f.name in names or re.fullmatch(r"(__\d+)?", f.name or "")]
            types += [field.type for field in used if field.type is not None]
    return any(re.fullmatch(r"__u?int128(_t)?|[iu]128", it) for it in tokens)


class Flaws(NamedTuple):
    """What gdb's bytecode would get wrong in a condition."""

    # It makes an integer of a floating constant. Ours does not.
    fraction: bool
    # Ours is built from gdb's, and so would be wrong too.
    other: bool
    aborts: bool


@lru_cache(maxsize=None)
def flaws_of(condition: str, address: int) -> Flaws:
    tokens = TOKEN.findall(condition)
    hidden = macro_tokens(tokens, address)
    own, in_macro = (any(re.fullmatch(LITERAL, it) for it in some) for some in (tokens, hidden))
    aborts = may_load_wide(tokens + hidden, address)
    return Flaws(own, aborts or in_macro or has_mixed_shift(tokens + hidden, address), aborts)


compiled: Dict[Tuple[int, str], Optional[Code]] = {}


def compile_at(address: int, owner: gdb.Breakpoint) -> Optional[Code]:
    key = (address, owner.condition or "")
    if owner.condition and key not in compiled:
        compiled[key], place = None, gdb.find_pc_line(address)
        source = SOURCE.search(place.symtab.filename) if place.symtab else None
        if source and not flaws_of(owner.condition, address).other:
            own = (owner.location or "").replace("-qualified ", "")
            locations = ["%s:%d" % (source.group(1), place.line), "%s:%s" % (source.group(1), own), own]
            try:
                compiled[key] = truth(Compiler(address, locations).expression(TOKEN.findall(owner.condition)))
            except (Unsupported, gdb.error, RuntimeError, ValueError):
                pass
    return compiled.get(key)


def tell(packet: str) -> bool:
    """Fails while there is no connection, or while the program really runs."""
    try:
        gdb.execute("maint packet " + packet, to_string=True)
        return True
    except gdb.error:
        return False


# What Hindsight was last told.
has_flaws = False
# How conditions were evaluated, while gdb is kept from compiling them.
evaluation: Optional[str] = None


def places_of(breakpoint: gdb.Breakpoint) -> List[int]:
    """None for a watchpoint, whose condition is never compiled."""
    if breakpoint.location is None:
        return []
    # gdb has these from version 13 on.
    if hasattr(breakpoint, "locations"):
        return [it.address for it in breakpoint.locations if it.address is not None]
    try:
        return [it.pc or 0 for it in gdb.decode_line(breakpoint.location)[1] or []]
    except gdb.error:
        return [0]


def tell_of_flaws() -> None:
    """None of gdb's bytecode may be used while some is wrong."""
    global has_flaws, evaluation
    flaws = [flaws_of(it.condition, at) for it in gdb.breakpoints() if it.condition for at in places_of(it)]
    found, aborts = any(map(any, flaws)), any(it.aborts for it in flaws)
    if found != has_flaws and tell("QHindsightFlaws:%d" % found):
        has_flaws = found
    if aborts != (evaluation is not None):
        mode, evaluation = evaluation or "host", None if evaluation else str(gdb.parameter(EVALUATION))
        gdb.execute("set %s %s" % (EVALUATION, mode), to_string=True)


def conditional_places() -> Dict[int, List[gdb.Breakpoint]]:
    """All the breakpoints at each address where one has a condition."""
    owners: Dict[int, List[gdb.Breakpoint]] = {}
    for it in gdb.breakpoints():
        # gdb has these from version 13 on.
        for place in getattr(it, "locations", []) if it.enabled else []:
            if place.enabled and place.address is not None:
                owners.setdefault(place.address, []).append(it)
    return {address: some for address, some in owners.items() if any(it.condition for it in some)}


# The numbers and conditions from which those that Hindsight last got were compiled.
sent: Dict[int, List[Tuple[int, Optional[str]]]] = {}
is_running = False


def send_conditions(is_new_command: bool) -> None:
    global sent
    places = conditional_places()
    now = {address: [(it.number, it.condition) for it in some] for address, some in places.items()}
    if now == sent and not (now and is_new_command) or gdb.selected_thread() is None:
        return
    # Only this shows all that are at an address, such as a dprintf or the end of a watchpoint's scope.
    listed = gdb.execute("maint info breakpoints", to_string=True)
    items = []
    for address, breakpoints in places.items():
        codes = [compile_at(address, it) for it in breakpoints]
        numbers = re.findall(r"(?m)^(-?\d+)\b.* 0x%016x " % address, listed)
        if set(map(int, numbers)) - {it.number for it in breakpoints}:
            items.append("%x;" % address)
        elif all(codes) and (has_flaws or any(("float", None) in code for code in codes if code)):
            expressions = [assemble(code) for code in codes if code]
            items.append("%x;" % address + "".join("X%x,%s" % (len(it), it.hex()) for it in expressions))
    if tell("QHindsightConditions:" + ":".join(items)):
        sent = now


def on_resume(_event: object) -> None:
    """gdb says so before it has the program run."""
    global is_running
    is_running = True
    send_conditions(True)


def on_change(_event: object) -> None:
    """While a command runs, a breakpoint can get its place in a library that has just been loaded."""
    tell_of_flaws()
    if is_running:
        send_conditions(False)


def on_stop(_event: object) -> None:
    global is_running
    is_running = False
    tell_of_flaws()


class Continue(gdb.Command):
    """Part of continue. It tells Hindsight that gdb will set no breakpoints of its own."""

    def invoke(self, _argument: str, _from_tty: bool) -> None:
        thread = gdb.selected_thread()
        if thread is not None and not thread.is_running() and conditional_places():
            tell("QHindsightContinue")


Continue("hindsight-conditions", gdb.COMMAND_BREAKPOINTS)
gdb.events.new_objfile.connect(lambda _event: compiled.clear())
gdb.events.new_objfile.connect(lambda _event: flaws_of.cache_clear())
gdb.events.breakpoint_created.connect(on_change)
gdb.events.breakpoint_modified.connect(on_change)
gdb.events.cont.connect(on_resume)
gdb.events.stop.connect(on_stop)
