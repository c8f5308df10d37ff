"""vLLM V0's own logprobs, from the real model's logits through the compiled Triton kernels."""

import contextlib
import functools
import json
from pathlib import Path

import executor
import pytest
import torch
from counting import counting

import nemo_logprobs
from nemo_logprobs.conformance.shards import Shards
from nemo_logprobs.policy import SamplingLogprobsMixin

RECORDING = Path(nemo_logprobs.__file__).parent / "data" / "v0_float32.jsonl"
ROLLOUTS = [json.loads(line) for line in RECORDING.read_text().splitlines()]

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def logits_of():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    hidden = functools.cache(lambda ids: model.model(torch.tensor([ids]), use_cache=False).last_hidden_state)
    return torch.no_grad()(lambda ids: model.lm_head(hidden(tuple(ids))))


def score(group, rollout, logits, ids):
    device = "cpu" if executor.is_on() else "cuda"
    worker, shards = SamplingLogprobsMixin(), Shards(logits.shape[-1], group)
    worker.cfg = {"generation": {**rollout["sampling_params"], "eos_token_id": rollout["eos_token_id"]}}
    worker.sampling_overrides = {"engine_kind": "v0"}
    mask = torch.arange(ids.shape[1])[None] >= len(rollout["prompt_token_ids"])
    logits, ids, mask = (tensor.to(device) for tensor in (shards.take(logits), ids, mask))
    with counting() as counts:
        out = worker.compute_logprobs(logits, ids, token_mask=mask, group=group, backend="triton")
    assert counts.kernels or not executor.is_on()
    assert out.in_support.all()
    return out.logprobs[mask].cpu()


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("line", range(len(ROLLOUTS)), ids=lambda line: f"{ROLLOUTS[line]['setting']}-{line}")
@pytest.mark.sample(2, total=48)
def test_every_token_matches(pool, size, logits_of, line):
    rollout = ROLLOUTS[line]
    ids = rollout["prompt_token_ids"] + rollout["token_ids"]
    # Each rollout meets both of the executor's orders, one at each size.
    with executor.settings(reverse=(line + size) % 2) if executor.is_on() else contextlib.nullcontext():
        ranks = pool.run(size, score, rollout, logits_of(ids), torch.tensor([ids]))
    for logprobs in ranks:
        torch.testing.assert_close(logprobs, torch.tensor(rollout["logprobs"]), rtol=0, atol=1e-4)
