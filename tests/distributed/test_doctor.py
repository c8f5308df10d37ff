"""`nemo-logprobs doctor`, on a few of its cases, and the script that runs on a machine with GPUs."""

import dataclasses
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pool import torchrun

from nemo_logprobs.cli import doctor, main
from nemo_logprobs.conformance import CASES

pytestmark = pytest.mark.own_processes

ROOT = Path(__file__).parents[2]

# Rank 1's backend fails its self-check in float16.
ONE_BAD_RANK = """
import os, sys, torch
from nemo_logprobs import selfcheck
from nemo_logprobs.cli import doctor, main

doctor.CASES = doctor.CASES[::15]
if os.environ["RANK"] == "1":
    reason = f"no compiler in {os.path.expanduser('~')}/bin\\n" + "detail " * 500
    selfcheck.failure = lambda backend, device, dtype: reason if dtype == torch.float16 else None
sys.exit(main(["doctor", "--device", "cpu"]))
"""


def test_triton_passes_as_a_user_would_run_it(monkeypatch, capfd):
    """On a GPU, or else in the executor."""
    monkeypatch.setattr(doctor, "CASES", [case for case in CASES if case.name == "top-k-ties-cut"])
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
    monkeypatch.setattr(doctor, "CASES", [*wrong, CASES[0]])
    assert main(["doctor", "--device", "cpu", "--backend", "torch"]) == 1
    report = capfd.readouterr().out
    assert re.search(r"1 of 6 cases passed\n +Case wrong-0 .* is -0\.98", report)
    assert "Also wrong: wrong-3, wrong-4." in report
    assert "FAILED" in report.splitlines()[-1]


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


@pytest.mark.parametrize(
    ("behaviour", "status", "summary"),
    [
        ("", 0, ["tests: passed", "bench: passed"]),
        ("*' hypothesis') exit 1 ;;", 0, ["tests: NOT RUN", "doctor: passed", "bench: passed"]),
        ("'-m pytest'*) exit 1 ;;", 1, ["tests: FAILED", "bench: passed"]),
        ("'-m pytest'*) exec sleep 600 ;;", 1, ["tests: STOPPED at its limit", "bench: passed"]),
        ("*' bench '*) exit 2 ;;", 1, ["tests: passed", "bench: FAILED"]),
    ],
)
def test_gpu_script_reports_each_step(tmp_path, behaviour, status, summary):
    """Its Python here only echoes its arguments, and a step that sleeps meets its limit after a second."""
    python, timeout = tmp_path / "python3", tmp_path / "timeout"
    python.write_text(f'#!/bin/sh\ncase "$*" in {behaviour} -m*) echo "$*" ;; esac\n')
    shortened = '"${@/#250/1}"' if "sleep" in behaviour else '"$@"'
    timeout.write_text(f"#!/usr/bin/env bash\nexec {shutil.which('timeout')} {shortened}\n")
    for program in (python, timeout):
        program.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [ROOT / "scripts/gpu.sh", "my results"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    lines = done.stdout.splitlines()
    assert all(any(line.startswith(expected) for line in lines) for expected in summary), done.stdout
    if "bench: passed" in summary:
        assert f"--json {tmp_path}/my results/bench.json" in (tmp_path / "my results/bench.log").read_text()
