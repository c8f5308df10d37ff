"""What the checker concludes, on a tiny model in this process."""

import copy
import json
import math

import pytest
import torch
from tiny_models import PARAMS, changed, distribution, draw, rescored, tiny_model

from nemo_logprobs import Sampling, reference
from nemo_logprobs.parity import check_parity, examine
from nemo_logprobs.parity.evidence.fit import AS_STATED
from nemo_logprobs.parity.scoring import highlights, stats

COOL = {"temperature": 0.75, "top_p": 0.875}
ALL = COOL | {"top_k": 20, "min_p": 0.1}


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=600, std=0.9)  # peaked, with a tail beyond what a sketch lists


@pytest.fixture(scope="module")
def drawn(model):
    torch.manual_seed(1)
    return {name: draw(model, 30, params, count=8) for name, params in {"cool": COOL, "all": ALL}.items()}


def check(rollouts, model=None, **options):
    report = check_parity(rollouts, model=model, **options).to_dict()
    json.dumps(report, allow_nan=False)
    return report


def causes(report):
    sides = (report["diagnosis"][side] for side in ("sampler", "trainer"))
    return report["verdict"], *(entry and entry["cause"] for entry in sides)


def shifted(rollouts, key, by):
    return [one | {key: torch.tensor(one["logprobs"]).roll(by).tolist()} for one in rollouts]


FAULTS = [
    ("cool", {}, "raw_logprobs", {}),
    ("cool", {"temperature": 0.75}, "unfiltered", {}),
    ("cool", COOL | {"temperature": 0.5625}, "temperature", {"temperature": 0.5625}),
    ("cool", COOL | {"temperature": 1.234}, "temperature", {"temperature": 1.234}),
    ("cool", {"temperature": 0.6}, "temperature", {"temperature": 0.6, "top_p": 1}),
    ("cool", COOL | {"top_k": 3}, "filter", {"top_k": 3}),
    ("cool", COOL | {"top_p": 0.97}, "filter", {"top_p": 0.97}),
    ("cool", COOL | {"min_p": 0.2}, "filter", {"min_p": 0.2}),
    ("cool", {"temperature": 0.9, "top_p": 0.95}, "temperature", {"temperature": 0.9, "top_p": 0.95}),
    ("all", ALL | {"min_p_last": True}, "min_p_order", {}),
    ("cool", COOL | {"repetition_penalty": 1.1}, "penalty", {"repetition_penalty": 1.1}),
    (
        "cool",
        COOL | {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2},
        "penalty",
        {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    ),
]


@pytest.mark.parametrize("side", ["sampler", "trainer"])
@pytest.mark.parametrize(("name", "true", "cause", "fitted"), FAULTS, ids=str)
@pytest.mark.sample(3, total=12)
def test_each_cause_on_each_side(model, drawn, side, name, true, cause, fitted):
    sound = rescored(model, drawn[name], drawn[name][0]["sampling_params"], "trainer_logprobs")
    report = check(
        rescored(model, sound, true, "logprobs" if side == "sampler" else "trainer_logprobs"), model
    )
    assert causes(report) == (
        "mismatch",
        *(cause if one == side else "none" for one in ("sampler", "trainer")),
    )
    assert report["diagnosis"][side]["fitted"] == pytest.approx(fitted, rel=0.01)
    assert report["diagnosis"][side]["remedy"] and side in report["reason"]


@pytest.mark.parametrize("by", [1, -1])
def test_a_shift_of_the_values(model, drawn, by):
    entry = check(shifted(drawn["cool"], "logprobs", by), model)["diagnosis"]["sampler"]
    assert (entry["cause"], entry["fitted"]) == ("shifted", {"shift": by})


def test_labels_that_were_not_shifted(model, drawn):
    ids = torch.tensor([one["prompt_token_ids"] + one["token_ids"] for one in drawn["cool"]])
    values = (model(ids).logits / 0.75).log_softmax(2).gather(2, ids[..., None])[:, 2:, 0].tolist()
    rollouts = [one | {"trainer_logprobs": row} for one, row in zip(drawn["cool"], values, strict=True)]
    entry = check(rollouts, model)["diagnosis"]["trainer"]
    assert entry["cause"] == "shifted" and "neighbouring position" in entry["summary"]


def test_one_token_of_known_logits():
    model = tiny_model("phi", vocab_size=3)
    model.lm_head.weight.zero_()
    model.lm_head.bias.copy_(torch.tensor([2.0, 1.0, 0.0]))
    (one,) = changed(draw(model, 0, {"temperature": 0.5}, prompt=(0,)), token_ids=[1])
    assert causes(check([one | {"logprobs": [-1.407606]}], model)) == ("mismatch", "raw_logprobs", None)
    entry = check([one | {"logprobs": [-2.142932], "trainer_logprobs": [-4.018479]}], model)["diagnosis"][
        "trainer"
    ]
    assert (entry["cause"], entry["fitted"]) == ("temperature", {"temperature": 0.25})
    assert "twice" in entry["summary"]


@pytest.mark.slow
def test_settings_with_different_faults_are_each_named(model, drawn):
    rollouts = rescored(model, drawn["cool"], COOL | {"top_k": 2}) + rescored(model, drawn["all"], {})
    entry = check(rollouts + draw(model, 20, {}), model)["diagnosis"]["sampler"]
    found = {one["cause"]: one["settings"] for one in (entry, *entry["others"])}
    assert found == {"filter": ["T=0.75 p=0.875"], "raw_logprobs": ["T=0.75 k=20 p=0.875 min_p=0.1"]}


def test_the_checkpoints_default_is_named_in_the_users_keys(model, drawn, tmp_path):
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 4}')
    config = tmp_path / "grpo.yaml"
    config.write_text(
        f"policy:\n  model_name: {tmp_path}\n  generation:\n    temperature: 0.75\n    top_p: 0.875\n"
    )
    rollouts = changed(drawn["cool"], sampling_params={})
    entry = check(rescored(model, rollouts, COOL | {"top_k": 4}), config=config)["diagnosis"]["sampler"]
    assert (entry["cause"], entry["fitted"]) == ("filter", {"top_k": 4})
    assert "checkpoint's default" in entry["summary"] and "policy.generation.top_k" in entry["remedy"]
    entry = check(rescored(model, rollouts, {}), config=config)["diagnosis"]["sampler"]
    assert "policy.generation.vllm_cfg.logprobs_mode" in entry["remedy"]


