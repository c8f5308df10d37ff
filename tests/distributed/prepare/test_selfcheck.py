"""A backend that is wrong on one rank is dropped by all of them, before it gives a result."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from nemo_logprobs import KeptSets, Sampling, kernels, linear_token_logprobs, token_logprobs
from nemo_logprobs.conformance import CASES, check_case
from nemo_logprobs.kernels.torch import TorchKernels
from nemo_logprobs.prepare import agreement, selfcheck

CASE = next(case for case in CASES if case.name == "peaked-both")
OWN = len(selfcheck.CASES)  # How often the self-check runs a backend.


class Sound(TorchKernels):
    """Stands in for the Triton backend, at none of the interpreter's cost, and lists the widths it serves."""

    checks_itself = True
    widths: list[int]

    def row_stats(self, *arguments):
        self.widths.append(self.logits.shape[-1])
        return super().row_stats(*arguments)


class WrongValue(Sound):
    def sums(self, *arguments):
        return super().sums(*arguments) * 2


class WrongGradient(Sound):
    def gradient(self, *arguments):
        super().gradient(*arguments)
        arguments[-1].mul_(1.05)


class WrongDeadBlocks(Sound):
    """Right whenever every block is live, as with `unfiltered=True`."""

    def gradient(self, state, upstream, out):
        super().gradient(state, upstream, out)
        if not upstream.unfiltered:
            out.masked_fill_(out == 0, 1)


class DoesNotCompile(Sound):
    def histogram(self, *arguments):
        raise RuntimeError("ptxas fatal")


@contextlib.contextmanager
def as_triton(backend):
    """As in a fresh process whose Triton backend is this one."""

    def forget():
        for function in (
            selfcheck.failure,
            selfcheck.head_failure,
            agreement._warn_of_fallback,
            kernels.choose,
        ):
            function.cache_clear()

    load, Sound.widths = kernels.load, []
    with mock.patch.object(kernels, "load", lambda name: backend if name == "triton" else load(name)):
        forget()
        try:
            yield Sound.widths
        finally:
            forget()


def score(dtype=torch.float32, **options):
    return token_logprobs(CASE.logits.to(dtype), CASE.targets, CASE.sampling, backend="triton", **options)


def check_with_the_last_rank_on(group, backend):
    mine = backend if group.rank() == group.size() - 1 else Sound
    with as_triton(mine) as widths, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_case(CASE, backend="triton", dtype=torch.bfloat16, group=group)
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning], len(widths)


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize(
    ("backend", "reason"),
    [(WrongValue, "its logprobs"), (WrongGradient, "its gradient"), (DoesNotCompile, "ptxas fatal")],
)
def test_every_rank_warns_once_and_falls_back(pool, size, backend, reason):
    for rank, (messages, uses) in enumerate(pool.run(size, check_with_the_last_rank_on, backend)):
        (message,) = messages
        assert "falls back to the torch backend" in message
        assert (reason if rank == size - 1 else f"on rank {size - 1}") in message
        # The self-check ends at a fault. A rank that passed it begins each of three calls before it hears.
        assert uses == (1 if rank == size - 1 else OWN + 3)


def test_it_covers_the_default_call_too():
    with as_triton(WrongDeadBlocks):
        assert "its gradient" in selfcheck.failure("triton", torch.device("cpu"), torch.float32)


@pytest.mark.sizes(2)
def test_a_sound_backend_is_used_in_silence(pool, size):
    assert pool.run(size, check_with_the_last_rank_on, Sound) == [([], OWN + 3)] * size


@pytest.mark.filterwarnings("error")
def test_an_unchecked_call_skips_it():
    with as_triton(Sound) as widths:
        score(check=False)
    assert widths == [CASE.logits.shape[-1]]
    with as_triton(DoesNotCompile), pytest.raises(RuntimeError, match="ptxas fatal"):
        score(check=False)


def test_it_runs_once_for_each_device_and_dtype():
    with as_triton(Sound) as widths:
        for dtype in (torch.float32, torch.bfloat16) * 2:
            score(dtype)
        assert [width != CASE.logits.shape[-1] for width in widths] == ([True] * OWN + [False]) * 2 + [
            False
        ] * 2
        selfcheck.failure("triton", torch.device("cpu", 0), torch.float32)  # Not the device "cpu".
        assert len(widths) == 3 * OWN + 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["infer", "cast"])
def test_it_passes_in_the_callers_mode(mode):
    with as_triton(Sound) as widths, mode():
        score()
    assert len(widths) == OWN + 1


@pytest.mark.filterwarnings("error:nemo_logprobs")
def test_the_real_backend_passes_and_leaves_the_generators_alone(engine):
    """Every backend is made to check itself, so that each really runs the case."""

    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if engine["device"] == "cuda" else [])]

    logits = torch.zeros(1, 4, dtype=torch.bfloat16, device=engine["device"])
    targets, before = torch.tensor([0], device=logits.device), states()
    backend = kernels.load(engine["backend"])
    selfcheck.failure.cache_clear()
    with (
        mock.patch.object(backend, "checks_itself", True),
        mock.patch.object(backend, "gradient", autospec=True, side_effect=backend.gradient) as gradient,
    ):
        token_logprobs(logits, targets, Sampling(), backend=engine["backend"])
        assert gradient.call_count >= OWN
        assert selfcheck.failure(engine["backend"], logits.device, logits.dtype, sharded=True) is None
    selfcheck.failure.cache_clear()
    assert all(map(torch.equal, states(), before))


class WrongSparseProduct(Sound):
    @staticmethod
    def gather_dot(left, right, row, column):
        return Sound.gather_dot(left, right, row, row)


def test_it_covers_the_fused_heads_kernels():
    hidden, weight, targets = torch.eye(2), torch.arange(8.0).view(4, 2) ** 2, torch.tensor([1, 2])
    options = {"kept": KeptSets.from_lists([[1, 2], [2, 3]])}
    with as_triton(WrongSparseProduct), pytest.warns(RuntimeWarning, match="its sparse products"):
        found = linear_token_logprobs(hidden, weight, targets, backend="triton", **options)
    assert torch.equal(
        found.logprobs, linear_token_logprobs(hidden, weight, targets, backend="torch", **options).logprobs
    )
