"""Compare the fused head with `linear` and the unfused call, on each schedule. Usage: head_check.py DEVICE"""

import sys
import warnings
from typing import Any

import torch
from torch.nn.functional import linear

from nemo_logprobs import KeptSets, Sampling, linear_token_logprobs, token_logprobs

ROWS, VOCAB, HIDDEN = 24, 1000, 64
CHUNKS = {"max_scratch_bytes": 6 * VOCAB * 2}

# The options of both calls, the head's own, and the most that a gradient may be off by, relative to its norm.
EXACT, SAMPLED = 2**-7, 2**-4
SCHEDULES: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {
    "keep the logits": ({}, {}, EXACT),
    "slabs": ({}, CHUNKS, EXACT),
    "frozen": ({}, CHUNKS, EXACT),
    "float32 logits": ({}, CHUNKS | {"logits_dtype": torch.float32}, EXACT),
    "top-k": ({"sampling": Sampling(top_k=20)}, CHUNKS, EXACT),
    "top-p and a KL term": ({"sampling": Sampling(top_p=0.9), "unfiltered": True}, CHUNKS, EXACT),
    "replayed": ({"kept": KeptSets.from_lists([range(0, VOCAB, 50)] * ROWS)}, {}, EXACT),
    "sampled": ({}, {"sample_grad_below": 2**-9}, SAMPLED),
}


def relative_errors(name: str, device: str) -> list[float]:
    """Of the values and of each gradient. Every sum in the product is exact, so that no cutoff can move."""
    shared, own, _ = SCHEDULES[name]
    torch.manual_seed(0)
    hidden = torch.randint(-3, 4, (ROWS, HIDDEN), device=device).bfloat16().requires_grad_()
    weight = (torch.randint(-64, 65, (VOCAB, HIDDEN), device=device) / 128).bfloat16()
    leaves = [hidden] if name == "frozen" else [hidden, weight.requires_grad_()]
    targets, advantages = torch.arange(ROWS, device=device), torch.arange(ROWS, device=device) % 3 - 1.0

    logits = linear(*(each.to(own.get("logits_dtype")) for each in (hidden, weight)))
    found = []
    for out in (
        linear_token_logprobs(hidden, weight, targets, backend="triton", **shared, **own),
        token_logprobs(logits, targets, backend="torch", **shared),
    ):
        loss = out.logprobs if out.unfiltered_logprobs is None else out.logprobs + out.unfiltered_logprobs / 8
        found.append([loss.detach(), *torch.autograd.grad(loss, leaves, advantages)])
    return [float((a.float() - b).norm() / b.float().norm()) for a, b in zip(*found, strict=True)]


if __name__ == "__main__":
    warnings.filterwarnings("error", "nemo_logprobs")  # A failed self-check must not fall back.
    failed = False
    for schedule, (_, _, most) in SCHEDULES.items():
        of_values, *of_gradients = relative_errors(schedule, sys.argv[1])
        passed = of_values < 1e-6 and all(error < most for error in of_gradients)
        figures = f"values {of_values:.0e}, gradients {max(of_gradients):.0e}"
        print(f"{schedule}: {'ok' if passed else 'FAILED'}, with relative errors of {figures}")
        failed |= not passed
    sys.exit(failed)
