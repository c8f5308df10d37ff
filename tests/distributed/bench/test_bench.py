"""The benchmark's baselines, meters and report, at tiny sizes. Nothing here asserts a speed."""

import ctypes
import dataclasses
import datetime
import json
import sys
from types import SimpleNamespace
from unittest import mock

import chart
import pytest
import targets
import torch
import torch.distributed as dist
import variants

import nemo_logprobs
from nemo_logprobs import Sampling, reference
from nemo_logprobs.bench import baselines, inputs, malloc, meters, recorded, report, runner
from nemo_logprobs.bench.contenders import CONTENDERS
from nemo_logprobs.bench.records import SETTINGS, BenchPlan, Case, Collectives, Result, Run, Timing
from nemo_logprobs.bench.team import Failed, Team
from nemo_logprobs.cli import main
from nemo_logprobs.cli.bench import exit_status
from nemo_logprobs.distributed import launch

CPU = torch.device("cpu")
CASE = Case(logits="real", dtype="bfloat16", rows=10, vocab_size=100, shard_bytes=1000)
PLAN = BenchPlan(
    device="cpu",
    ranks=2,
    threads=1,
    rows=[70],
    vocab_size=101,
    dtypes=["bfloat16"],
    settings={"real": ["top-p"]},
    contenders={"real": ["ours"]},
    allocators=["default"],
    repeats=1,
    logits_cache=None,
)


