"""What SGLang draws and reports, against the mixin on two ranks, which gets the logits that SGLang had."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist

from nemo_logprobs import KeptSets, cli, kept_sets
from nemo_logprobs.distributed import launch
from nemo_logprobs.policy import SamplingLogprobsMixin, load_sampling
from nemo_logprobs.rollouts import read_rollouts, to_tensors, write_rollouts

VOCAB, END, STEPS = 49152, 2, 10
PROMPTS = ["The night ferry was late, and", "one one two two one one two", "Dear committee,"]
FILTERS = {"top_k": 20, "top_p": 0.9, "min_p": 0.01}
# The biased tokens are " the", " one" and the end of text, which min_tokens holds back.
EDITS = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.9, "min_tokens": 8}
EDITS["logit_bias"] = {260: 2.5, 582: 4.0, END: 14.0}
CASES = {
    "top_k": {"temperature": 0.8, "top_k": 20},
    "top_p": {"temperature": 0.7, "top_k": VOCAB, "top_p": 0.8},
    "min_p": {"temperature": 1.2, "top_k": VOCAB, "min_p": 0.05},
    "together": {"temperature": 0.9, **FILTERS},
    "penalties": {"temperature": 0.8, **EDITS},
    "everything": {"temperature": 1.1, **FILTERS, **EDITS},
    "ties": {"temperature": 0.9, **FILTERS},
    "argmax": {"temperature": 0.7, "top_k": 1, "repetition_penalty": 1.3},
}


@pytest.fixture(scope="module")
def drawn(server):
    """Each case's rollouts."""
    cases = {}
    for seed, (name, settings) in enumerate(CASES.items()):
        if name == "ties":
            (server.folder / "round").touch()
        rollouts = server.client.generate(PROMPTS, max_tokens=STEPS, seed=seed, **settings)
        (server.folder / "round").unlink(missing_ok=True)
        cases[name] = rollouts
    return cases


def steps_of(rollout, folder):
    seed = rollout.sampling_params["seed"]
    return [torch.load(folder / f"{seed}-{step}.pt") for step in range(len(rollout.token_ids))]


def logits_of(rollouts, folder):
    """Laid out as `to_tensors` lays out the ids: row s predicts token s + 1."""
    prompt = max(len(rollout.prompt_token_ids) for rollout in rollouts)
    logits = torch.zeros(len(rollouts), prompt + max(len(r.token_ids) for r in rollouts), VOCAB)
    for row, rollout in enumerate(rollouts):
        for step, (values, _) in enumerate(steps_of(rollout, folder)):
            logits[row, prompt - 1 + step] = values
    return logits


def score(_device, cases, folder):
    """As a trainer's worker would, with half of the vocabulary on each rank."""
    warnings.filterwarnings("ignore", ".*logprobs leave out")
    results = {}
    for name, rollouts in cases.items():
        worker, batch = SamplingLogprobsMixin(), to_tensors(rollouts)
        engine = {"engine_kind": "sglang", "sampling_backend": "pytorch", "eos_token_id": END}
        worker.cfg = {"generation": CASES[name] | engine}
        ids, mask, group = batch["input_ids"], batch["assistant_mask"], dist.group.WORLD
        shard = logits_of(rollouts, folder).chunk(2, dim=-1)[dist.get_rank()]
        calls = {"reported": {"distribution": "reported"}, "drawn": {}}
        if rollouts[0].sampling_mask:
            kept = KeptSets.from_lists(each for rollout in rollouts for each in rollout.sampling_mask)
            calls["replayed"] = {"distribution": "drawn", "kept": kept}
        for call, options in calls.items():
            out = worker.compute_logprobs(shard, ids, token_mask=mask, group=group, **options)
            results[name, call] = out.logprobs[mask], out.num_kept[mask], out.in_support[mask]
        if name not in ("penalties", "everything", "argmax"):  # kept_sets has no logits processors
            targets = ids.masked_fill(~mask, -100).roll(-1, 1)
            sampling = load_sampling(worker.cfg["generation"]).drawn
            sets = kept_sets(shard, sampling, targets=targets, group=group)
            results[name, "sets"] = sets[targets != -100].to_lists()
    return results


