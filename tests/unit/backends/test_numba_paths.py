"""The CPU kernels' ways that depend on the size or the processor, and what a first call compiles."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from workers import V0Worker

import nemo_logprobs as nl
from nemo_logprobs.kernels.numba import lanes, passes
from nemo_logprobs.kernels.numba.compiler import Kernel
from nemo_logprobs.kernels.numba.floats import load
from nemo_logprobs.kernels.numba.passes import grid_of, row_of

TOP_P = nl.Sampling(top_p=0.9)
PENALISED = V0Worker({"top_p": 0.9, "repetition_penalty": 1.3})
CALLS = {
    "no filter": lambda x, ids: nl.token_logprobs(x, ids).logprobs,
    "top-p": lambda x, ids: nl.token_logprobs(x, ids, TOP_P).logprobs,
    "kept": lambda x, ids: nl.token_logprobs(x, ids, kept=nl.kept_sets(x, TOP_P)).logprobs,
    "log_softmax": lambda x, ids: nl.log_softmax(x),
    "filtered log_softmax": lambda x, ids: nl.log_softmax(x, TOP_P),
    "gather_logprobs": lambda x, ids: nl.gather_logprobs(x, ids[:, None], TOP_P),
    "divergence": lambda x, ids: nl.divergence(x, x.detach().flip(1)),
    "penalties": lambda x, ids: (
        PENALISED.compute_logprobs(x[None], ids[None], token_mask=ids[None] >= 0).logprobs
    ),
}


@pytest.mark.parametrize("width", [1024, 1001], ids=["aligned", "odd"])
@pytest.mark.parametrize("name", CALLS)
def test_streaming_a_result_changes_no_bit(name, width, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    logits = (6 * torch.randn(6, width, generator=generator)).bfloat16()
    logits[4, 7] = torch.nan
    ids = torch.randint(width, (6,), generator=generator)
    ids[2] = -100

    def score(filling):
        """What a kernel failed to write would differ between the two calls."""
        new_like = staticmethod(lambda like, dtype: torch.full_like(like, filling, dtype=dtype))
        monkeypatch.setattr("nemo_logprobs.kernels.numba.NumbaKernels.new_like", new_like)
        values = CALLS[name](logits.requires_grad_(), ids)
        return values, *torch.autograd.grad(values, logits, torch.ones_like(values))

    expected = score(3)
    monkeypatch.setattr(passes, "STREAMED_BYTES", 0)
    torch.testing.assert_close(score(5), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("plain", [False, True], ids=["this processor", "no AVX-512"])
def test_packing_keeps_the_chosen_lanes_in_order(dtype, plain, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if plain:
        monkeypatch.setattr(lanes, "host_has", lambda _: False)

    @Kernel
    def pack_rows(first, last, grid, masks, out):
        for r in range(first, last):
            lanes.pack(out[r], 1, load(row_of(grid, r), 0, 64), masks[r])

    generator = torch.Generator().manual_seed(0)
    chosen = torch.rand(41, 64, generator=generator) < torch.linspace(0, 1, 41)[:, None]
    masks = np.packbits(chosen.numpy(), axis=1, bitorder="little").view(np.int64).ravel()
    values, out = (
        torch.randint(1, 999, (41, 64), generator=generator).to(dtype),
        torch.zeros(41, 66, dtype=dtype),
    )
    pack_rows(41, 64, grid_of(values), masks, out)
    assert not out[:, [0, -1]].any()
    for row, mask, packed in zip(values, chosen, out[:, 1:], strict=True):
        assert torch.equal(packed[: mask.sum()], row[mask])


FIRST_CALL = """
import torch
from numba.core import event
from nemo_logprobs import Sampling, token_logprobs

logits = torch.randn(2, 100, requires_grad=True)
with event.install_recorder("numba:compile") as recorder:
    token_logprobs(logits, torch.tensor([1, 2]), Sampling(top_k=20, top_p=0.95)).logprobs.sum().backward()
for _, each in recorder.buffer:
    if each.is_start:
        function = each.data["dispatcher"].py_func
        print(function.__module__, function.__name__)
"""


@pytest.mark.slow
def test_a_first_call_compiles_two_kernels_and_little_else(tmp_path):
    """Each function that is compiled, or compiled a second time, adds to the wait for a first result."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, capture_output=True, check=True)
    compiled = run.stdout.decode().splitlines()
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
    assert all(name.startswith("nemo_logprobs.") for name in compiled), compiled
    assert len(compiled) <= len(set(compiled)) + 2 <= 55, compiled
