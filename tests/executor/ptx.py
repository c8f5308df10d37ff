"""Parses a kernel's PTX into the instructions that warp.h runs."""

import ctypes
import os
import re

from . import build

# In the order of the enums in warp.h.
KINDS = (
    *("arithmetic", "branch", "exit", "barrier", "parameter", "load", "store", "atomic"),
    *("shuffle", "reduce", "vote", "load_matrix", "store_matrix"),
)
OPERATIONS = {
    "atomic": ("add", "max", "min", "or", "and", "xor", "exch"),
    "reduce": ("add", "max", "min", "or", "and", "xor"),
    "shuffle": ("bfly", "idx", "up", "down"),
    "vote": ("ballot", "any", "all"),
}
SPECIAL_REGISTERS = ("%tid.x", "%laneid", "%ctaid.x", "%nctaid.x")
UNWRITTEN = 0xDEADBEEFDEADBEEF


class Instruction(ctypes.Structure):
    """See `Instruction` in warp.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "target", "guard", "negated", "operation", "bytes")),
        *((name, ctypes.c_int64) for name in ("count", "shared", "signed", "transposed", "offset", "line")),
        ("operands", ctypes.c_int64 * 10),
    )


def load(name, ptx):
    """Hands a kernel to the mock, as the next module that it will be asked to load."""
    kernel = Kernel(ptx)
    code = (Instruction * len(kernel.code))(*kernel.code)
    registers = (ctypes.c_uint64 * len(kernel.initial_values))(*kernel.initial_values)
    lines = (ctypes.c_char_p * len(kernel.lines))(*(line.encode() for line in kernel.lines))
    build.libcuda().executor_load(
        name.encode(), code, len(code), registers, len(registers), lines, len(lines)
    )


class Kernel:
    """A constant becomes a register with that initial value, so every operand is a register's number."""

    def __init__(self, ptx):
        files = {
            number: os.path.basename(path) for number, path in re.findall(r'\.file\s+(\d+)\s+"(.+?)"', ptx)
        }
        header, body = ptx[ptx.index(".entry") : ptx.index("// -- End function")].split("{", 1)
        self.parameters = re.findall(r"\w+_param_\d+", header)
        self.registers = {name: number for number, name in enumerate(SPECIAL_REGISTERS)}
        self.initial_values = [0] * len(self.registers)
        self.lines = {"an unknown line": 0}
        self.code = []

        # An instruction's target is known only at the end: a label's place, or an opcode's function.
        labels, targets, line = {}, [], 0
        for text in (raw.split("//")[0].strip() for raw in body.splitlines()):
            if found := re.match(r"\.loc\s+(\d+) (\d+)", text):
                line = self.lines.setdefault(f"{files[found[1]]}:{found[2]}", len(self.lines))
            elif found := re.fullmatch(r"([$\w]+):", text):
                labels[found[1]] = len(self.code)
            else:
                for statement in (part.lstrip("{} \t") for part in text.split(";")):
                    # A warp's lanes run in step here, so bar.warp.sync has nothing to do.
                    if statement and not statement.startswith((".", "bar.warp.sync")):
                        targets.append(self._add(statement.strip(), line))
        places = labels | build.handlers(set(targets) - labels.keys() - {None})
        for instruction, target in zip(self.code, targets, strict=True):
            instruction.target = places.get(target, 0)

    def _add(self, statement, line):
        """Appends an instruction, and returns the name of its target."""
        negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", statement).groups()
        arguments = [part.strip() for part in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", rest)]
        try:
            kind, operands, fields = self._decode(opcode, arguments)
        except ValueError as error:
            raise NotImplementedError(
                f"The executor doesn't know `{statement}`. Add it to {__file__}."
            ) from error
        target = fields.pop("target", None)
        fields |= {"guard": self._register(guard) if guard else -1, "negated": bool(negated), "line": line}
        self.code.append(Instruction(KINDS.index(kind), operands=tuple(operands), **fields))
        return target

    def _decode(self, opcode, arguments):
        """An instruction's kind, its operands and its other fields."""
        name, *modifiers = opcode.split(".")
        if name == "bra":
            return "branch", [], {"target": arguments[0]}
        if name in ("ret", "exit"):
            return "exit", [], {}
        if name in ("bar", "barrier"):
            _require("sync" in modifiers and len(arguments) == 1)
            return "barrier", [], {}
        if name in ("ld", "st", "ldmatrix", "stmatrix", "atom", "red"):
            return self._decode_access(name, modifiers, arguments)
        vectors = [self._vector(argument) for argument in arguments]
        operands = [register for vector in vectors for register in vector]
        if kind := {"shfl": "shuffle", "redux": "reduce", "vote": "vote"}.get(name):
            _require(len(operands) == len(arguments))
            operation = OPERATIONS[kind].index(modifiers[1])
            return kind, operands, {"operation": operation, "signed": modifiers[-1] == "s32"}
        if name == "mov" and (count := max(map(len, vectors))) > 1:
            opcode = (
                f"{'pack' if len(vectors[1]) > 1 else 'unpack'}.{count}.{int(modifiers[-1][1:]) // count}"
            )
        return "arithmetic", operands, {"target": opcode}

    def _decode_access(self, name, modifiers, arguments):
        """The operands are the address, the values, and for an atomic the register for the old value."""
        type, (address,) = modifiers[-1], (argument for argument in arguments if argument.startswith("["))
        base, _, offset = address.strip("[]").replace(" ", "").partition("+")
        values = [self._vector(argument) for argument in arguments if argument != address]
        fields = {"bytes": int(re.sub(r"\D", "", type)) // 8, "signed": type[0] == "s"}
        fields |= {"offset": int(offset or "0", 0), "count": len(values[0])}
        space = {modifier.split("::")[0] for modifier in modifiers} & {"param", "global", "shared"}
        _require(space)
        if space == {"param"}:
            _require(name == "ld" and fields["count"] == 1)
            return "parameter", values[0], fields | {"operation": self.parameters.index(base)}
        fields |= {"shared": space == {"shared"}, "transposed": "trans" in modifiers}
        if name in ("atom", "red"):
            _require(type[0] in "usb" and type[1:].isdigit() and fields["count"] == 1)
            (operation,) = set(modifiers) & set(OPERATIONS["atomic"])
            old = values[0] if name == "atom" else self._vector("_")
            fields["operation"] = OPERATIONS["atomic"].index(operation)
            return "atomic", [self._register(base), *values[-1], *old], fields
        kind = {"ld": "load", "st": "store", "ldmatrix": "load_matrix", "stmatrix": "store_matrix"}[name]
        return kind, [self._register(base), *values[0]], fields

    def _vector(self, argument):
        """The registers of `a`, `{a, b}` or `a|b`."""
        return [self._register(part.strip()) for part in re.split("[,|]", argument.strip("{}"))]

    def _register(self, name):
        if name not in self.registers:
            if name == "global_smem":  # Shared memory starts at address 0.
                value = 0
            elif re.match(r"0[fd][0-9A-F]{8}", name):  # A float's bits.
                value = int(name[2:], 16)
            elif re.match(r"-?\d", name):
                value = int(name.rstrip("U"), 0)
            else:
                _require(re.fullmatch(r"%?[A-Za-z_]+\d*", name))
                value = UNWRITTEN
            self.registers[name] = len(self.initial_values)
            self.initial_values.append(value % 2**64)
        return self.registers[name]


def _require(condition):
    if not condition:
        raise ValueError("This form of the instruction is not implemented.")
