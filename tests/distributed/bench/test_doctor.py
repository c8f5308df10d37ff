"""`nemo-logprobs doctor`, on a few of its cases, and the script that runs on a machine with GPUs."""

import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import variants
from pool import torchrun

from nemo_logprobs import conformance
from nemo_logprobs.cli import main
from nemo_logprobs.conformance import CASES

pytestmark = pytest.mark.own_processes

ROOT = Path(__file__).parents[3]

# Rank 1's backend fails its self-check in float16.
ONE_BAD_RANK = """
import os, sys, torch
from nemo_logprobs import conformance
from nemo_logprobs.prepare import selfcheck
from nemo_logprobs.cli import main

conformance.CASES = conformance.CASES[::15][:5]
if os.environ["RANK"] == "1":
    reason = f"no compiler in {os.path.expanduser('~')}/bin\\n" + "detail " * 500
    selfcheck.failure = lambda backend, device, dtype, sharded: reason if dtype == torch.float16 else None
sys.exit(main(["doctor", "--device", "cpu"]))
"""


@pytest.mark.slow
def test_triton_passes_as_a_user_would_run_it(monkeypatch, capfd):
    """On a GPU, or else in the executor."""
    monkeypatch.setattr(conformance, "CASES", [case for case in CASES if case.name == "top-k-ties-cut"])
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    assert main(["doctor", "--backend", "triton"]) == 0
    report = capfd.readouterr().out
    assert f"torch {torch.__version__}" in report
    for dtype in ("float32", "bfloat16", "float16"):
        assert re.search(
            rf"^{dtype} +triton backend, self-check passed\n +1 of 1 cases passed$", report, re.M
        )
    assert re.search(r"^float64 +torch backend", report, re.M)
    assert report.endswith("all passed\n")
    assert not {"a-secret", socket.gethostname()} & set(re.split(r"[\s,;=]", report))


def test_wrong_results_are_named_and_fail_the_command(monkeypatch, capfd):
    wrong = [dataclasses.replace(CASES[0], name=f"wrong-{n}", answers={"logprobs": -n}) for n in range(5)]
    monkeypatch.setattr(conformance, "CASES", [*wrong, CASES[0]])
    assert main(["doctor", "--device", "cpu", "--backend", "torch"]) == 1
    report = capfd.readouterr().out
    assert re.search(r"1 of 6 cases passed\n +Case wrong-0 .* is -0\.98", report)
    assert "Also wrong: wrong-3, wrong-4." in report
    assert "FAILED" in report.splitlines()[-1]


@pytest.mark.slow
def test_under_torchrun_one_report_covers_every_rank(tmp_path):
    (tmp_path / "run.py").write_text(ONE_BAD_RANK)
    status, report = torchrun(tmp_path / "run.py", PYTHONWARNINGS="")  # Here falling back is the point.
    assert status != 0
    assert re.findall(r"^ranks +(.*)", report, re.M) == ["2, over gloo"]
    assert report.count("5 of 5 cases passed") == 4
    assert report.count("every rank falls back") == 1
    assert re.search(
        r"^float16 +rank 1: numba backend, self-check FAILED: no compiler in ~/bin d", report, re.M
    )
    assert max(map(len, report.splitlines())) < 500
    assert "FAILED" in report.splitlines()[-1]


def test_gpu_script_refuses_a_machine_without_a_gpu(tmp_path):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [ROOT / "scripts/gpu.sh", tmp_path], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "finds no GPU" in done.stderr


REQUIRED = ["self-check", "bench", "graphs", "head-check", "head", "capture-and-waits", "cases"]
STEPS = [*REQUIRED, "sorts", "quick-tests", "slow-tests"]


def outcomes(folder):
    return dict(
        re.findall(r"^(\S+): (passed|FAILED|STOPPED|NOT RUN)", (folder / "summary.txt").read_text(), re.M)
    )


def run_script(tmp_path, behaviour, **variables):
    """Its Python here only echoes its arguments, and a step that sleeps meets its limit after a second."""
    python, timeout = tmp_path / "python3", tmp_path / "timeout"
    python.write_text(f'#!/bin/sh\ncase "$*" in {behaviour} -m*) echo "$*" ;; esac\n')
    shortened = '"${@:1:4}" 1 "${@:6}"' if "sleep" in behaviour else '"$@"'
    real = shutil.which("timeout")
    timeout.write_text(f'#!/usr/bin/env bash\n[[ $1 == -s ]] || exec {real} "$@"\nexec {real} {shortened}\n')
    for program in (python, timeout):
        program.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
    command = [ROOT / "scripts/gpu.sh", "my results"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith((tmp_path / "my results/summary.txt").read_text())
    return done.returncode, outcomes(tmp_path / "my results")


@pytest.mark.parametrize(
    ("behaviour", "status", "others"),
    [
        ("", 0, {}),
        ("*self_check.py*) exit 1 ;;", 1, {"self-check": "FAILED"}),
        ("*ours-graph*) exit 1 ;;", 1, {"graphs": "FAILED"}),
        ("*'-m triton') exec sleep 600 ;;", 1, {"cases": "STOPPED"}),
        ("*'--tier slow') echo ..s.; exec sleep 600 ;;", 0, {"slow-tests": "STOPPED"}),
        ("*'--tier slow') echo ..F.; exec sleep 600 ;;", 1, {"slow-tests": "FAILED"}),
    ],
)
def test_gpu_script_takes_its_steps_in_order_whichever_fails(tmp_path, behaviour, status, others):
    found, steps = run_script(tmp_path, behaviour)
    assert (found, list(steps.items())) == (status, [(name, others.get(name, "passed")) for name in STEPS])
    assert f"--json {tmp_path}/my results/bench.json" in (tmp_path / "my results/bench.log").read_text()


def test_gpu_script_runs_the_doctor_without_pytest(tmp_path):
    status, steps = run_script(tmp_path, "*' hypothesis') exit 1 ;;")
    assert (status, steps["tests"], steps["doctor"]) == (0, "NOT RUN", "passed")


def test_gpu_script_keeps_to_its_limit(tmp_path):
    assert run_script(tmp_path, "", LIMIT="5") == (1, dict.fromkeys(STEPS, "NOT RUN"))


@pytest.mark.slow
@pytest.mark.executor
@pytest.mark.sample(0, variants.in_turn("rehearsal"))
def test_gpu_script_rehearsed_on_a_cpu(tmp_path):
    # Inductor would take longer to compile a rival than all the rest.
    environment = {**os.environ, "PYTHON": sys.executable, "LIMIT": "3000", "TORCHDYNAMO_DISABLE": "1"}
    command = [ROOT / "scripts/gpu.sh", "--rehearse", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert outcomes(tmp_path) == dict.fromkeys([*REQUIRED, "sorts"], "passed")
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    ours = [result for result in results if result["contender"] != "clone"]
    assert {(result["case"]["shard_of"], result["forward"]["count"] > 0) for result in ours} == {
        (1, False),
        (8, True),
    }
    assert all(result["host"]["launches"] > 1 and result["kernels"] for result in ours)
