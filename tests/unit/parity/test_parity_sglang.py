"""The checker on SGLang's rollouts: where top-p is measured, and its order of logits processors."""

import pytest
import torch
from tiny_models import changed, draw, rescored, tiny_model

from nemo_logprobs.parity import check_parity

VLLM = {"temperature": 1.25, "top_k": 5, "top_p": 0.75}
SGLANG = VLLM | {"top_p_first": True}


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=600, std=0.9)


def sampled(model, params, engine_kind):
    torch.manual_seed(1)
    return changed(draw(model, 20, params, count=4), sampling_params=VLLM, engine_kind=engine_kind)


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "words", "flag"),
    [("v1", VLLM, SGLANG, "measured before", False), ("slime", SGLANG, VLLM, "measured after", True)],
)
def test_a_trainer_that_measures_top_p_elsewhere(model, kind, right, wrong, words, flag):
    rollouts = sampled(model, right, kind)
    report = check_parity(rescored(model, rollouts, right, "trainer_logprobs"), model=model).to_dict()
    assert (report["verdict"], report["warnings"]) == ("match", [])
    assert report["settings"][0]["setting"] == "T=1.25 k=5 p=0.75"

    found = check_parity(rescored(model, rollouts, wrong, "trainer_logprobs"), model=model).diagnosis
    assert (found["sampler"]["cause"], found["trainer"]["cause"]) == ("none", "top_p_first")
    assert words in found["trainer"]["summary"] and f"top_p_first={flag}" in found["trainer"]["remedy"]


@pytest.mark.parametrize(("top_k", "told_apart"), [(15, True), (100, False)])
def test_an_order_is_confirmed_only_if_16_bits_rule_out_the_other(top_k, told_apart):
    """With a top-k that drops next to no mass, min-p last and top-p first are nearly one distribution."""
    model = tiny_model(vocab_size=600, std=0.9).bfloat16()
    stated = {"temperature": 1.0, "top_k": top_k, "top_p": 0.8, "min_p": 0.1}
    torch.manual_seed(1)
    rollouts = draw(model, 40, stated | {"min_p_last": True}, count=16)
    report = check_parity(changed(rollouts, sampling_params=stated, dtype="bfloat16"), model=model)
    found = report.diagnosis["sampler"]
    assert found["cause"] in (["min_p_order"] if told_apart else ["min_p_order", "top_p_first"])
    assert (found["confirmed"], "both fit" in found["summary"]) == (told_apart, not told_apart)


def test_sglangs_own_logprobs_have_no_filter(model):
    rollouts = rescored(model, sampled(model, SGLANG, "sglang"), {"temperature": 1.25})
    found = check_parity(rescored(model, rollouts, VLLM, "trainer_logprobs"), model=model).diagnosis
    assert (found["sampler"]["cause"], found["trainer"]["cause"]) == ("unfiltered", "top_p_first")
    assert "return_sampling_mask" in found["sampler"]["remedy"]


def test_sglangs_users_are_not_told_to_set_vllms_option(model):
    drawn = sampled(model, SGLANG, "sglang")
    sound = check_parity(rescored(model, drawn, {"temperature": 1.25}), model=model)
    raw = check_parity(rescored(model, drawn, {}), model=model)
    assert sound.verdict == "match" and "return_sampling_mask" in sound.to_dict()["warnings"][0]
    assert "SGLANG_RETURN_ORIGINAL_LOGPROB" in raw.diagnosis["sampler"]["remedy"]
    assert "logprobs_mode" not in str(sound) + str(raw)


def with_sglangs_edits(model, repetition):
    """Frequency first, then the repetition penalty on the output alone, then the bias."""
    torch.manual_seed(2)
    ids, logprobs = [1, 3, 7], []
    for _ in range(40):
        logits = model(torch.tensor([ids])).logits[0, -1].double()
        counts = torch.bincount(torch.tensor(ids[3:], dtype=torch.int64), minlength=600)
        logits -= 0.25 * counts
        logits = (logits / repetition).where(logits > 0, logits * repetition).where(counts > 0, logits)
        logits[7] += 12
        ids.append(int(logits.softmax(0).multinomial(1)))
        logprobs.append(logits.log_softmax(0)[ids[-1]].item())
    assert 7 in ids[3:-10]
    params = {"frequency_penalty": 0.25, "repetition_penalty": 1.25, "logit_bias": {"7": 12}}
    origin = {"dtype": "float32", "engine_kind": "sglang", "sampling_params": params}
    return [origin | {"prompt_token_ids": ids[:3], "token_ids": ids[3:], "logprobs": logprobs}]


def test_sglangs_edits_are_scored_and_fitted(model):
    assert check_parity(with_sglangs_edits(model, 1.25), model=model).verdict == "match"
    entry = check_parity(with_sglangs_edits(model, 1.5), model=model).diagnosis["sampler"]
    assert (entry["cause"], entry["fitted"]) == ("penalty", {"repetition_penalty": 1.5})