@pytest.fixture(scope="module")
def ours(server, drawn):
    return launch.run(score, drawn, server.folder, ranks=2)


def joined(rollouts, field):
    return [value for rollout in rollouts for value in getattr(rollout, field)]


@pytest.mark.parametrize("name", CASES)
def test_our_logprobs_are_those_that_it_reports_and_draws_from(server, drawn, ours, name):
    """Its float32 softmax on a CPU sums to as much as 1 + 2e-5, which shifts all that it reports for the row.

    That excess is measured and taken off. It cancels in the logprobs over a kept set.
    """
    rollouts = drawn[name]
    excess = torch.tensor([value for rollout in rollouts for _, value in steps_of(rollout, server.folder)])
    theirs = dict.fromkeys(["reported", "drawn"], ("logprobs", excess))
    if name != "penalties":
        theirs |= dict.fromkeys(["drawn", "replayed"], ("sampling_mask_logprobs", 0))
        assert ours[name, "drawn"][1].tolist() == list(map(len, joined(rollouts, "sampling_mask")))
    for call, (field, shift) in theirs.items():
        logprobs, _, in_support = ours[name, call]
        errors = torch.tensor(joined(rollouts, field)) - logprobs
        error = (errors - shift).abs().max()
        print(f"{name}, {call}: greatest error {error:.1e}, or with the excess {errors.abs().max():.1e}")
        assert error < 1e-5 and in_support.all()


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p", "together"])
def test_our_kept_sets_are_its_sets(drawn, ours, name):
    assert list(map(set, ours[name, "sets"])) == list(map(set, joined(drawn[name], "sampling_mask")))


def test_with_ties_our_sets_have_the_same_logits(server, drawn, ours):
    rollouts, cut = drawn["ties"], 0
    rows = logits_of(rollouts, server.folder)[to_tensors(rollouts)["assistant_mask"].roll(-1, 1)]
    for row, one, other in zip(rows, ours["ties", "sets"], joined(rollouts, "sampling_mask"), strict=True):
        assert sorted(row[one].tolist()) == sorted(row[other].tolist())
        cut += (row >= row[other].min()).sum() > len(other)
    assert cut > 0


def test_the_cases_tell_sglangs_rules_from_vllms(server, drawn):
    """Or the tests above could pass with the wrong ones."""
    rollouts = drawn["together"]
    rows = logits_of(rollouts, server.folder)[to_tensors(rollouts)["assistant_mask"].roll(-1, 1)]
    as_vllm = kept_sets(rows, load_sampling(CASES["together"], engine_kind="v1").drawn)
    assert as_vllm.counts.tolist() != list(map(len, joined(rollouts, "sampling_mask")))
    edited = drawn["penalties"] + drawn["everything"]
    assert any(582 in rollout.token_ids[:-1] for rollout in edited)  # from then on, penalised and biased
    assert any(rollout.token_ids[8:] == [END] for rollout in edited)


def test_record_and_then_parity_give_a_match(server, drawn, tmp_path):
    """The checker runs the model itself, in transformers."""
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = [f"--url={server.url}", f"--prompts={tmp_path}/prompts.txt", "--top-p=0.9", "--temperature=0.7"]
    assert cli.main(["record", *flags, "--max-tokens=4", f"--output={tmp_path}/all.jsonl"]) == 0
    write_rollouts(tmp_path / "all.jsonl", drawn["together"] + drawn["everything"], mode="a")
    status = cli.main(["parity", f"{tmp_path}/all.jsonl", "--tp=1", f"--json={tmp_path}/report.json"])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["verdict"]) == (0, "match")
    assert report["tokens"] == len(joined(read_rollouts(tmp_path / "all.jsonl"), "token_ids"))
    assert report["max_abs_error"] < 1e-4