@pytest.mark.parametrize(
    ("sampler", "trainer", "expected"),
    [
        ({}, None, ("match", "none", None)),
        ({}, {}, ("match", "none", "none")),
        ({}, COOL, ("mismatch", "raw_logprobs", "none")),
        ({}, {"temperature": 0.75}, ("mismatch", "raw_logprobs", "unfiltered")),
        (COOL, None, ("mismatch", "temperature", None)),
    ],
)
@pytest.mark.sample(2)
def test_an_engine_that_is_stated_to_be_raw(model, drawn, sampler, trainer, expected):
    rollouts = rescored(model, changed(drawn["cool"], logprobs_mode="raw_logprobs"), sampler)
    report = check(
        rollouts if trainer is None else rescored(model, rollouts, trainer, "trainer_logprobs"), model
    )
    assert causes(report) == expected
    assert any("biased" in text for text in report["warnings"]) == (expected[0] == "match")


@pytest.mark.parametrize(
    ("true", "stated", "words"),
    [
        ({"top_k": 1}, {}, "likelier"),
        ({"temperature": 1.6}, {}, "rarer"),
        ({}, {"top_k": 2}, "would drop"),
        ({}, {"temperature": 0}, "would drop"),
    ],
)
@pytest.mark.sample(1)
def test_tokens_that_are_no_draws_from_the_stated_distribution(model, true, stated, words):
    torch.manual_seed(0)
    rollouts = [one for first in range(10) for one in draw(model, 50, true, prompt=(first,))]
    report = check(changed(rescored(model, rollouts, stated), sampling_params=stated), model)
    assert causes(report) == ("mismatch", "unexplained", None) and words in report["reason"]
    assert report["max_abs_error"] < 1e-4


def test_repeated_rollouts_are_no_new_draws(model):
    likely = changed(rescored(model, draw(model, 10, {"top_k": 1}), {}), sampling_params={})
    assert check(likely * 100, model)["verdict"] == "match"


def other_weights(model, size):
    other = copy.deepcopy(model)
    torch.manual_seed(0)
    other.lm_head.weight += size * torch.randn_like(other.lm_head.weight)
    return other


