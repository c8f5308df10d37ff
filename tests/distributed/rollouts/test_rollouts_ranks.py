"""One engine for several ranks, and one file."""

import json
import sys

import pytest
import rollouts_checkpoint
import torch
import torch.distributed as dist

from nemo_logprobs import cli
from nemo_logprobs.rollouts import (
    CollectiveEngine,
    TransformersEngine,
    dump_batch,
    read_rollouts,
    write_rollouts,
)

PROMPTS = [["first", [{"role": "user", "content": "Hi"}], [7, 8]], ["second"]]
COUNTS = [[2, 0, 3], [9]]
SETTING = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "max_tokens": 20, "min_tokens": 20, "seed": 0}

pytestmark = pytest.mark.sizes(2)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return rollouts_checkpoint.save(tmp_path_factory.mktemp("tiny"))


def generate_and_score(group, checkpoint):
    rank, loads = dist.get_rank(group), []

    def load():
        loads.append(rank)
        return TransformersEngine(checkpoint, device="cpu")

    with CollectiveEngine(load, group=group, src=1) as engine:
        alike = engine.generate(PROMPTS[rank], n=COUNTS[rank], **SETTING)
        apart = engine.generate(torch.full((rank, 2), 9), n=2, temperature=1 + rank, max_tokens=2)
        return alike, apart, engine.score(alike[: rank + 1]), loads


@pytest.fixture(scope="module")
def results(pool, checkpoint):
    return pool.run(2, generate_and_score, checkpoint)


def test_each_rank_gets_its_own_rollouts_in_order(pool, size, results, checkpoint):
    (first, none, scored, loads), (second, hot, two_scored, other_loads) = results
    with TransformersEngine(checkpoint, device="cpu") as engine:
        alone = engine.generate(PROMPTS[0] + PROMPTS[1], n=COUNTS[0] + COUNTS[1], **SETTING)
    assert [[r.token_ids for r in part] for part in (first, second)] == [
        [r.token_ids for r in part] for part in (alone[:5], alone[5:])
    ]
    assert (none, [r.sampling_params["temperature"] for r in hot]) == ([], [2, 2])
    assert [r.token_ids for r in scored + two_scored] == [r.token_ids for r in first[:1] + second[:2]]
    assert (loads, other_loads) == ([], [1])


@pytest.mark.own_processes
@pytest.mark.slow
def test_the_rollouts_match_ours_on_two_ranks(checkpoint, request, tmp_path):
    rollouts = [rollout for result in request.getfixturevalue("results") for rollout in result[0]]
    write_rollouts(tmp_path / "all.jsonl", rollouts)
    assert cli.main(["parity", f"{tmp_path}/all.jsonl", "--tp=2", f"--json={tmp_path}/report.json"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["tokens"], report["outside"]) == ("match", 280, 0)


def fail(group, checkpoint):
    """Each failure's message, and then the size of a call that works."""
    rank, messages = dist.get_rank(group), []
    engine = CollectiveEngine(lambda: TransformersEngine(checkpoint, device="cpu"), group=group)
    for call in (
        lambda: CollectiveEngine(lambda: TransformersEngine("./absent"), group=group).generate(["a"]),
        lambda: engine.generate(["a"], top_p=2 if rank else 1),
        lambda: engine.generate([None] * rank),
        lambda: engine.generate(["a" * (1 + 99 * rank)]),
        lambda: engine.generate(["a"], max_tokens=1, progress=lambda *_: 1 / 0),
    ):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            call()
        messages.append(str(caught.value))
    with pytest.raises(RuntimeError if rank else SystemExit):
        CollectiveEngine(sys.exit, group=group).generate(["a"])
    return messages, len(engine.generate(["a"], max_tokens=1))


def test_a_failure_reaches_every_rank(pool, size, checkpoint):
    (messages, count), other = pool.run(size, fail, checkpoint)
    assert other == (messages, count) and count == 1
    causes = ["Cannot load", "rank 1: top_p is 2", "rank 1: Prompt 0", "Prompt 1 ('aaa", "ZeroDivisionError"]
    assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 5


def dump(group, path):
    ids = torch.full((2, 3000), dist.get_rank(group))  # each line is longer than a buffer or a pipe's atom
    dist.barrier(group)
    return sum(dump_batch(path, ids, torch.ones(2, 2999), -ids[:, 1:].float()) for _ in range(5))


@pytest.mark.sizes(3)
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_ranks_dump_to_one_file(pool, size, tmp_path, name):
    assert pool.run(size, dump, tmp_path / name) == [10] * size
    lines = [(r.token_ids, r.logprobs) for r in read_rollouts(tmp_path / name)]
    assert sorted(lines) == [([rank] * 2999, [-rank] * 2999) for rank in range(size) for _ in range(10)]
