"""vLLM V0's own logprobs, from the real model's logits through the Triton kernels."""

import json
from pathlib import Path

import executor
import pytest
import torch

import nemo_logprobs
from nemo_logprobs import token_logprobs
from nemo_logprobs.parity.noise import TOLERANCE
from nemo_logprobs.policy import load_sampling

RECORDING = Path(nemo_logprobs.__file__).parent / "data" / "v0_float32.jsonl"
TOKENS = 24


@pytest.fixture(scope="module")
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


def score_some_rows(group, logits, targets, sampling):
    device = "cpu" if executor.is_on() else "cuda"
    logits, targets = (x.tensor_split(group.size())[group.rank()].to(device) for x in (logits, targets))
    # Unchecked, so that the torch backend cannot stand in.
    return token_logprobs(logits, targets, sampling, backend="triton", check=False).logprobs.cpu()


@pytest.mark.sizes(2)
@pytest.mark.parametrize("setting", ["t07_p09", "t06_k20_p095", "k50", "minp005", "t08_k40_p09_minp002"])
def test_the_first_tokens_of_each_filtered_setting_match(pool, size, model, setting):
    row = next(
        row for row in map(json.loads, RECORDING.read_text().splitlines()) if row["setting"] == setting
    )
    sampling = load_sampling({"sampling_params": row["sampling_params"]}, engine_kind="v0").reported
    targets, recorded = (torch.tensor(row[key][:TOKENS]) for key in ("token_ids", "logprobs"))
    with torch.no_grad():
        ids = torch.tensor([row["prompt_token_ids"] + row["token_ids"][: TOKENS - 1]])
        logits = model(ids, use_cache=False, logits_to_keep=TOKENS).logits[0]

    found = torch.cat(pool.run(size, score_some_rows, logits, targets, sampling))
    torch.testing.assert_close(found, recorded, rtol=0, atol=TOLERANCE)
    unfiltered = (logits / sampling.temperature).log_softmax(1)[range(TOKENS), targets]
    assert (unfiltered - recorded).abs().max() > 100 * TOLERANCE  # So the filter matters to these tokens.
