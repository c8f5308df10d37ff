"""The executor finds the faults that it is there to find, and its arithmetic is torch's."""

import os
import subprocess
import sys

import executor
import pytest
import torch
import triton
import triton.language as tl

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.distributed import launch

pytestmark = pytest.mark.executor

each_order = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])


@triton.jit
def mirror(scratch, out, BARRIER: tl.constexpr):
    """Each thread reads what a thread of another warp wrote."""
    lanes = tl.arange(0, 128)
    tl.store(scratch + lanes, lanes)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + lanes, tl.load(scratch + 127 - lanes))


@triton.jit(do_not_specialize=["step"])
def take_turns(counter, out, step):
    tl.store(out + tl.program_id(0) * step, tl.atomic_add(counter, 1))


@each_order
def test_a_missing_barrier_is_a_race(reverse):
    scratch, out = torch.zeros(128, dtype=torch.int32), torch.zeros(128, dtype=torch.int32)
    with executor.settings(reverse=reverse):
        mirror[(1,)](scratch, out, BARRIER=True)
        assert out.tolist() == list(range(127, -1, -1))
        with pytest.raises(RuntimeError, match=r"mirror has a race .* at test_executor.py:\d+, with test_ex"):
            mirror[(1,)](scratch, out, BARRIER=False)


def score():
    logits = 3 * torch.randn(2, 5000, generator=torch.Generator().manual_seed(0)).bfloat16()
    token_logprobs(logits, logits.argmax(1), Sampling(top_p=0.9), backend="triton", check=False)


@each_order
def test_our_kernels_are_caught_without_their_barriers(reverse):
    with executor.settings(reverse=reverse):
        score()
        with executor.without_barriers(), pytest.raises(RuntimeError, match=r"a race|that nothing wrote"):
            score()


def turns(device=None, programs=3, step=1):
    counter, out = torch.zeros(1, dtype=torch.int64), torch.full((3,), -1)
    take_turns[(programs,)](counter, out, step)
    return out.tolist()


def test_the_modes_and_orders():
    assert turns() == [0, 1, 2]
    with executor.settings("run", reverse=True):
        assert turns() == [2, 1, 0]
    with executor.settings("stub"):
        assert turns() == [-1, -1, -1]


def test_faults_between_programs_and_out_of_bounds():
    with pytest.raises(RuntimeError, match="a race between programs"):
        turns(step=0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        turns(programs=4)


def test_a_listener_gets_each_launchs_counts():
    heard = []
    with executor.listening(lambda name, counts: heard.append((name, counts))):
        turns()
    turns()
    ((name, counts),) = heard
    assert (name, counts.programs, counts.atomics, counts.bytes_stored) == ("take_turns", 3, 3, 24)


@triton.jit
def formulas(xs, out):
    lanes = tl.arange(0, 256)
    x = tl.load(xs + lanes)
    tl.store(out + lanes, tl.exp(x) / 3)
    tl.store(out + 256 + lanes, tl.log(tl.abs(x)))
    tl.store(out + 512 + lanes, x.to(tl.float32).to(tl.bfloat16).to(tl.float32))
    tl.store(out + 768 + lanes, x.to(tl.float32).to(tl.float16).to(tl.float32))
    whole = (x * 1e12).to(tl.int64)
    tl.store(out + 1024 + lanes, tl.cumsum(whole >> 7, 0) % 1001 + tl.max(whole))


def test_arithmetic_matches_torch():
    x = 20 * torch.randn(256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    out, whole = torch.empty(5, 256, dtype=torch.float64), (x * 1e12).long()
    formulas[(1,)](x, out)
    torch.testing.assert_close(out[:2], torch.stack([x.exp() / 3, x.abs().log()]), rtol=1e-15, atol=0)
    exact = [x.float().bfloat16(), x.float().half(), (whole >> 7).cumsum(0).fmod(1001) + whole.max()]
    assert torch.equal(out[2:], torch.stack([row.double() for row in exact]))


@pytest.mark.slow
def test_the_command_reaches_the_ranks_that_a_script_starts():
    clean = {name: value for name, value in os.environ.items() if name not in executor.current_settings()}
    command = [sys.executable, "-m", "executor", "--reverse", __file__]
    assert subprocess.check_output(command, env=clean, text=True) == "[2, 1, 0]\n"


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"need g\+\+"):
        executor.build.folder.__wrapped__()


if __name__ == "__main__":
    print(launch.run(turns, ranks=2))
