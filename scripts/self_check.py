"""Compile the Triton kernels in parallel, then run the self-checks. Usage: self_check.py DEVICE DTYPE..."""

import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from nemo_logprobs import KeptSets, Sampling, kept_sets, linear_token_logprobs, log_softmax, token_logprobs
from nemo_logprobs.bench import shard_of
from nemo_logprobs.policy import SamplingLogprobsMixin

TOP_P, TOP_K = Sampling(top_p=0.9), Sampling(top_k=2)


def whole(logits: torch.Tensor, check: bool) -> None:
    out = token_logprobs(logits, logits.argmax(1), TOP_P, check=check, backend="triton")
    out.logprobs.sum().backward()


def sharded(logits: torch.Tensor, check: bool, sampling: Sampling = TOP_P) -> None:
    def on_rank(group: shard_of.RecordedGroup) -> None:
        place = {"group": group, "vocab_start": group.rank() * logits.shape[1]}
        token_logprobs(logits, logits.argmax(1), sampling, **place, check=check, backend="triton")

    shard_of.record(on_rank, 2)


def sharded_top_k(logits: torch.Tensor, check: bool) -> None:
    sharded(logits, check, TOP_K)


def dense(logits: torch.Tensor, check: bool) -> None:
    out = log_softmax(logits, TOP_P, check=check, backend="triton")
    out.backward(torch.ones_like(out))


def listed(logits: torch.Tensor, check: bool) -> None:
    kept_sets(logits, TOP_P, check=check, backend="triton")


def penalised(logits: torch.Tensor, check: bool) -> None:
    worker, ids = SamplingLogprobsMixin(), logits.argmax(1)[None]
    worker.cfg = {
        "generation": {"repetition_penalty": 1.1, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}
    }
    out = worker.compute_logprobs(logits[None], ids, token_mask=ids >= 0, check=check, backend="triton")
    out.logprobs.sum().backward()


def head(logits: torch.Tensor, check: bool) -> None:
    """The identity as a head: with no filter and a sampled gradient, and then replayed."""
    weight, targets = torch.eye(logits.shape[1]).to(logits).requires_grad_(), logits.argmax(1)
    for options in ({"sample_grad_below": 0.1}, {"kept": KeptSets.from_lists([[0, 1]] * len(logits))}):
        out = linear_token_logprobs(logits, weight, targets, check=check, backend="triton", **options)
        out.logprobs.sum().backward()


def run(call: Callable[..., None], check: bool, device: str, dtype: str) -> str:
    """A checked call starts with the self-check, and warns if that fails."""
    warnings.filterwarnings("error", "nemo_logprobs")
    start = time.monotonic()
    call(torch.randn(2, 256, device=device, dtype=getattr(torch, dtype), requires_grad=True), check)
    outcome = "self-check passed" if check else "compiled"
    return f"{dtype}, {call.__name__}: {outcome} in {time.monotonic() - start:.0f} s"


if __name__ == "__main__":
    device, *dtypes = sys.argv[1:]
    # Between them the unchecked calls compile the kernels into the cache that later processes read.
    stages = {
        False: (whole, sharded, sharded_top_k, dense, listed, penalised, head),
        True: (whole, sharded, head),
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for check, calls in stages.items():
            for job in [pool.submit(run, call, check, device, dtype) for dtype in dtypes for call in calls]:
                print(job.result())
