"""The cost model: its counters on cases with known answers, and its command."""

import dataclasses
import json

import pytest
import torch
import triton
import triton.language as tl
from cost_model import main
from costs.compiled import in_new_process
from costs.counted import TORCH, Counts, counting
from costs.model import Cost, HotLoop, Model, evaluate
from released import keys, released

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.bench.records import Case

WIDTH = 16_384


@triton.jit
def known(logits, table, out):
    lane = tl.arange(0, 64)
    x = tl.load(logits + lane, mask=lane < 40, other=0) + tl.load(table + lane // 8)
    tl.store(out + lane, x, mask=lane < 5)
    tl.atomic_add(out + lane % 2, x, mask=lane < 7)


def count_cases():
    logits, table = torch.zeros(64, dtype=torch.int16), torch.zeros(8, dtype=torch.int32)
    with counting(logits) as counts:
        known[(3,)](logits, table, torch.empty(64, dtype=torch.int64).fill_(0))
        table[2:].view(2, 3).neg()
    found = {"known": dict(counts)}

    flat = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
    peaked = flat.index_fill(1, torch.tensor([100]), 60)
    for name, rows, target in (("flat", flat, 100), ("peaked", peaked, 100), ("ignored", flat, -100)):
        leaf = rows.bfloat16().requires_grad_()
        with counting(leaf) as counts:
            targets = torch.full((2,), target)
            out = token_logprobs(leaf, targets, Sampling(top_p=0.95), check=False, backend="triton")
            torch.autograd.grad(out.logprobs.sum(), leaf)
        found[name] = dict(counts)
    return found


@pytest.fixture(scope="module")
def counted():
    return in_new_process(count_cases, interpret=True)


@pytest.mark.slow
def test_counts_of_a_known_kernel(counted):
    assert counted["known"] == {
        "known": Counts(
            launches=1,
            logit_bytes_loaded=3 * 40 * 2,
            other_bytes_loaded=3 * 8 * 4,
            bytes_stored=3 * 5 * 8,
            atomics=3 * 7,
            atomic_bytes=3 * 7 * 8,
        ),
        TORCH: Counts(launches=2, other_bytes_loaded=6 * 4, bytes_stored=64 * 8 + 6 * 4),
    }


@pytest.mark.slow
def test_dead_blocks_and_ignored_rows_are_not_read(counted):
    def reads(name):
        return sum(counts.logit_bytes_loaded for counts in counted[name].values()) / (2 * WIDTH * 2)

    assert reads("ignored") == 0
    assert 1 < reads("peaked") < 1.05
    assert 4 < reads("flat") < 6  # The maxima, the first histogram, the sums and the gradient read it all.
    assert counted["ignored"]["backward"].bytes_stored == 2 * WIDTH * 2


def test_verdicts_follow_the_counts():
    def outcomes(kind, setting, shards):
        case = Case(logits=kind, dtype="bfloat16", rows=1, vocab_size=50, shard_bytes=100)
        half = Counts(launches=2, bytes_stored=round(50 * shards))
        found = Cost(
            case=case, setting=setting, kernels={"a": half, "b": half}, checked_launches=31, passes={"f": 1}
        )
        loop = HotLoop(
            dtype="bfloat16",
            setting=setting,
            kernel="a",
            function="f",
            registers=1,
            instructions_per_logit=25,
            misaligned=False,
        )
        loops = [loop, dataclasses.replace(loop, instructions_per_logit=40, dtype="float32")]
        loops.append(dataclasses.replace(loop, instructions_per_logit=40, function="never_ran"))
        model = Model(triton="", target="", sampled_from=1, costs=[found], loops=loops, unavailable={})
        return [verdict.outcome for verdict in evaluate(model)]

    for kind, setting, bound in (("real", "top-p", 2.5), ("real", "both", 2.5), ("randn", "top-p", 8)):
        assert outcomes(kind, setting, bound) == ["met", "met", "met", "missed"]
        assert outcomes(kind, setting, bound + 0.02)[0] == "missed"


@pytest.mark.slow
def test_command(tmp_path, capsys):
    path = tmp_path / "cost.json"
    flags = f"2 --logits randn --vocab-size {WIDTH} --json {path}"
    assert main(flags.split()) == 0
    document = json.loads(path.read_text())
    assert "not a measurement" in document["label"]
    assert keys(document) >= keys(released("bench_cost_model")) and document["format_version"] == 1
    assert capsys.readouterr().out.startswith(document["label"])

    (found,), loops = document["cost_model"]["costs"], document["cost_model"]["loops"]
    assert found["case"]["shard_bytes"] == 2 * WIDTH * 2
    assert found["passes"]["find_block_max"] == 2 * WIDTH * 2
    assert sum(found["passes"].values()) == sum(
        counts["logit_bytes_loaded"] for counts in found["kernels"].values()
    )
    # The host reads so few targets itself, so checking them launches nothing.
    assert found["checked_launches"] == sum(counts["launches"] for counts in found["kernels"].values())
    assert {loop["kernel"] for loop in loops} == {"forward", "backward"}
    assert {name for name, size in found["passes"].items() if size > WIDTH} <= {
        loop["function"] for loop in loops
    }
    assert all(loop["instructions_per_logit"] > 3 for loop in loops)  # Unpack, compare and keep, at least.
    outcomes = {verdict["target"]: verdict["outcome"] for verdict in document["targets"]}
    assert outcomes["bytes / shard"] == outcomes["launches, check=False"] == "met"


def test_the_head_takes_no_logits(capsys):
    with pytest.raises(SystemExit):
        main(["--head", "--rows", "2"])
    assert "Leave out" in capsys.readouterr().err


@pytest.mark.slow
def test_the_heads_schedules(tmp_path):
    assert main(["--head", "--json", str(tmp_path / "head.json")]) == 0
    costs = {
        each["schedule"]: each for each in json.loads((tmp_path / "head.json").read_text())["head_cost_model"]
    }
    assert [each["products"] for each in costs.values()] == [3, 4, 2, 1, 1, 0]
    assert costs["keep the logits"]["kernel_launches"] == 2
    assert 2 <= costs["top-k"]["sparse_bytes"] < 2.5  # A token reads its weight row, and its hidden state.
    assert 3 <= costs["replayed"]["sparse_bytes"] < 3.5  # Forward reads that row too.
