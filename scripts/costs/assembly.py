"""What a compiled kernel's machine code shows: its registers, its spills and its loops over the logits."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """One thread's trip round a loop that loads logits. Both sides of every branch count."""

    function: str  # The one that has the loop in its source. Each inlined copy is a loop of its own.
    instructions: int
    load_bits: list[int]  # The width of each load of logits.
    store_bits: list[int]  # The width of each store to global memory.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Code:
    kernel: str
    registers: int
    spilled_bytes: int  # A thread's stack, or on AMD its scratch memory.
    loops: list[Loop]


class _Instruction(NamedTuple):
    text: str
    source: tuple[str, int]  # The file's name and the line.
    labels: list[str]


def read(compiled: Any) -> Code:
    if "cubin" in compiled.asm:
        usage, listing = _disassemble(compiled.asm["cubin"])
        found = re.search(r"REG:(?P<registers>\d+) STACK:(?P<spilled>\d+)", usage)
    else:
        listing = compiled.asm["amdgcn"]
        found = re.search(r"; TotalNumVgprs: (?P<registers>\d+)\s+; ScratchSize: (?P<spilled>\d+)", listing)
    if found is None:
        raise ValueError(f"This version of Triton doesn't list the registers of the kernel {compiled.name}.")
    return Code(
        kernel=compiled.name,
        registers=int(found["registers"]),
        spilled_bytes=int(found["spilled"]),
        loops=list(_loops(list(_parse(listing)))),
    )


def _disassemble(cubin: bytes) -> list[str]:
    from triton import knobs

    tools = [[knobs.nvidia.cuobjdump.path, "-res-usage"], [knobs.nvidia.nvdisasm.path, "-c", "-g"]]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return [
            subprocess.check_output([*tool, file.name], text=True, stderr=subprocess.PIPE) for tool in tools
        ]


def _parse(listing: str) -> Iterator[_Instruction]:
    """Of NVIDIA's or AMD's assembly."""
    source, labels = ("", 0), []
    for line in listing.splitlines():
        if found := re.search(r'## File ".*?(\w+\.py)", line (\d+)', line) or re.search(
            r"\.loc\s.*?(\w+\.py):(\d+)", line
        ):
            source = found[1], int(found[2])
        elif found := re.match(r"(\.L\w+):", line):
            labels.append(found[1])
        elif found := re.match(r"\s+/\*\w+\*/\s+(.*);", line) or re.match(r"\t([a-z]+_[^;]*)", line):
            yield _Instruction(found[1], source, labels)
            labels = []


def _loops(code: list[_Instruction]) -> Iterator[Loop]:
    """The innermost loops that load logits: each pass over a row, but not the loop over radix rounds."""
    from nemo_logprobs.kernels.triton import tiles

    origin = set()
    for loader in (tiles.load_raw, tiles.load_pairs):  # Every load of a tile comes from these.
        lines, first = inspect.getsourcelines(loader.fn)
        # Triton 3.9 numbers a load up to four lines late: one for each word that it fills first.
        origin |= {("tiles.py", first + i) for i in range(len(lines) + 4)}
    loads = {i for i, each in enumerate(code) if each.source in origin and _bits(each.text, "LDG|load")}
    places = {label: i for i, each in enumerate(code) for label in each.labels}
    jumps = ((re.search(r"(?:BRA|branch).*(\.L\w+)", each.text), i) for i, each in enumerate(code))
    ends = {places[jump[1]]: i for jump, i in jumps if jump}  # The last jump to each place.
    taken: set[int] = set()
    for body in sorted((range(start, end + 1) for start, end in ends.items()), key=len):
        exits = any(code[i].text.strip() in ("EXIT", "s_endpgm") for i in body)  # A jump back, but no loop.
        inside = loads.intersection(body)
        load_bits = [_bits(code[i].text, "LDG|load") for i in sorted(inside)]
        if not exits and sum(load_bits) >= 128 and not inside & taken:  # Any tile has that many bits.
            taken |= inside
            file, line = code[body[-1]].source
            yield Loop(
                function=_function_at(Path(tiles.__file__).with_name(file or "none"), line),
                instructions=len(body),
                load_bits=load_bits,
                store_bits=[bits for i in body if (bits := _bits(code[i].text, "STG|store"))],
            )


def _function_at(path: Path, line: int) -> str:
    nodes = ast.parse(path.read_text()).body if path.exists() else []
    earlier = [node.name for node in nodes if isinstance(node, ast.FunctionDef) and node.lineno <= line]
    return earlier[-1] if earlier else "unknown"


def _bits(instruction: str, names: str) -> int:
    """The width of an access to global memory by one of these names, or 0 for any other instruction."""
    found = re.search(rf"\b(?:global_|buffer_|flat_)?(?:{names})([._]\S+)", instruction)
    if found is None:
        return 0
    widths = {"128|x4": 128, "x3": 96, "64|x2": 64, "[US]16|short": 16, "[US]8|byte": 8}
    return next((bits for mark, bits in widths.items() if re.search(mark, found[1])), 32)
