"""Importing the package, and its value types. test_promises.py pins the names and signatures."""

import dataclasses
import itertools
import subprocess
import sys

import pytest
import torch

from nemo_logprobs import Sampling, token_logprobs


def test_importing_needs_only_torch():
    script = """
import sys, torch
before = set(sys.modules)
import nemo_logprobs.conformance
from nemo_logprobs import *
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch"})
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert loaded.stdout.split() == ["nemo_logprobs"]


def test_names_load_on_first_use():
    script = """
import sys, nemo_logprobs
assert "torch" not in sys.modules and set(nemo_logprobs.__all__) <= set(dir(nemo_logprobs))
assert not hasattr(nemo_logprobs, "TopLogprobs")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_first_use_may_be_inside_torch_compile():
    script = """
import nemo_logprobs, torch

@torch.compile(fullgraph=True, backend="aot_eager")
def score(logits, targets):
    sampling = nemo_logprobs.Sampling(top_k=2)
    return nemo_logprobs.token_logprobs(logits, targets, sampling, check=False, backend="torch").logprobs

print(score(torch.arange(5.0)[None], torch.tensor([3])).item())
"""
    run = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    assert float(run.stdout) == pytest.approx(-1.313262, abs=1e-5)


@pytest.mark.slow
def test_the_default_backend_does_without_numba_and_triton():
    script = """
import sys
sys.modules["numba"] = sys.modules["triton"] = None
import torch, nemo_logprobs
print(nemo_logprobs.token_logprobs(torch.arange(5.0), torch.tensor(3)).logprobs.item())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(run.stdout) == pytest.approx(-1.451914, abs=1e-5)


def test_sampling_is_a_frozen_value_even_with_tensors():
    a, b = (Sampling(top_p=torch.tensor([0.5, 0.9]), top_k=3) for _ in range(2))
    assert a == b
    assert hash(a) == hash(b)
    assert a != Sampling(top_p=torch.tensor([0.5, 0.8]), top_k=3)
    assert a != Sampling(top_p=0.5, top_k=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        a.top_k = 4


@pytest.mark.parametrize(("entropy", "unfiltered"), list(itertools.product([False, True], repeat=2)))
def test_optional_outputs_come_only_on_request(entropy, unfiltered):
    out = token_logprobs(torch.zeros(2, 5), torch.tensor([0, 1]), entropy=entropy, unfiltered=unfiltered)
    assert (out.entropy is not None) == entropy
    assert (out.unfiltered_logprobs is not None) == unfiltered
    assert (out.unfiltered_entropy is not None) == (entropy and unfiltered)
    assert (out.in_support.dtype, out.num_kept.is_floating_point()) == (torch.bool, False)


@pytest.mark.slow
def test_an_old_triton_is_passed_over_with_a_warning():
    script = """
import torch, triton
triton.__version__ = "3.3.1"
from nemo_logprobs import kernels
print(kernels.choose(None, "cuda", torch.bfloat16))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "torch"
    assert "needs Triton 3.6" in run.stderr