@pytest.mark.slow
def test_what_an_unexplained_error_suggests(model, drawn):
    def summary(rollouts):
        entry = check(rollouts, model)["diagnosis"]["sampler"]
        assert entry["cause"] == "unexplained"
        return entry["summary"]

    cool = drawn["cool"]
    assert "16-bit rounding" in summary(rescored(copy.deepcopy(model).bfloat16(), cool, COOL))
    assert "tokenizer" in summary([one | {"token_ids": [599 - i for i in one["token_ids"]]} for one in cool])
    assert "exactly 0" in summary([*cool[4:], *changed(cool[:4], logprobs=[0] * 30)])
    assert "one direction" in summary(
        [one | {"logprobs": [x - 0.1 for x in one["logprobs"]]} for one in cool]
    )
    ids = torch.tensor([one["prompt_token_ids"] + one["token_ids"] for one in cool])
    logits = model(ids).logits[:, 1:-1]
    top = distribution(logits.flatten(0, 1), ids.new_zeros(240, 1), 1, COOL).amax(1).view(8, 30).tolist()
    assert "likeliest" in summary([one | {"logprobs": row} for one, row in zip(cool, top, strict=True)])


def test_one_wrong_logprob_is_found(model, drawn):
    rollouts = copy.deepcopy(drawn["cool"])
    rollouts[1]["logprobs"][11] -= 0.01
    report = check(rollouts, model)
    worst = report["worst"]
    assert (*causes(report), worst["line"], worst["index"]) == ("mismatch", "unexplained", None, 2, 11)
    assert worst["computed"] - worst["recorded"] == pytest.approx(0.01, abs=1e-5)
    assert "few tokens" in report["reason"]


@pytest.mark.parametrize(
    ("error", "dtype", "verdict"),
    [
        (5e-5, "float32", "match"),
        (2e-4, "float32", "inconclusive"),
        (5e-5, None, "match"),
        (0.03, None, "inconclusive"),
    ],
)
@pytest.mark.sample(2)
def test_small_errors(model, drawn, error, dtype, verdict):
    rollouts = changed(copy.deepcopy(drawn["cool"]), dtype=dtype)
    rollouts[0]["logprobs"][3] -= error
    assert causes(check(rollouts, model)) == (verdict, "none", None)


@pytest.mark.parametrize("key", ["logprobs", "trainer_logprobs"])
def test_a_missing_logprob_is_never_a_match(model, drawn, key):
    (one,) = rescored(model, drawn["cool"][:1], COOL, "trainer_logprobs")
    report = check([one | {key: [None, -9999, math.nan, *one[key][3:]]}], model)
    assert report["verdict"] == "inconclusive"
    assert (report if key == "logprobs" else report["trainer"])["missing"] == 3


@pytest.fixture(scope="module")
def half(model):
    """Drawn in bfloat16, which the checker's float32 model sees as noise."""
    torch.manual_seed(2)
    return changed(draw(copy.deepcopy(model).bfloat16(), 50, COOL, count=30), dtype="bfloat16")


@pytest.mark.slow
def test_16_bits(model, half):
    report = check(half, model)
    low, high = report["mean_error_interval"]
    assert causes(report) == ("match", "none", None) and low < report["mean_error"] < high
    assert report["max_abs_error"] > 0.03

    few = check(half[:1], model)
    assert few["verdict"] == "inconclusive" and "too few" in few["reason"]
    assert causes(check(shifted(half[:1], "logprobs", 1) + half[1:], model))[:2] == ("mismatch", "shifted")
    entry = check(changed(half, sampling_params=COOL | {"temperature": 0.8}), model)["diagnosis"]["sampler"]
    assert entry["fitted"] == pytest.approx({"temperature": 0.75}, rel=0.02)
    assert causes(check(rescored(other_weights(model, 0.5), half, COOL), model))[:2] == (
        "mismatch",
        "weights",
    )


@pytest.mark.slow
def test_a_trainer_in_16_bits_beside_a_sampler_in_32(model, drawn):
    rollouts = rescored(
        copy.deepcopy(model).bfloat16(), drawn["cool"], {"temperature": 0.75}, "trainer_logprobs"
    )
    entry = check(rollouts, model)["diagnosis"]["trainer"]
    assert entry["cause"] == "unfiltered" and "bfloat16" in entry["summary"]


def with_sets(model, rollouts, sampling):
    for one in rollouts:
        logits = model(torch.tensor([one["prompt_token_ids"] + one["token_ids"]])).logits[0, 1:-1]
        one["sampling_mask"] = [row.nonzero()[:, 0].tolist() for row in reference.kept_mask(logits, sampling)]
    return rollouts


