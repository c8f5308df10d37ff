"""vLLM V0's own logprobs, from the real model's logits and hidden states, through the compiled kernels."""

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
def head_of():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model.requires_grad_(False)
    hidden = functools.cache(lambda ids: model.model(torch.tensor([ids]), use_cache=False).last_hidden_state)
    return lambda ids: (hidden(tuple(ids)), model.lm_head.weight)


def score(group, rollout, logits, ids, weight=None, backend="triton"):
    """With `weight`, the "logits" are hidden states, and there is no group."""
    device = "cpu" if executor.is_on() or backend == "numba" else "cuda"
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {**rollout["sampling_params"], "eos_token_id": rollout["eos_token_id"]}}
    worker.sampling_overrides = {"engine_kind": "v0"}
    mask = torch.arange(ids.shape[1])[None] >= len(rollout["prompt_token_ids"])
    if weight is None:
        logits, options = Shards(logits.shape[-1], group).take(logits), {"group": group}
    else:
        options = {"weight": weight.to(device)}
    logits, ids, mask = (tensor.to(device) for tensor in (logits, ids, mask))
    with counting() as counts:
        out = worker.compute_logprobs(logits, ids, token_mask=mask, backend=backend, **options)
    assert counts.kernels or not executor.is_on() or backend == "numba"
    assert out.in_support.all()
    return out.logprobs[mask].cpu()


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("line", range(len(ROLLOUTS)), ids=lambda line: f"{ROLLOUTS[line]['setting']}-{line}")
@pytest.mark.sample(2, total=36)
def test_every_token_matches(pool, size, head_of, line):
    rollout = ROLLOUTS[line]
    ids = rollout["prompt_token_ids"] + rollout["token_ids"]
    # Each rollout meets both of the executor's orders, one at each size.
    with executor.settings(reverse=(line + size) % 2) if executor.is_on() else contextlib.nullcontext():
        ranks = pool.run(size, score, rollout, torch.nn.functional.linear(*head_of(ids)), torch.tensor([ids]))
    for logprobs in ranks:
        torch.testing.assert_close(logprobs, torch.tensor(rollout["logprobs"]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("line", range(len(ROLLOUTS)), ids=lambda line: f"{ROLLOUTS[line]['setting']}-{line}")
@pytest.mark.sample(2, total=12)
def test_so_does_the_fused_head(head_of, line, backend):
    rollout = ROLLOUTS[line]
    ids = rollout["prompt_token_ids"] + rollout["token_ids"]
    hidden, weight = head_of(ids)
    logprobs = score(None, rollout, hidden, torch.tensor([ids]), weight, backend)
    torch.testing.assert_close(logprobs, torch.tensor(rollout["logprobs"]), rtol=0, atol=1e-4)
