"""Compile the Triton kernels in parallel, and run the self-check. Usage: self_check.py DEVICE DTYPE..."""

import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from nemo_logprobs import Sampling, token_logprobs


def self_check(device: str, dtype: str) -> str:
    """The first checked call runs it, and warns if it fails."""
    warnings.filterwarnings("error", "nemo_logprobs")
    start, logits = time.monotonic(), torch.zeros(1, 8, device=device, dtype=getattr(torch, dtype))
    token_logprobs(logits, torch.zeros(1, dtype=torch.int64, device=device), Sampling(), backend="triton")
    return f"{dtype}: self-check passed in {time.monotonic() - start:.0f} s"


if __name__ == "__main__":
    device, *dtypes = sys.argv[1:]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for line in pool.map(self_check, [device] * len(dtypes), dtypes):
            print(line)