def test_kept_sets_are_replayed_and_compared_with_the_stated_filters(model):
    rollouts = with_sets(model, draw(model, 20, {"top_k": 5}, count=3), Sampling(top_k=5))
    report = check(changed(rollouts, sampling_params={"top_k": 50}), model)
    kept = report["kept_sets"]
    assert (report["verdict"], kept["mean_size"], kept["recomputed_mean_size"]) == ("match", 5, 50)
    assert kept["max_abs_error"] < 1e-4 < 0.01 < kept["recomputed_mean_abs_error"]
    assert "kept sets have 5 tokens" in report["warnings"][0]
    entry = check(changed(rollouts, sampling_params={"top_k": 50, "temperature": 0.9}), model)["diagnosis"][
        "sampler"
    ]
    assert (entry["cause"], entry["fitted"]) == ("temperature", {"temperature": 1})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("sampler", "trainer", "expected"),
    [
        (None, COOL, ("match", "none", "none")),
        (None, {"temperature": 0.75}, ("mismatch", "none", "unfiltered")),
        ({"temperature": 0.75}, COOL, ("mismatch", "unfiltered", "none")),
        (None, COOL | {"temperature": 0.5625}, ("mismatch", "none", "temperature")),
        (None, "shift", ("mismatch", "none", "shifted")),
    ],
)
@pytest.mark.sample(4)
def test_without_a_model(model, drawn, half, dtype, sampler, trainer, expected):
    rollouts = drawn["cool"] if dtype == "float32" else half
    rollouts = rescored(model, rollouts, sampler) if sampler else rollouts
    key = "trainer_logprobs"
    report = check(
        shifted(rollouts, key, 1) if trainer == "shift" else rescored(model, rollouts, trainer, key)
    )
    assert causes(report) == expected and report["model"] is None


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.sample(1)
def test_nearby_weights_do_not_pass_for_rounding(model, with_model):
    torch.manual_seed(3)
    rollouts = changed(draw(other_weights(model, 0.07), 50, {}, count=12), dtype="bfloat16")
    report = (
        check(rollouts, model) if with_model else check(rescored(model, rollouts, {}, "trainer_logprobs"))
    )
    assert report["verdict"] == "inconclusive" and "quantised weights" in report["reason"]


def test_copies_of_a_rollout_are_no_new_evidence(model, half):
    rollouts = rescored(model, half[:2], COOL, "trainer_logprobs")
    once, often = check(rollouts), check(rollouts * 64)
    assert (often["verdict"], often["tokens"]) == ("inconclusive", 64 * once["tokens"])
    assert often["trainer"]["metrics"] == pytest.approx(once["trainer"]["metrics"])
    assert often["mean_error_interval"] == pytest.approx(once["mean_error_interval"])


def test_a_copy_with_another_logprob_is_checked(model, drawn):
    one = drawn["cool"][0] | {"token_ids": [1], "trainer_logprobs": [-1.0]}
    assert check([one | {"logprobs": [-1.0]}, one | {"logprobs": [-2.0]}])["verdict"] == "mismatch"


def test_a_trainer_that_recomputes_other_filters_than_the_sets_have(model):
    rollouts = with_sets(model, draw(model, 20, {"top_k": 5}, count=3), Sampling(top_k=5))
    assert check(rescored(model, rollouts, {"top_k": 5}, "trainer_logprobs"), model)["verdict"] == "match"
    wider = changed(rescored(model, rollouts, {"top_k": 6}, "trainer_logprobs"), sampling_params={"top_k": 6})
    assert causes(check(wider, model)) == ("mismatch", "none", "filter")


def test_a_greedy_rollouts_sets_are_not_replayed(model):
    (one,) = rescored(model, draw(model, 5, {"top_k": 1}), {})
    one |= {"sampling_params": {"temperature": 0}, "sampling_mask": [[token] for token in one["token_ids"]]}
    report = check([one], model)
    assert (report["verdict"], report["warnings"]) == ("match", [])


def test_two_sides_that_agree_on_numbers_that_say_nothing(drawn):
    def both(value):
        return check(changed(drawn["cool"], logprobs=[value] * 30, trainer_logprobs=[value] * 30))

    assert both(0.0)["verdict"] == "inconclusive"
    assert causes(both(0.5)) == ("mismatch", "unexplained", "none")


def test_a_file_that_is_mostly_left_out_is_no_match(model, drawn):
    rollouts = drawn["cool"][:1] + changed(drawn["cool"][1:3], logprobs_mode="raw_logits")
    assert check(rollouts, model)["verdict"] == "inconclusive"


def test_a_misspelt_key_is_pointed_out(model, drawn):
    (note,) = check(changed(drawn["cool"][:1], trainer_logprob=[0] * 30, ref_logprobs=[]), model)["notes"]
    assert "meant as trainer_logprobs" in note


