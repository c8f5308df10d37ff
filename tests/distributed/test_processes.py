"""Behaviour that shows only in fresh processes."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import pytest
import torch
from pool import Pool

from nemo_logprobs import Sampling, token_logprobs

pytestmark = pytest.mark.own_processes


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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    here = pathlib.Path(__file__).parent
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "-m",
        "pytest",
        "-q",
        "-pno:cacheprovider",
    ]
    command += [here / "test_sharded_cases.py", here / "test_bad_input.py"]
    command += ["-k", "torch- and (worked_example or not_one_vocabulary)"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=300)
        finally:
            torchrun.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert torchrun.returncode == 0, output
    assert output.count(" passed") == 2, output
