"""vLLM's own logprobs, through the mixin and the real model."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from snippets import ROOT
from torch.nn.utils.rnn import pad_sequence

import nemo_logprobs
from nemo_logprobs import KeptSets
from nemo_logprobs.metrics import mismatch_metrics
from nemo_logprobs.policy import SamplingLogprobsMixin
from nemo_logprobs.rollouts import read_rollouts

DATA = Path(__file__).parents[2] / "data"
RECORDINGS = {
    "v0": Path(nemo_logprobs.__file__).parent / "data" / "v0_float32.jsonl",
    "v1": DATA / "v1_float32_all.jsonl",
    "v1-raw": DATA / "v1_raw_float32.jsonl",
}


@pytest.fixture(scope="module")
def logits_of():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    hidden = functools.cache(lambda ids: model.model(torch.tensor([ids]), use_cache=False).last_hidden_state)
    return torch.no_grad()(lambda ids: model.lm_head(hidden(tuple(ids))))


def require_healthy(pairs, dtype):
    """By the limits in the docs. Each pair is a completion's logprobs: the trainer's and the sampler's."""
    trainer, sampler = (pad_sequence(side, batch_first=True) for side in zip(*pairs, strict=True))
    mask = pad_sequence([torch.ones_like(ours) for ours, _ in pairs], batch_first=True)
    metrics = mismatch_metrics(trainer, sampler, mask)
    page = (ROOT / "docs/own-loop.md").read_text()
    rows = re.findall(r"^\| `(\w+)`[^|]*\| ([\d.e-]+) \| ([\d.e-]+) \|", page, re.MULTILINE)
    assert len(rows) == 7
    for name, float32, bfloat16 in rows:
        assert abs(metrics[name]) < float(float32 if dtype == "float32" else bfloat16), name


@pytest.mark.filterwarnings("ignore:.*raw_logprobs")
@pytest.mark.parametrize("recording", RECORDINGS)
@pytest.mark.parametrize("completion", range(8))
@pytest.mark.slow
@pytest.mark.sample(0, total=4)
def test_every_setting_matches(logits_of, recording, completion):
    worker, errors, pairs = SamplingLogprobsMixin(), {}, []
    lines = RECORDINGS[recording].read_text().splitlines()  # Each setting's lie together.
    each = max(len(lines) // 9, 1)
    for row in map(json.loads, lines[completion % each :: each]):
        worker.cfg = {"generation": {**row["sampling_params"], "eos_token_id": row["eos_token_id"]}}
        worker.sampling_overrides = {
            key: row[key] for key in ("engine_kind", "engine_version", "logprobs_mode")
        }
        prompt, ids = row["prompt_token_ids"], row["prompt_token_ids"] + row["token_ids"]
        logits, mask = logits_of(ids), torch.arange(len(ids))[None] >= len(prompt)
        expected = torch.tensor([[0.0] * len(prompt) + row["logprobs"]])
        for tempered in (False, True):
            given = logits / (row["sampling_params"]["temperature"] or 1) if tempered else logits
            out = worker.compute_logprobs(
                given, torch.tensor([ids]), token_mask=mask, tempered=tempered, distribution="reported"
            )
            assert out.in_support.all()
            errors.setdefault(row["setting"], []).append((out.logprobs - expected).abs().max())
            pairs.append((out.logprobs[mask], expected[mask]))
    require_healthy(pairs, "float32")
    worst = {setting: torch.stack(values).max().item() for setting, values in errors.items()}
    assert {"penalties", "min_tokens"} < worst.keys()
    assert all(error < 1e-4 for error in worst.values()), worst


@torch.no_grad()
@pytest.mark.slow
def test_replaying_vllms_sets_leaves_no_token_outside_and_lowers_the_error():
    """In bfloat16, from vLLM's Triton sampler, and through the fused head."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    worker, replayed, recomputed = SamplingLogprobsMixin(), [], []
    worker.sampling_overrides = {"logprobs_mode": "processed_logprobs"}
    for rollout in read_rollouts(DATA / "v1_kept_sets_bfloat16.jsonl.gz"):
        if not rollout.sampling_mask:
            continue
        worker.cfg = {"generation": {**rollout.sampling_params, "eos_token_id": rollout.eos_token_id}}
        ids = torch.tensor([rollout.prompt_token_ids + rollout.token_ids])
        mask = torch.arange(ids.shape[1])[None] >= len(rollout.prompt_token_ids)
        hidden = model.model(ids, use_cache=False).last_hidden_state
        for pairs, kept in ((recomputed, None), (replayed, KeptSets.from_lists(rollout.sampling_mask))):
            out = worker.compute_logprobs(
                hidden, ids, token_mask=mask, weight=model.lm_head.weight, kept=kept
            )
            pairs.append((out.logprobs[mask], torch.tensor(rollout.logprobs)))
        assert out.in_support.all()
        assert out.num_kept[mask].tolist() == [len(ids) for ids in rollout.sampling_mask]
    with_sets, without = (torch.cat([(a - b).abs() for a, b in pairs]) for pairs in (replayed, recomputed))
    assert len(with_sets) > 500
    assert with_sets.sum() < 0.9 * without.sum()
    # Only with its sets: this sampler drops some tokens that its settings keep, which is a real mismatch.
    require_healthy(replayed, "bfloat16")
