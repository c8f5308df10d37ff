"""The cost model as text for a person, and as JSON for a program."""

from __future__ import annotations

import dataclasses

from targets import verdict_table

from nemo_logprobs.bench.report import document, table

from .counted import Counts
from .model import Cost, Model, evaluate

FORMAT_VERSION = 1

LABEL = "A cost model, not a measurement: the Triton kernels were counted, and nothing ran on a GPU."

LEGEND = """\
Each table is forward plus backward on one rank, with check=False, as Triton's interpreter ran it.
logits    bytes of logits loaded, in shards. Caches are not modelled: a second load counts again
other     other bytes loaded: the block maxima, the lists of blocks, and each row's state
stored    bytes stored, the gradient among them; bytes is the sum of these three
atomics   atomic additions per logit, to a row's bins; operands is their size, which bytes leaves out
torch     torch's own operations, each taken as one launch"""


def as_json(model: Model) -> str:
    return document(
        format_version=FORMAT_VERSION, label=LABEL, cost_model=model, targets=list(evaluate(model))
    )


def as_text(model: Model) -> str:
    sections = [LABEL, *(_counts(each, model) for each in model.costs)]
    if model.costs:
        sections += [LEGEND, _loops(model), verdict_table(evaluate(model))]
    return "\n\n".join([*sections, *(f"No {name}: {why}" for name, why in model.unavailable.items())])


def _counts(found: Cost, model: Model) -> str:
    case = found.case
    total = Counts(*(found.total(field.name) for field in dataclasses.fields(Counts)))
    rows = [["kernel", "launches", "logits", "other", "stored", "bytes", "atomics", "operands"]]
    for name, counts in {**found.kernels, "total": total}.items():
        sizes = counts.logit_bytes_loaded, counts.other_bytes_loaded, counts.bytes_stored, counts.bytes
        shares = [size / case.shard_bytes for size in sizes]
        shares += [counts.atomics / (case.rows * case.vocab_size), counts.atomic_bytes / case.shard_bytes]
        rows.append([name, str(counts.launches), *(f"{share:.3f}" for share in shares)])
    title = f"{case.logits} logits, {case.dtype}, {found.setting}: {case.rows:,} x {case.vocab_size:,}"
    if case.logits == "real":
        title += f", evenly spaced among the recording's rows, up to {model.sampled_from:,}"
    passes = ", ".join(f"{name} {size / case.shard_bytes:.3f}" for name, size in found.passes.items())
    return f"{title}\n{table(rows, left=1)}\nlogits loaded, by function: {passes}"


def _loops(model: Model) -> str:
    rows = [["dtype", "setting", "kernel", "function", "registers", "instructions per logit"]]
    for loop in model.loops:
        name = f"{loop.function}, misaligned" if loop.misaligned else loop.function
        figures = str(loop.registers), f"{loop.instructions_per_logit:.1f}"
        rows.append([loop.dtype, loop.setting, loop.kernel, name, *figures])
    return (
        f"The loops of those functions, in the {model.target} code of Triton {model.triton}. Some have a "
        "copy for each option,\nand the longest is judged. A misaligned one runs only for logits "
        f"whose gradient is aligned otherwise.\n{table(rows, left=4)}"
    )
