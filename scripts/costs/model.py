"""A model of what the Triton backend costs on one GPU, counted from its kernels. Nothing here is timed."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Iterator

import torch
from targets import Verdict, judge
from torch import Tensor

from nemo_logprobs import token_logprobs
from nemo_logprobs.bench import inputs, recorded
from nemo_logprobs.bench.records import SETTINGS, Case

from . import assembly
from .compiled import compiling_for, in_new_process
from .counted import Counts, counting

TARGET = "sm_90"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """What to count. The interpreter is slow, so it gets a few rows."""

    rows: int
    out_of: int
    vocab_size: int | None
    dtypes: list[str]
    settings: dict[str, list[str]]  # For each kind of logits.
    logits_cache: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """Forward plus backward of `token_logprobs` on a sample of rows."""

    case: Case
    setting: str
    kernels: dict[str, Counts]  # With check=False.
    checked_launches: int  # With check=True.
    passes: dict[str, int]  # The bytes of logits that each function of the kernels loads, with check=False.

    def total(self, field: str) -> int:
        return sum(getattr(counts, field) for counts in self.kernels.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class HotLoop:
    dtype: str
    setting: str
    kernel: str
    function: str  # If it is compiled once for each of several options, then each copy is listed.
    registers: int
    instructions_per_logit: float
    misaligned: bool  # It runs only where a row of the gradient is aligned otherwise than its logits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    triton: str
    target: str
    sampled_from: int  # The rows are evenly spaced among this many.
    costs: list[Cost]
    loops: list[HotLoop]
    unavailable: dict[str, str]


def build(sample: Sample) -> Model:
    costs, unavailable = in_new_process(_count, sample, interpret=True)
    return Model(
        triton=importlib.metadata.version("triton"),
        target=TARGET,
        sampled_from=sample.out_of,
        costs=costs,
        loops=in_new_process(_hot_loops, costs, interpret=False),
        unavailable=unavailable,
    )


def evaluate(model: Model) -> Iterator[Verdict]:
    for cost in model.costs:
        case = cost.case
        loops = [loop for loop in model.loops if (loop.dtype, loop.setting) == (case.dtype, cost.setting)]
        run = (loop for loop in loops if loop.function in cost.passes and not loop.misaligned)
        longest = max((loop.instructions_per_logit for loop in run), default=None)
        most_bytes = None if cost.setting == "no-filter" else {"real": 2.5, "randn": 8}.get(case.logits)
        limits = [
            ("bytes / shard", cost.total("bytes") / case.shard_bytes, most_bytes),
            ("instructions per logit", longest, 25),
            ("launches, check=False", cost.total("launches"), 4),
            ("launches, check=True", cost.checked_launches, 30),
        ]
        targets = [(name, value, "<=", bound) for name, value, bound in limits if bound]
        yield from judge(case, cost.setting, targets)


def _call(logits: Tensor, targets: Tensor, setting: str, check: bool) -> None:
    leaf, upstream = logits.detach().requires_grad_(), torch.empty(len(logits))
    upstream.numpy().fill(1)  # Through NumPy, so that it isn't counted as a launch.
    out = token_logprobs(leaf, targets, SETTINGS[setting], check=check, backend="triton")
    torch.autograd.grad(out.logprobs, leaf, upstream)


def _draw(sample: Sample, kind: str) -> tuple[Tensor, Tensor]:
    count, rows, device = sample.rows, sample.out_of, torch.device("cpu")
    if kind != "real":  # These rows are independent, so any will do.
        vocab_size = sample.vocab_size or inputs.VOCAB_SIZES[kind]
        chunks = list(inputs.generate(kind, min(count, rows), vocab_size, device))
        return torch.cat([chunk[0] for chunk in chunks]), torch.cat([chunk[1] for chunk in chunks])
    logits, targets = recorded.logits_and_targets(rows, sample.logits_cache)
    count = min(count, len(logits))
    picks = (2 * torch.arange(count) + 1) * len(logits) // (2 * count)
    return logits[picks], targets[picks]


def _count(sample: Sample) -> tuple[list[Cost], dict[str, str]]:
    costs, unavailable = [], {}
    for kind, settings in sample.settings.items():
        try:
            whole, targets = _draw(sample, kind)
        except (ImportError, OSError) as error:
            unavailable[f"{kind} logits"] = str(error)
            continue
        for dtype in sample.dtypes:
            logits = whole.to(getattr(torch, dtype))
            rows, width = logits.shape
            case = Case(logits=kind, dtype=dtype, rows=rows, vocab_size=width, shard_bytes=logits.nbytes)
            costs += [_cost(case, setting, logits, targets) for setting in settings]
    return costs, unavailable


def _cost(case: Case, setting: str, logits: Tensor, targets: Tensor) -> Cost:
    # Launches don't depend on the logits, so a small row serves for the checked call.
    small = logits[:1, :256], torch.zeros(1, dtype=torch.int64)
    token_logprobs(*small, backend="triton")  # The first checked call also runs the self-check.
    passes: dict[str, int] = {}
    with counting(logits, passes) as counts:
        _call(logits, targets, setting, check=False)
    with counting(logits) as checked:
        _call(*small, setting, check=True)
    launches = sum(each.launches for each in checked.values())
    return Cost(case=case, setting=setting, kernels={**counts}, checked_launches=launches, passes=passes)


def _hot_loops(costs: list[Cost]) -> list[HotLoop]:
    """For each dtype and setting, the loops of the functions that loaded any logits."""
    functions: dict[tuple[str, str], set[str]] = {}
    for cost in costs:
        functions.setdefault((cost.case.dtype, cost.setting), set()).update(cost.passes)
    loops, read = [], functools.cache(assembly.read)
    for (dtype, setting), run in functions.items():
        logits = torch.empty(2, 4096, dtype=getattr(torch, dtype))  # Every size runs the same code.
        with compiling_for(TARGET) as launches:
            _call(logits, torch.zeros(2, dtype=torch.int64), setting, check=False)
        for code in map(read, dict.fromkeys(launches)):
            loops += [
                HotLoop(
                    dtype=dtype,
                    setting=setting,
                    kernel=code.kernel,
                    function=loop.function,
                    registers=code.registers,
                    instructions_per_logit=loop.instructions * 8 * logits.itemsize / sum(loop.load_bits),
                    misaligned=code.kernel == "backward" and min(loop.store_bits, default=128) < 128,
                )
                for loop in sorted(code.loops, key=lambda loop: loop.function)
                if loop.function in run
            ]
    return loops
