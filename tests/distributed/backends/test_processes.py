"""Behaviour that shows only in fresh processes."""

import contextlib
import pathlib

import pytest
import torch
from pool import Pool, torchrun

from nemo_logprobs import Sampling, token_logprobs

pytestmark = [pytest.mark.own_processes, pytest.mark.slow]


def score_with_numba(group):
    logits = torch.tensor([[3.0, 2.0], [2.0, 0.0]])[group.rank()].requires_grad_()
    sampling = Sampling(top_k=2, keep_top_k_ties=False)
    out = token_logprobs(logits, torch.tensor(0), sampling, group=group, backend="numba")
    out.logprobs.backward()
    return out.logprobs.item()


def test_ranks_compile_into_one_empty_cache_and_the_next_run_reuses_it(tmp_path):
    def run():
        with contextlib.closing(Pool(2, NUMBA_CACHE_DIR=str(tmp_path))) as pool:
            assert pool.run(2, score_with_numba) == pytest.approx([-0.313262] * 2, abs=1e-5)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb[ic]")}

    compiled = run()
    assert compiled
    assert run() == compiled


def test_the_suite_runs_under_torchrun():
    files = [
        pathlib.Path(__file__).parents[1] / name
        for name in ("backends/test_sharded_cases.py", "prepare/test_bad_input.py")
    ]
    some = "torch- and (worked_example or not_one_vocabulary)"
    status, output = torchrun("-m", "pytest", "-q", "-pno:cacheprovider", *files, "-k", some)
    assert status == 0, output
    assert output.count(" passed") == 2, output
