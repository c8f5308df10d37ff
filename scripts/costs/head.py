"""The cost model of the fused head: for each schedule, its products, its launches and its kernels' bytes.

Triton's interpreter is slow, so the head is small. All but the launches are given in units that scale.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from nemo_logprobs import KeptSets, Sampling, linear_token_logprobs
from nemo_logprobs.bench.report import document, table

from .compiled import in_new_process
from .counted import TORCH, counting
from .report import FORMAT_VERSION, LABEL

ROWS, VOCAB, HIDDEN, KEPT = 8, 512, 512, 16
TWO_CHUNKS = {"max_scratch_bytes": ROWS // 2 * VOCAB * 2}
SPARSE_KERNELS = ("dot_rows", "sum_groups", "sum_segments")

SCHEDULES: dict[str, dict[str, Any]] = {
    "keep the logits": {},
    "recompute, 2 chunks": TWO_CHUNKS,
    "frozen, 2 chunks": TWO_CHUNKS,
    "sampled": {"sample_grad_below": 1 / KEPT},
    "top-k": {"sampling": Sampling(top_k=KEPT, keep_top_k_ties=False)},
    "replayed": {"kept": KeptSets.from_lists([range(KEPT)] * ROWS)},
}

LEGEND = f"""\
Forward plus backward with check=False, on {ROWS} rows of bfloat16 and a weight of {VOCAB} x {HIDDEN}.
products  dense matrix products, each of rows x hidden size x vocabulary
kernels   launches of our kernels; torch is its own operations, each taken as one launch
dense     bytes that our kernels over logits load and store, in units of the logits' size
sparse    bytes that the sparse products load for each of a row's {KEPT} tokens, in rows of the weight"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadCost:
    schedule: str
    products: float
    kernel_launches: int
    torch_launches: int
    dense_bytes: float
    sparse_bytes: float


def build() -> list[HeadCost]:
    return in_new_process(_count_all, interpret=True)


def as_json(costs: list[HeadCost]) -> str:
    return document(format_version=FORMAT_VERSION, label=LABEL, head_cost_model=costs, targets=[])


def as_text(costs: list[HeadCost]) -> str:
    rows = [["schedule", "products", "kernels", "torch", "dense", "sparse"]]
    for cost in costs:
        launches = str(cost.kernel_launches), str(cost.torch_launches)
        rows.append(
            [
                cost.schedule,
                f"{cost.products:g}",
                *launches,
                f"{cost.dense_bytes:.2f}",
                f"{cost.sparse_bytes:.2f}",
            ]
        )
    return "\n\n".join([LABEL, table(rows, left=1), LEGEND])


def _count_all() -> list[HeadCost]:
    return [_count(name, options) for name, options in SCHEDULES.items()]


def _count(name: str, options: dict[str, Any]) -> HeadCost:
    torch.manual_seed(0)
    hidden = torch.randn(ROWS, HIDDEN).bfloat16().requires_grad_()
    weight = (torch.randn(VOCAB, HIDDEN) / HIDDEN**0.5).bfloat16().requires_grad_("frozen" not in name)
    targets, upstream = torch.arange(ROWS), torch.ones(ROWS)
    with FlopCounterMode(display=False) as flops, counting(weight) as counts:
        out = linear_token_logprobs(hidden, weight, targets, check=False, backend="triton", **options)
        out.logprobs.backward(upstream)

    ours = {kernel: each for kernel, each in counts.items() if kernel != TORCH}
    sparse = [ours.pop(kernel) for kernel in SPARSE_KERNELS if kernel in ours]
    loaded = sum(each.logit_bytes_loaded + each.other_bytes_loaded for each in sparse)
    return HeadCost(
        schedule=name,
        products=flops.get_total_flops() / (2 * ROWS * VOCAB * HIDDEN),
        kernel_launches=sum(each.launches for each in (*ours.values(), *sparse)),
        torch_launches=counts[TORCH].launches,
        dense_bytes=sum(each.bytes for each in ours.values()) / (ROWS * VOCAB * 2),
        sparse_bytes=loaded / (ROWS * KEPT * HIDDEN * 2),
    )
