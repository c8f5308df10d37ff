"""Writes C for the PTX instructions that work on one thread's registers. R(0) is the result."""

FLOATS = ("f64", "f32", "f16", "bf16")
DIRECTED_ROUNDINGS = {"rz", "rm", "rp"}
TO_WHOLE_NUMBER = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "rint"}
COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    # Unsigned.
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    # True for a NaN too.
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}


def symbol(opcode):
    return "run_" + opcode.replace(".", "_")


def source(opcodes):
    lines = ['#include "arithmetic.h"']
    for opcode in opcodes:
        try:
            lines.append(f"HANDLER({symbol(opcode)}, {Opcode(opcode).statement()})")
        except KeyError:
            raise NotImplementedError(f"The executor doesn't know {opcode}. Add it to {__file__}.") from None
    return "\n".join(lines)


class Opcode:
    """Such as max.NaN.f32: a name, modifiers and a type. A method raises KeyError for what it lacks."""

    def __init__(self, text):
        self.text = text
        self.name, *self.modifiers, self.type = text.split(".")

    def statement(self):
        if self.name in ("pack", "unpack"):
            return self._pack()
        if self.name in ("mov", "cvta"):
            return "R(0) = R(1) & 1;" if self.type == "pred" else "R(0) = R(1);"
        if self.name == "selp":
            return "R(0) = R(3) & 1 ? R(1) : R(2);"
        self._refuse(DIRECTED_ROUNDINGS | {"cc", "relu"})
        if self.name == "setp":
            return self._compare()
        if self.name == "cvt":
            return self._convert()
        if self.type.endswith("x2"):
            return self._pairs()
        return self._float() if self.type in FLOATS else self._integer()

    def _refuse(self, modifiers):
        if modifiers & set(self.modifiers):
            raise KeyError(self.text)

    def _get(self, register, type=None):
        type = type or self.type
        value = f"get_{type}({register})" if type in FLOATS else f"(({type}){register})"
        return f"flush_subnormal({value})" if "ftz" in self.modifiers and type == "f32" else value

    def _put(self, value, type=None):
        type = type or self.type
        if type not in FLOATS:
            return f"R(0) = ({value}) & 1;" if type == "pred" else f"R(0) = ({type})({value});"
        if "ftz" in self.modifiers and type == "f32":
            value = f"flush_subnormal({value})"
        if "sat" in self.modifiers:
            value = f"fmin(fmax({value}, 0), 1)"
        return f"R(0) = put_{type}({value});"

    def _inputs(self):
        return (self._get(f"R({index})") for index in (1, 2, 3))

    def _pack(self):
        """pack.COUNT.BITS and unpack.COUNT.BITS are the parser's names for a mov with a vector."""
        count, bits = int(self.modifiers[0]), int(self.type)
        if self.name == "pack":
            return (
                "R(0) = " + " | ".join(f"(u64)(u{bits})R({i + 1}) << {bits * i}" for i in range(count)) + ";"
            )
        parts = (f"R({i}) = (u{bits})(whole >> {bits * i});" for i in range(count))
        return f"u64 whole = R({count}); " + " ".join(parts)

    def _compare(self):
        self._refuse({"and", "or", "xor"})
        test = COMPARISONS[self.modifiers[0]]

        def compare(result, a, b):
            type = self.type.removesuffix("x2")
            return f"{{ auto a = {self._get(a, type)}, b = {self._get(b, type)}; {result} = {test}; }}"

        if self.type.endswith("x2"):  # Two results.
            return compare("R(0)", "R(2)", "R(3)") + compare("R(1)", "(R(2) >> 16)", "(R(3) >> 16)")
        return compare("R(0)", "R(1)", "R(2)")

    def _pairs(self):
        """Two 16-bit values in each register: the same instruction, on each half."""
        half = Opcode(self.text.removesuffix("x2")).statement().replace("R(", "half(")
        return (
            "u64 both = 0; for (int shift = 0; shift < 32; shift += 16) {"
            "u64 values[4] = {0, R(1) >> shift, R(2) >> shift, R(3) >> shift};"
            "auto half = [&](int index) -> u64& { return values[index]; };"
            f"{half} both |= (values[0] & 0xffff) << shift; }} R(0) = both;"
        )

    def _convert(self):
        target, (value, second, _) = self.modifiers[-1], self._inputs()
        if target.endswith("x2"):
            put = f"put_{target.removesuffix('x2')}"
            return f"R(0) = {put}({value}) << 16 | {put}({second});"
        if rounding := TO_WHOLE_NUMBER.get(self.modifiers[0]):
            value = f"{rounding}({value})"
        if target in FLOATS:
            return self._put(value, target)
        if self.type not in FLOATS:
            self._refuse({"sat"})
            return self._put(value, target)
        # From a float to an integer, which saturates.
        bits, signed = int(target[1:]), target[0] == "s"
        least, limit = f"-0x1p{bits - 1}" if signed else "0", f"0x1p{bits - signed}"
        return f"double value = {value}; " + self._put(
            f"value != value ? {'1ull << 63' if bits == 64 else 0}"
            f" : value >= {limit} ? {2 ** (bits - signed) - 1}ull"
            f" : value <= {least} ? (u64)(s64){least} : (u64)({target})value",
            target,
        )

    def _float(self):
        a, b, c = self._inputs()
        if self.name == "rcp" and "approx" in self.modifiers and self.type == "f64":
            return f"R(0) = put_f64(1 / {a}) >> 32 << 32;"  # It gives only the upper word.
        suffix = "" if self.type == "f64" else "f"
        value = {
            "add": f"{a} + {b}",
            "sub": f"{a} - {b}",
            "mul": f"{a} * {b}",
            "div": f"{a} / {b}",
            "fma": f"fma{suffix}({a}, {b}, {c})",
            "neg": f"-{a}",
            "abs": f"fabs{suffix}({a})",
            "max": f"fmax{suffix}({a}, {b})",
            "min": f"fmin{suffix}({a}, {b})",
            "ex2": f"approximate_exp2({a})",
            "lg2": f"log2f({a})",
            "rcp": f"1 / {a}",
            "sqrt": f"sqrt{suffix}({a})",
            "copysign": f"copysign{suffix}({b}, {a})",
        }[self.name]
        return self._put(f"{a} != {a} || {b} != {b} ? NAN : {value}" if "NaN" in self.modifiers else value)

    def _integer(self):
        a, b, c = self._inputs()
        bits, signed = 1 if self.type == "pred" else int(self.type[1:]), self.type[0] == "s"
        self._refuse({"sat"})
        if self.name in ("mul", "mad"):
            addend = " + R(3)" if self.name == "mad" else ""
            if "wide" in self.modifiers:
                return self._put(f"(u64)(s64){a} * (u64)(s64){b}{addend}", f"{self.type[0]}{2 * bits}")
            if "hi" in self.modifiers:
                return self._put(f"(({'' if signed else 'unsigned'} __int128){a} * {b} >> {bits}){addend}")
            return self._put(f"(u64){a} * (u64){b}{addend}")
        if self.name == "bfe":
            field = "int start = R(2) & 255, size = R(3) & 255;"
            field += f"if (start + size > {bits}) size = {bits} - start;"
            at_top = f"({'s64' if signed else 'u64'})((u64){a} << (64 - start - size))"
            return field + self._put(f"size <= 0 ? 0 : {at_top} >> (64 - size)")
        if self.name == "bfi":
            field = "int start = R(3) & 255, size = R(4) & 255;"
            mask = "u64 mask = (size >= 64 ? ~0ull : (1ull << size) - 1) << start;"
            return field + mask + self._put(f"({b} & ~mask) | ((u64){a} << start & mask)")
        if self.name == "shf":
            shift = f"({c} & 31)" if "wrap" in self.modifiers else f"({c} > 32 ? 32 : {c})"
            both = f"((u64){b} << 32 | {a})"
            return self._put(f"{both} << {shift} >> 32" if "l" in self.modifiers else f"{both} >> {shift}")
        if self.modifiers:
            raise KeyError(self.text)
        shift, too_far = "(u32)R(2)", f"(u32)R(2) >= {bits}"
        return self._put(
            {
                "add": f"(u64){a} + (u64){b}",
                "sub": f"(u64){a} - (u64){b}",
                "and": f"{a} & {b}",
                "or": f"{a} | {b}",
                "xor": f"{a} ^ {b}",
                "not": f"~{a}",
                "neg": f"-(u64){a}",
                "abs": f"{a} < 0 ? -(u64){a} : {a}",
                "max": f"{a} > {b} ? {a} : {b}",
                "min": f"{a} < {b} ? {a} : {b}",
                "div": f"{b} ? {a} / {b} : -1",
                "rem": f"{b} ? {a} % {b} : -1",
                "shl": f"{too_far} ? 0 : (u64){a} << {shift}",
                "shr": f"{too_far} ? {f'{a} >> {bits - 1}' if signed else 0} : {a} >> {shift}",
                "prmt": f"permute_bytes({a}, {b}, {c})",
                "lop3": f"lookup_bits({a}, {b}, {c}, R(4))",
                "popc": f"__builtin_popcountll({a})",
                "clz": f"{a} ? __builtin_clzll({a}) - {64 - bits} : {bits}",
            }[self.name]
        )