@pytest.fixture(autouse=True)
def own_ranks(monkeypatch):
    """The benchmark changes its processes' malloc for good, so it gets fresh ones even under torchrun."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)


def bench(tmp_path, flags):
    out = tmp_path / "bench.json"
    status = main(["bench", "--repeats", "2", "--json", str(out), *flags.split()])
    return status, json.loads(out.read_text(), parse_constant=pytest.fail)


def check_baselines(device):
    rank, ranks, width = dist.get_rank(), dist.get_world_size(), 70
    columns = slice(rank * width, (rank + 1) * width)
    torch.manual_seed(0)
    # Fewer rows than ranks; then uneven shares, each of more than one chunk.
    for rows in (2, ranks * baselines.CHUNK_ROWS + 4):
        # Rounding makes ties at nearly every cutoff. Targets lie inside, outside and on it.
        logits = (torch.randn(rows, ranks * width) * 6).round() / 2
        ids = logits.argsort(descending=True).gather(1, torch.randint(70, (rows, 1)))[:, 0]
        upstream = torch.randn(rows)
        for sampling in (*SETTINGS.values(), Sampling(top_k=10_000)):
            whole = logits.double().requires_grad_()
            expected = reference.token_logprobs(whole, ids, sampling).logprobs
            gradient = torch.autograd.grad(expected, whole, upstream.double())[0][:, columns]
            for score in (baselines.all_to_all_sort, baselines.all_gather_sort):
                for dtype, rtol in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
                    shard = logits[:, columns].to(dtype).contiguous().requires_grad_()
                    found = score(shard, ids, sampling, dist.group.WORLD)
                    found.backward(upstream)
                    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)
                    torch.testing.assert_close(shard.grad.double(), gradient, rtol=rtol, atol=1e-6)
                    assert torch.equal(shard, logits[:, columns])
                    assert torch.equal(score(shard.detach(), ids, sampling, dist.group.WORLD), found)


def check_shards(device):
    team = Team()
    shard, ids, vocab_size = inputs.load(team, device, PLAN, "synthetic")
    whole, drawn = map(torch.cat, zip(*inputs.generate("synthetic", 70, 101, device), strict=True))
    joined = torch.cat(team.each(lambda: shard), 1)
    assert vocab_size == 101 and joined.shape == (70, 102)
    assert torch.equal(joined[:, :101], whole) and torch.equal(ids, drawn)
    assert joined[:, 101].isneginf().all()


def check_lone_failure(device):
    team = Team(datetime.timedelta(seconds=2))

    def total(broken_rank):
        if team.rank == broken_rank:
            raise MemoryError("no room")
        one = torch.ones(1)
        dist.all_reduce(one, group=team.group)
        return one.item()

    with pytest.raises(Failed, match="MemoryError: no room") as caught:
        team.each(total, 1)
    assert caught.value.status == "failed"
    assert team.each(total, None) == [team.size] * team.size
    with pytest.raises(Failed, match="no_such_package") as caught:
        team.each(__import__, "no_such_package")
    assert caught.value.status == "absent"


def check_on_ranks(device):
    check_baselines(device)
    check_shards(device)
    check_lone_failure(device)


@pytest.mark.slow
def test_baselines_shards_and_a_failure_on_one_rank():
    launch.run(check_on_ranks, ranks=3, threads=1)


def check_peaks(device):
    import numba
    import numpy as np

    size, libc = 50_000_000, ctypes.CDLL(None)
    libc.calloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    in_numba = numba.njit(lambda n: np.empty(n, np.uint8))
    in_numba(1)

    def one_after_another():
        for part in range(1, 11):
            torch.ones(size * part // 10, dtype=torch.uint8)

    calls = {
        "never written": (lambda: torch.empty(size, dtype=torch.uint8), size),
        "lazy zeros": (lambda: libc.free(libc.calloc(size, 1)), size),
        "numba": (lambda: in_numba(size), size),
        "many small": (lambda: [torch.ones(size // 100, dtype=torch.uint8) for _ in range(100)], size),
        "one after another": (one_after_another, size),
        "nothing": (lambda: None, 0),
    }
    one_after_another()
    malloc.keep_warm()
    # Holes in a warm heap, where blocks could hide or linger.
    blocks = [torch.ones(size // 2, dtype=torch.uint8) for _ in range(8)]
    del blocks[::2]
    for name, (call, expected) in calls.items():
        assert meters.peak_bytes(call, device) == pytest.approx(expected, abs=size / 100), name


@pytest.mark.slow
def test_peak_memory_sees_every_allocation():
    launch.run(check_peaks, ranks=1, threads=1)


def test_synthetic_kept_sets_resemble_a_model():
    logits, ids = map(torch.cat, zip(*inputs.generate("synthetic", 64, 151_936, CPU), strict=True))
    likeliest = logits.bfloat16().topk(20_000).values
    sizes = reference.kept_mask(likeliest, SETTINGS["top-p"]).sum(1).float()
    assert 3 <= sizes.median() <= 20 and 30 <= sizes.mean() <= 200 and sizes.max() >= 500
    assert 0.4 < (ids == logits.argmax(1)).float().mean() < 0.9


def test_report_of_a_whole_vocabulary_and_a_shard(tmp_path, capsys):
    flags = "--logits synthetic --rows 4 --vocab-size 510 --shard-of 1 4 --allocators default"
    status, found = bench(tmp_path, f"{flags} --contenders ours ours-unchecked all-gather")
    sizes = [(result["case"]["shard_bytes"], result["contender"]) for result in found["results"]]
    assert status == 0 and sizes[2:] == [(4080, "all-gather"), (1024, "ours"), (1024, "ours-unchecked")]
    assert found["results"][-1]["agreement"]["max_abs_error"] == 0
    assert "rank 0 of 4 alone" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.sample(0, variants.in_turn("every contender"))
def test_report_of_every_contender(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Megatron's fused loss runs, without the wait to compile.
    status, found = bench(
        tmp_path, "--logits synthetic randn --rows 16 --vocab-size 512 --settings top-p both --dtypes float32"
    )
    assert status == 0 and found["format_version"] == 2 and found["unavailable"] == {}
    assert found["environment"]["versions"]["torch"] == torch.__version__
    assert found["plan"]["ranks"] == 2 and found["sampling"]["both"]["top_k"] == 20
    assert {r["contender"] for r in found["results"]} == set(CONTENDERS)

    row = 256 * 4
    traffic = {  # Collectives and bytes per token: forward, then backward.
        "all-to-all": [2, row + 4, 1, row],
        "all-gather": [1, row, 0, 0],
        "megatron": [3, 12, 0, 0],
        "megatron-fused": [2, 12, 0, 0],
        "clone": [0, 0, 0, 0],
    }
    text = capsys.readouterr().out
    assert "Not run on randn logits, to save time: all-to-all, all-gather" in text
    for result in found["results"]:
        name = result["contender"]
        if name in ("ours-graph", "compiled", "liger"):
            assert result["status"] == "absent" and f"{name}: absent. {result['reason']}" in text
            continue
        assert result["status"] == "ok", result["reason"]
        assert result["case"]["shard_bytes"] == 16 * row
        assert result["time"]["default"]["repeats"] in ((1, 2) if CONTENDERS[name].slow else (2,))
        assert result["peak_bytes"] is not None and result["no_grad_peak_bytes"] is not None
        counts = [*result["forward"].values(), *result["backward"].values()]
        if name in traffic:
            assert counts == traffic[name]
        else:
            assert counts[0] > 0 and counts[1] > 0 and counts[2:] == [0, 0]
        if result["setting"] and name not in ("ours", "ours-mixin", "ours-penalties"):
            assert result["agreement"]["against"] == "ours" and result["agreement"]["rows_apart"] == 0
    assert "warm" in found["results"][-1]["time"]
    assert {v.target for v in targets.of_json(found)} >= {"bytes per token", "peak memory / shard"}


@pytest.mark.slow
def test_megatron_cannot_spoil_float32_logits():
    launch.run(check_logits_survive, ranks=1, threads=1)


def check_logits_survive(device):
    plan = dataclasses.replace(
        PLAN, dtypes=["float32"], contenders={"randn": ["megatron"]}, settings={"randn": []}
    )
    [[trial]] = runner._trials(Team(), device, plan, "randn")
    before = trial.shards[0].clone()
    trial.prepare()
    assert trial.time() is not None, trial.result.reason
    assert torch.equal(trial.shards[0], before)


@pytest.mark.slow
def test_real_logits_are_the_models_and_are_cached(tmp_path, monkeypatch):
    cache = tmp_path / "logits.pt"
    logits, ids = recorded.logits_and_targets(60, cache)
    # The recording opens with unfiltered rollouts at temperature 1.
    lines = recorded.RECORDING.read_text().splitlines()
    sampled = torch.tensor([value for line in lines[:2] for value in json.loads(line)["logprobs"]][:60])
    torch.testing.assert_close(logits.log_softmax(1)[range(60), ids], sampled, rtol=0, atol=1e-3)

    monkeypatch.setitem(sys.modules, "transformers", None)
    assert torch.equal(recorded.logits_and_targets(50, cache)[0], logits[:50])
    with pytest.raises(ImportError):
        recorded.logits_and_targets(500, cache)


@pytest.mark.slow
def test_report_of_the_fused_head(tmp_path, capsys):
    status, found = bench(tmp_path, "--head 12 --rows 8 --repeats 1 --allocators default")
    results = {(result["case"]["rows"], result["contender"]): result for result in found["results"]}
    times = {name: r["time"]["default"]["median_ms"] for (_, name), r in results.items() if r["time"]}
    verdicts = {v.setting: v.value for v in targets.of_json(found) if v.rows == 8}
    assert status == 0 and verdicts.keys() > {"both", "replayed", "no-filter", "sampled", "flat-sampled"}
    assert verdicts["both"] == min(times["dense"], times["dense-float32"]) / times["both"]
    assert verdicts["frozen"] == times["dense-frozen"] / times["frozen"]
    assert results[12, "both"]["mean_kept"] < 20 <= results[12, "replayed"]["mean_kept"] < 30
    assert results[12, "flat"]["mean_kept"] > 30_000 and results[12, "flat"]["peak_bytes"] > 0
    assert "a weight of 49,152 x 576" in capsys.readouterr().out


def measure_small(device, suite):
    small = {"rows": [4], "settings": {}, "contenders": {}, "hidden_size": 16, "vocab_size": 300}
    with torch.compiler.set_stance("force_eager"):
        return runner.measure(device, dataclasses.replace(PLAN, ranks=1, **small, **suite))


def check_small_suites(device):
    runs = [measure_small(device, suite) for suite in ({"head": 8}, {"divergence": 8}, {"all": True})]
    with mock.patch.object(nemo_logprobs, "linear_token_logprobs", side_effect=MemoryError("no room")):
        return *runs, measure_small(device, {"head": 8})


@pytest.fixture(scope="module")
def small_runs():
    runs = launch.run(check_small_suites, ranks=1, threads=1)
    return dict(zip(("head", "divergence", "all", "broken"), runs, strict=True))


@pytest.mark.slow
def test_the_heads_memory_is_measured_at_its_own_rows_and_a_failure_is_reported(small_runs):
    whole, broken = small_runs["head"], small_runs["broken"]
    results = [result for result in whole.results if result.status == "ok"]
    assert exit_status(whole) == 0 and all(bool(r.time) == (r.case.rows == 4) for r in results)
    assert all((r.peak_bytes is not None) == (r.case.rows == 8) for r in results)
    assert exit_status(broken) == 1 and "both: failed. MemoryError: no room" in report.as_text(broken)
    assert {r.contender for r in broken.results if r.status == "failed"} > {"both", "sampled", "frozen"}


@pytest.mark.slow
def test_the_chart_draws_a_runs_times(small_runs, tmp_path):
    results = [timed("ours", "top-p", 9, 7), timed("megatron-fused", None, 30, 20)]
    runs = Run(plan=PLAN, environment={}, results=results, unavailable={}), small_runs["head"]
    paths = tmp_path / "logits.json", tmp_path / "head.json"
    for path, run in zip(paths, runs, strict=True):
        path.write_text(report.as_json(run))
    on_logits, heads = chart.chart(*paths).axes
    assert [bar.get_width() for bar in on_logits.patches] == [20, 7]
    assert len(heads.patches) >= 4


@pytest.mark.slow
def test_every_public_call_is_timed_beside_plain_torch(small_runs):
    run = small_runs["all"]
    verdicts = {v.setting: v.value for v in targets.of_json(json.loads(report.as_json(run)))}
    public = {name for name in nemo_logprobs.__all__ if name.islower() and not name.startswith("_")}
    assert exit_status(run) == 0 and verdicts.keys() > public | {"mixin"} and all(verdicts.values())


@pytest.mark.slow
def test_report_of_the_divergences(small_runs):
    run = small_runs["divergence"]
    results = {(r.case.rows, r.setting, r.contender): r for r in run.results}
    assert exit_status(run) == 0 and {r.contender for r in run.results if r.status != "ok"} <= {"liger"}
    assert all(results[4, kind, "eager"].agreement.agrees for kind in ("reverse_kl", "jsd"))
    assert results[8, "reverse_kl", "fused"].peak_bytes is not None
    verdicts = {(v.target, v.setting): v.value for v in targets.of_json(json.loads(report.as_json(run)))}
    eager, ours = (results[4, "jsd", name].time["default"].median_ms for name in ("eager", "divergence"))
    assert verdicts["eager / divergence, time", "jsd"] == eager / ours
    assert verdicts["two heads / fused-both, time", "reverse_kl"] > 0
    text = report.as_text(run)
    assert "speed-up" in text and "GB/s" not in text and "no_grad" not in text


@pytest.mark.slow
def test_missing_model_is_reported(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    status, found = bench(tmp_path, "--logits real --contenders clone")
    assert status == 2 and found["results"] == []
    assert f"No real logits: {found['unavailable']['real logits']}" in capsys.readouterr().out


def timed(contender, setting, default, warm, **figures):
    time = {
        name: Timing(median_ms=ms, min_ms=ms, max_ms=ms, repeats=1, gb_per_s=1)
        for name, ms in (("default", default), ("warm", warm))
    }
    return Result(**{"case": CASE, "setting": setting, "contender": contender, "time": time, **figures})


def test_targets_are_ratios_within_the_run():
    forward, backward = Collectives(count=3, bytes_per_token=2049), Collectives(count=0, bytes_per_token=0)
    results = [
        timed("ours", "top-p", 20, 10, peak_bytes=1100, forward=forward, backward=backward),
        timed("ours-torch", "top-p", 100, 100),
        timed("all-to-all", "top-k", 1, 1),
        timed("all-to-all", "top-p", 600, 600),
        timed("clone", None, 1, 1, case=dataclasses.replace(CASE, dtype="float32")),
        timed("clone", None, 10, 1),
        timed("megatron-fused", None, 40, 20),
    ]
    assert {v.target: (v.value, v.outcome) for v in targets.evaluate(results)} == {
        "ours / clone, time": (2, "met"),
        "megatron-fused / ours, time": (2, "missed"),
        "megatron-fused / ours, warm time": (2, "met"),
        "peak memory / shard": (1.1, "met"),
        "peak memory / shard, no_grad": (None, "not measured"),
        "bytes per token": (2049, "missed"),
        "collectives in backward": (0, "met"),
        "all-to-all / ours-torch, time": (6, "met"),
    }
    longer = timed("ours", "top-p", 300, 1, case=dataclasses.replace(CASE, rows=100), peak_bytes=11_000)
    scaling = [(v.value, v.outcome) for v in targets.evaluate([results[0], longer]) if "per row" in v.target]
    assert scaling == [(1.5, "missed"), (1, "met")]


@pytest.mark.parametrize(
    ("errors", "agrees"), [([1e-5] * 200, True), ([0.1], True), ([0.1] * 3, False), ([torch.nan], False)]
)
def test_disagreement_fails_the_run(errors, agrees):
    values = torch.zeros(2, 200)
    values[1, : len(errors)] = torch.tensor(errors)
    results = [timed(name, "top-p", 1, 1) for name in ("ours", "all-gather")]
    runner.compare([SimpleNamespace(result=r, values=v) for r, v in zip(results, values, strict=True)])
    run = Run(plan=PLAN, environment={"versions": {}, "gpu": "any"}, results=results, unavailable={})
    assert exit_status(run) == (0 if agrees else 1)
    assert ("DISAGREES" in report.as_text(run)) != agrees
    assert json.loads(report.as_json(run))["results"][1]["agreement"]["agrees"] == agrees


def test_bad_input_is_refused_before_any_work(tmp_path, capsys):
    notes = tmp_path / "notes.txt"
    notes.write_text("precious")
    for flags, message in [
        (["--logits-cache", str(notes)], "is not a logits cache"),
        (["--json", str(tmp_path / "nowhere" / "out.json")], "a folder that exists"),
        (["--device", "cuda", "--allocators", "warm"], "is for --device cpu"),
        (["--head", "--tp", "2"], "Leave out"),
        (["--head", "--divergence"], "Give one of them"),
        (["--hidden-size", "64"], "with --head, --divergence or --all"),
        (["--all", "--vocab-size", "64"], "--vocab-size needs --hidden-size"),
        (["--shard-of", "8", "--tp", "2"], "one rank alone"),
        (["--head", "--backend", "numba"], "Leave them out"),
        (["--cost-model", "128"], "scripts/cost_model.py"),
    ]:
        assert main(["bench", *flags]) == 2
        assert message in capsys.readouterr().err
    assert notes.read_text() == "precious"
    with pytest.raises(SystemExit):
        main(["bench", "--rows", "0"])
    assert "a whole number from 1 up" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    status, found = bench(tmp_path, "--device cuda --logits randn --rows 256 --vocab-size 8192")
    results = {result["contender"]: result for result in found["results"]}
    assert status == 0 and found["environment"]["gpu"]
    assert results["clone"]["peak_bytes"] == 256 * 8192 * 2
    assert results["all-to-all"]["agreement"]["agrees"] and results["compiled"]["status"] == "ok"
