"""The benchmark's ways to call ours: through the mixin, as one rank of a group alone, and the host's time."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import targets
import torch
from snippets import ROOT, blocks

from nemo_logprobs import reference
from nemo_logprobs.bench import inputs, meters, report, runner
from nemo_logprobs.bench.contenders import PENALTIES
from nemo_logprobs.bench.records import SETTINGS, BenchPlan, Case, Collectives, Host, Result, Run, Timing
from nemo_logprobs.bench.team import Team
from nemo_logprobs.distributed import launch

ROWS, VOCAB = 12, 1003
CASE = Case(logits="real", dtype="bfloat16", rows=10, vocab_size=100, shard_bytes=1000)
PLAN = BenchPlan(
    device="cpu",
    ranks=1,
    threads=1,
    rows=[ROWS],
    vocab_size=VOCAB,
    dtypes=["float32"],
    settings={"synthetic": list(SETTINGS)},
    contenders={"synthetic": ["ours", "ours-unchecked", "ours-mixin", "ours-penalties"]},
    allocators=["default"],
    repeats=1,
    logits_cache=None,
    shard_of=(1, 8),
)


def penalised(logits, ids):
    """Row r follows a prompt of the last id, and an output of the first r."""
    counts = torch.nn.functional.one_hot(ids, VOCAB).double()
    before = counts.cumsum(0) - counts
    penalty = PENALTIES["repetition_penalty"]
    scaled = (logits / penalty).where(logits > 0, logits * penalty).where(before + counts[-1] > 0, logits)
    return scaled - before * PENALTIES["frequency_penalty"] - before.sign() * PENALTIES["presence_penalty"]


def check_every_call(device):
    ((logits, ids),) = inputs.generate("synthetic", ROWS, VOCAB, device)
    whole, shard = runner._trials(Team(), device, PLAN, "synthetic")
    assert {trial.shards[0].shape[-1] for trial in shard} == {126}
    for trial in (*whole, *shard):
        trial.prepare()
        result, scored = trial.result, ROWS - trial.contender.sequences
        assert result.status == "ok", result.reason
        assert (result.forward.count > 0) == (result.case.shard_of == 8) and result.backward.count == 0

        leaf, double = trial._logits(True), logits.double().requires_grad_()
        values = trial._forward(leaf).flatten()[-scored:]
        edited = penalised(double, ids) if result.contender == "ours-penalties" else double
        expected = reference.token_logprobs(edited, ids, SETTINGS[result.setting]).logprobs[:scored]
        torch.testing.assert_close(values.double(), expected, rtol=0, atol=1e-5)
        gradient = torch.autograd.grad(values.sum(), leaf)[0].view(ROWS, -1)
        expected = torch.autograd.grad(expected.sum(), double)[0][:, : gradient.shape[1]]
        torch.testing.assert_close(gradient.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.own_processes
@pytest.mark.slow
def test_every_call_gives_the_references_results_whole_and_as_one_rank_of_eight():
    launch.run(check_every_call, ranks=1, threads=1)


@pytest.mark.slow
@pytest.mark.executor
@pytest.mark.own_processes
def test_the_docs_command_times_the_host_without_a_gpu(tmp_path):
    (command,) = blocks("docs/benchmark.md", "sh")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = f"{command.strip()} --repeats 1 --json {tmp_path}/host.json"
    subprocess.run(command, shell=True, check=True, cwd=ROOT, env=environment)
    verdicts = targets.of_json(json.loads((tmp_path / "host.json").read_text()))
    assert [(v.shard_of, v.bound) for v in verdicts] == [(1, 30), (1, 60), (8, 60), (8, 60)]
    assert all(verdict.value > 1 for verdict in verdicts)


def test_kernel_times_are_for_one_call_and_reach_the_report():
    x = torch.ones(64)
    kernels = meters.kernel_times(lambda: x.neg_().neg_().exp2_(), x.device)
    assert {name: kernel.launches for name, kernel in kernels.items()} == {"aten::neg_": 2, "aten::exp2_": 1}
    assert all(kernel.ms > 0 for kernel in kernels.values())

    host = Host(ms=0.5, launch_ms=0.02, launches=25)
    result = Result(case=CASE, setting="top-p", contender="ours", host=host, kernels=kernels, device_ms=1.5)
    run = Run(plan=PLAN, environment={"versions": {}, "gpu": "any"}, results=[result], unavailable={})
    (line,) = (line for line in report.as_text(run).splitlines() if "aten::neg_" in line)
    assert line.split()[:5] == ["top-p", "ours", "0.500", "25.0", "1.500"]
    assert json.loads(report.as_json(run))["results"][0]["kernels"]["aten::neg_"]["launches"] == 2


@pytest.mark.parametrize(
    ("contender", "collectives", "bound"),
    [("ours-unchecked", 0, 30), ("ours-unchecked", 4, 60), ("ours-mixin", 0, 60)],
)
def test_the_bound_on_host_time(contender, collectives, bound):
    result = Result(
        case=dataclasses.replace(CASE, shard_of=8 if collectives else 1),
        setting="top-p",
        contender=contender,
        forward=Collectives(count=collectives, bytes_per_token=0),
        host=Host(ms=1, launch_ms=1 / 45, launches=45),
    )
    assert [(v.value, v.bound) for v in targets.evaluate([result])] == [(45, bound)]


@pytest.mark.parametrize(
    ("setting", "outcomes"),
    [("top-p", ["met", "missed"]), ("top-k", ["missed", "missed"]), ("no-filter", [])],
)
def test_the_bounds_on_warm_time(setting, outcomes):
    results = [
        Result(
            case=CASE,
            setting=None if contender == "megatron-fused" else setting,
            contender=contender,
            time={"warm": Timing(median_ms=ms, min_ms=ms, max_ms=ms, repeats=1, gb_per_s=1)},
        )
        for contender, ms in {
            "ours": 10,
            "megatron-fused": 25,
            "ours-mixin": 11,
            "ours-penalties": 34,
        }.items()
    ]
    assert [v.outcome for v in targets.evaluate(results) if "warm" in v.target] == outcomes