def test_a_vllm_config_describes_transformers_rollouts_too(model, drawn):
    generation = COOL | {"backend": "vllm", "vllm_cfg": {"precision": "fp8"}}
    rollouts = changed(drawn["cool"], sampling_params={}, engine_kind="transformers")
    report = check(rollouts, model, config={"policy": {"generation": generation}})
    assert (report["verdict"], report["engines"]) == ("match", ["transformers"])
    assert "vllm is not checked" in report["notes"][0]
    report = check(changed(rollouts, dtype=None), model, config={"policy": {"generation": generation}})
    assert report["dtype"] == "bfloat16"


def test_the_callers_precision_is_set_aside_and_restored(model, drawn):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert check(drawn["cool"], model)["verdict"] == "match"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_raw_logprobs_without_a_model(model, drawn):
    raw = rescored(model, changed(drawn["cool"], logprobs_mode="raw_logprobs", model="not/loaded"), {})
    report = check(rescored(model, raw, {}, "trainer_logprobs"), use_model=False)
    assert report["verdict"] == "match" and "Both sides" in report["warnings"][0]
    report = check(rescored(model, raw, COOL, "trainer_logprobs"), use_model=False)
    assert causes(report) == ("mismatch", "raw_logprobs", "none")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_raw_trainer_is_not_said_to_have_the_temperature(model, drawn, half, dtype):
    rollouts = drawn["cool"] if dtype == "float32" else half
    assert causes(check(rescored(model, rollouts, {}, "trainer_logprobs")))[2] == "raw_logprobs"
    unbounded = rescored(model, drawn["all"], {"temperature": 0.75}, "trainer_logprobs")
    assert "may lack the temperature" in check(changed(unbounded, dtype=dtype))["reason"]


@pytest.mark.parametrize(
    ("wrong", "words"), [(abs, "above 0"), (math.exp, "above 0"), (lambda _: 0, "exactly 0")]
)
def test_numbers_that_are_no_logprobs_without_a_model(drawn, wrong, words):
    report = check([one | {"trainer_logprobs": list(map(wrong, one["logprobs"]))} for one in drawn["cool"]])
    assert causes(report) == ("mismatch", "none", "unexplained") and words in report["reason"]


def test_kept_sets_that_stand_at_other_tokens(model, half):
    (one,) = draw(model, 3, {"top_k": 1})
    sets = [[token] for token in one["token_ids"]]
    assert not check([one | {"sampling_mask": sets}], model)["warnings"]
    sets[1] = [sets[1][0] ^ 1]
    assert "1 sampled tokens are not in" in check([one | {"sampling_mask": sets}], model)["warnings"][0]
    foreign = [one | {"sampling_mask": [[token ^ 1] for token in one["token_ids"]]} for one in half[:4]]
    assert "do not fit the file's kept sets" in check(foreign, model)["reason"]


def test_the_metrics_are_those_of_the_whole_file(model, half):
    from nemo_logprobs.metrics import mismatch_metrics

    rollouts = rescored(model, half, {}, "trainer_logprobs")
    trainer, sampler = (
        torch.tensor([one[key] for one in rollouts]) for key in ("trainer_logprobs", "logprobs")
    )
    expected, found = mismatch_metrics(trainer, sampler), check(rollouts)["trainer"]["metrics"]
    assert len(found) == 9 and found == pytest.approx({name: expected[name] for name in found}, rel=1e-5)


def test_the_interval_allows_for_errors_that_a_rollout_shares():
    torch.manual_seed(0)
    lines, covered = torch.arange(40).repeat_interleave(50), 0
    for _ in range(200):
        errors = stats.Errors()
        errors.add(torch.randn(40)[lines] + torch.randn(2000), lines, lines < 0)
        covered += abs(errors.mean) < 1.96 * errors.standard_error
    assert 180 <= covered < 200


@pytest.mark.slow
def test_what_is_remembered_does_not_grow_with_the_file(model, half, monkeypatch):
    monkeypatch.setattr(stats, "SAMPLE_ROWS", 300)
    monkeypatch.setattr(highlights, "POINTS", 100)
    sizes = []
    monkeypatch.setattr(
        examine,
        "fit_settings",
        lambda table, **_: sizes.append(len(table)) or [AS_STATED],
    )
    reports = [check_parity(iter(half * copies), model=model) for copies in (1, 10)]
    assert all(250 < size < 350 for size in sizes) and len(sizes) == 2
    assert all(70 < len(report._pictures["points"]) < 130 for report in reports)


def test_a_users_model_is_left_as_it_was():
    model = tiny_model(attention_dropout=0.5)
    rollouts, weights = draw(model, 20, PARAMS), copy.deepcopy(model.state_dict())
    assert check(rollouts, model.train())["verdict"] == "match"
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
