"""Faults in how a side runs the model, and sound files that look like faults, on tiny models."""

import copy
import functools
import math
import random

import pytest
import torch
from parity_suites import causes, clean, scenes
from parity_suites.staged import Stage, Staged

from nemo_logprobs.parity import check_parity, examine
from nemo_logprobs.parity.experiments import rescore, variants

COOL = {"temperature": 0.7, "top_p": 0.9}
PLAIN = {"temperature": 1.0}


@pytest.fixture(scope="module")
def staging(tmp_path_factory):
    @functools.cache
    def made(name, dtype, count, length, turn, cool):
        layout = {"params": COOL if cool else PLAIN, "lengths": [length] * count, "turn": turn}
        scene = scenes.scene(name, dtype, 0)
        return Stage(scene, random.Random(0), tmp_path_factory.mktemp("stage"), **layout)

    def stage(dtype, name="llama", count=None, length=40, turn=0, cool=True):
        found = made(name, dtype, count or (6 if dtype == "float32" else 16), length, turn, cool)
        found.rng.seed(0)
        return found

    with torch.no_grad():
        yield stage


def only(report, side, cause, confirmed):
    """The side's diagnosis, which must be the report's only fault."""
    found = {name: entry["cause"] for name, entry in report["diagnosis"].items()}
    assert (report["verdict"], found) == ("mismatch", {"sampler": "none", "trainer": "none"} | {side: cause})
    entry = report["diagnosis"][side]
    assert entry["confirmed"] == confirmed and entry["basis"] and entry["remedy"] and not entry["others"]
    return entry


def lines(entry):
    return [place["line"] for place in entry["lines"]]


def differing(stage, staged):
    pairs = enumerate(zip(stage.rows, staged.values, strict=True), 1)
    return [line for line, (row, x) in pairs if x != pytest.approx(row["trainer_logprobs"], abs=1e-3)]


@pytest.mark.parametrize("use_model", [True, False])
@pytest.mark.parametrize(("last", "words"), [(True, "last token"), (False, "first token of a turn")])
def test_zeros_at_the_ends(staging, last, words, use_model):
    stage = staging("bfloat16", turn=17)
    report = stage.check(
        stage.zeros_at_the_ends(last), "trainer", **{} if use_model else {"use_model": False}
    )
    assert words in only(report, "trainer", "zeroed", False)["basis"]


def uneven(count, length, dtype):
    """Rollouts of one prompt, whose two sides agree."""
    origin = {"prompt_token_ids": [1], "dtype": dtype, "sampling_params": COOL}
    values = (-0.1 - torch.rand(count, length, generator=torch.Generator().manual_seed(0))).tolist()
    return [
        origin | {"token_ids": [number] * length, "logprobs": x, "trainer_logprobs": list(x)}
        for number, x in enumerate(values)
    ]


def test_a_zero_that_a_group_shares_counts_once():
    rows = uneven(16, 20, "bfloat16")
    for row in rows:
        row["logprobs"][0], row["trainer_logprobs"][0] = -0.05, 0.0
    assert check_parity(rows).diagnosis["trainer"]["cause"] == "zeroed"
    for row in rows:  # the same token in the same context: one flip at top-p's edge
        row["token_ids"][0] = 7
    assert check_parity(rows).verdict == "match"


@pytest.mark.parametrize(
    ("dtype", "count", "changes", "verdict"),
    [
        ("float16", 12, {5: -4.0}, "inconclusive"),
        ("bfloat16", 1, {5: -12.0}, "inconclusive"),
        ("float32", 12, {5: -4.0}, "mismatch"),
        ("bfloat16", 12, {5: -1000.0}, "mismatch"),
        ("float16", 12, dict.fromkeys(range(0, 30, 2), -4.0), "mismatch"),
    ],
)
def test_without_a_model_a_few_far_tokens_may_be_a_routers_flips(dtype, count, changes, verdict):
    rows = uneven(count, 30, dtype)
    for index, change in changes.items():
        rows[0]["trainer_logprobs"][index] += change
    report = check_parity(rows).to_dict()
    assert report["verdict"] == verdict and ("routers" in report["reason"]) == (verdict == "inconclusive")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "verdict"), [("mixtral", "inconclusive"), ("llama", "mismatch")])
def test_one_far_token_in_16_bits_is_a_fault_only_without_routers(staging, name, verdict):
    stage = staging("float16", name, count=6, length=20, cool=False)
    rows = copy.deepcopy(stage.rows)
    rows[2]["trainer_logprobs"][9] -= 4
    assert check_parity(rows, model=stage.scene.model).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "verdicts"), [(4, ["match", "inconclusive"]), (26, ["match"]), (9, ["match"])]
)
@pytest.mark.sample(0, total=1)
def test_a_routers_flip_in_a_large_clean_file(number, verdicts):
    """Near-greedy decoding magnifies the first two to many nats. Rounding anew repeats the third."""
    _, model, rows = clean.draw(32, number, clean.LARGER)
    assert check_parity(rows, model=model).verdict in verdicts


@pytest.mark.slow
def test_thousands_of_tokens_do_not_make_rounding_a_temperature():
    _, model, rows = clean.draw(47, 13, clean.LARGER)
    assert check_parity(rows, model=model).verdict == "match"


@pytest.mark.slow
def test_a_few_near_greedy_rollouts_do_not_make_rounding_a_missing_scale():
    _, model, rows = clean.draw(61, 113, clean.SMALLER)
    assert check_parity(rows, model=model).verdict != "mismatch"


def test_a_trainer_that_is_unfiltered_in_two_rollouts(staging):
    stage = staging("bfloat16")
    staged = stage.filter_missing_in_some_rollouts()
    assert lines(only(stage.check(staged, "trainer"), "trainer", "unfiltered", True)) == differing(
        stage, staged
    )


def test_what_the_two_sides_show_between_them_is_found_with_the_model(staging):
    """The trainer has the sampler's numbers, but for a little less at some near-certain tokens."""
    stage = staging("bfloat16")
    rows = [row | {"trainer_logprobs": list(row["logprobs"])} for row in stage.rows]
    for row in rows:
        for index in [index for index, x in enumerate(row["logprobs"]) if x == 0][:4]:
            row["trainer_logprobs"][index] = -0.002
    assert check_parity(rows).diagnosis["trainer"]["cause"] == "filter"
    found = check_parity(rows, model=stage.scene.model).diagnosis
    assert found["sampler"]["cause"] == "none" != found["trainer"]["cause"]


def test_an_fp8_cache_that_doubles_the_error_from_position_20(staging):
    stage = staging("bfloat16", "cohere", count=32, length=64, cool=False)
    staged = stage.fp8_cache_from_a_position(20)
    ours, faulty = torch.tensor(stage.each(stage.scene.model)), torch.tensor(staged.values)
    sound = torch.tensor([row["logprobs"] for row in stage.rows])
    before, after = ((x - ours)[:, 16:].abs().mean().item() for x in (sound, faulty))
    assert after / before == pytest.approx(2, abs=0.1)
    entry = only(stage.check(staged, "sampler"), "sampler", "position", False)
    assert 20 < entry["onset"]["position"] < 28  # the error builds up as the cache fills


@pytest.mark.slow
def test_an_onset_at_the_models_own_window(staging, monkeypatch):
    stage = staging("float32")
    monkeypatch.setattr(stage.config, "attention_chunk_size", 24, raising=False)
    entry = only(stage.check(stage.fp8_cache_from_a_position(24), "trainer"), "trainer", "position", False)
    assert entry["onset"] == {"position": 25} and "attention_chunk_size is 24" in entry["basis"]


@pytest.mark.slow
def test_an_onset_at_the_second_turn(staging):
    stage = staging("float32", turn=17, cool=False)
    values = []
    for row in stage.rows:  # the trainer's template has another token between the turns
        edited = row | {"token_ids": [*row["token_ids"][:18], 3, *row["token_ids"][19:]]}
        values.append(scenes.score(stage.scene.engine, edited))
    report = stage.check(Staged("position", values), "trainer")
    assert only(report, "trainer", "position", False)["onset"] == {"turn": 2}


def test_one_flip_at_top_ps_edge_without_a_model():
    torch.manual_seed(0)
    logprobs = -torch.empty(64, 512).exponential_()
    logprobs[3, 100] = -0.5

    def report(*changes, params=COOL, count=64):
        trainer = logprobs + 1e-6 * torch.randn(64, 512)
        for index, change in changes:
            trainer[3, index] += change
        origin = {"prompt_token_ids": [1], "dtype": "float32", "sampling_params": params}
        rows = (
            origin | {"token_ids": [number] * 512, "logprobs": x.tolist(), "trainer_logprobs": y.tolist()}
            for number, (x, y) in enumerate(zip(logprobs[:count], trainer, strict=False))
        )
        found = check_parity(rows).to_dict()
        return found["verdict"], found["neighbouring"]

    assert report((100, -0.05)) == ("match", 1)
    assert report((100, -0.2), count=4) == ("mismatch", 0)  # more than the mass beyond top-p
    assert report((100, -0.05), params=PLAIN, count=4) == ("mismatch", 0)
    many = [(index, -0.05) for index in range(512) if logprobs[3, index] > -1]
    assert report(*many, count=4) == ("mismatch", 0)


def test_rollouts_that_share_a_seed(monkeypatch):
    """Similar prompts and one seed give every rollout the same luck, which looks like another temperature."""
    scene, ratios, findings = scenes.scene("llama", "float32", 0), [], examine._gather
    scene.prompt = lambda rng: [rng.randrange(3, 512), *range(3, 30)]

    def watched(lab, stats, *rest):
        ratios.append(max(stats.all.by_step[name].sum() for name in ("colder", "hotter")))
        return findings(lab, stats, *rest)

    monkeypatch.setattr(examine, "_gather", watched)
    rows = scene.draw(random.Random(6), PLAIN, [8] * 256, one_seed=True)
    assert check_parity(rows, model=scene.model).verdict == "match"
    assert ratios[0] > math.log(1e6)  # independent draws would be at fault


@pytest.mark.parametrize("temperature", [0.01, 0.02])
@pytest.mark.sample(1, total=1)
def test_near_greedy_rounding_is_no_fault(staging, temperature):
    scene = staging("bfloat16").scene
    rows = scene.draw(random.Random(0), {"temperature": temperature}, [64] * 32)
    report = check_parity(rows, model=scene.model).to_dict()
    assert report["verdict"] != "mismatch" and report["max_abs_error"] > 3


def test_a_later_steps_dump_against_the_first_weights(staging):
    stage = staging("float32")
    report = check_parity(stage.rows, model=stage.updated(stage.scene.model, 0.005)).to_dict()
    for entry in report["diagnosis"].values():
        assert (entry["cause"], entry["confirmed"]) == ("weights", False)
        assert "agree with each other" in entry["summary"]


@pytest.mark.slow
def test_rounding_is_blamed_only_for_its_own_shape(staging):
    stage = staging("float32", count=12)
    rounded = stage.each(copy.deepcopy(stage.scene.engine).bfloat16())
    stale = stage.each(stage.updated(stage.scene.engine, 0.004))
    found = [
        check_parity(
            [row | {"logprobs": x} for row, x in zip(stage.rows, values, strict=True)],
            model=stage.scene.model,
        ).to_dict()
        for values in (rounded, stale)
    ]
    assert found[0]["mean_abs_error"] == pytest.approx(found[1]["mean_abs_error"], rel=0.5)
    assert "16-bit rounding" in found[0]["reason"] and found[1]["diagnosis"]["sampler"]["cause"] == "weights"


def test_an_adapter_that_never_reached_the_sampler(staging):
    stage = staging("float32")
    staged = stage.adapter_not_loaded()
    staged.model.train()
    before = {name: (x.clone(), x.requires_grad) for name, x in staged.model.named_parameters()}
    assert "adapters off" in only(stage.check(staged, "sampler"), "sampler", "weights", True)["basis"]
    assert variants.adapters(staged.model) and staged.model.training
    for name, x in staged.model.named_parameters():
        assert torch.equal(x, before[name][0]) and x.requires_grad == before[name][1]


@pytest.mark.parametrize("checked_in", ["bfloat16", "float32"])
@pytest.mark.sample(1)
def test_the_side_that_agrees_with_the_model_is_cleared(staging, checked_in):
    stage = staging("bfloat16", cool=False)
    model = stage.updated(stage.scene.model, 0.025).to(getattr(torch, checked_in))
    report = check_parity(scenes.written(stage.rows, "trainer", stage.each(model)), model=model)
    assert report.to_dict()["mean_abs_error"] == pytest.approx(0.11, abs=0.04)
    only(report.to_dict(), "sampler", "weights", False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sample(0, total=1)
def test_another_checkpoint(staging, dtype):
    stage = staging(dtype)
    staged = stage.another_checkpoint(0.03)
    assert (
        str(staged.also_model[1]) in only(stage.check(staged, "sampler"), "sampler", "weights", True)["basis"]
    )


def test_an_engine_that_saw_two_bos_tokens(staging):
    stage = staging("float32")
    staged = Staged("prompt", [scenes.score(stage.scene.engine, row, [1]) for row in stage.rows])
    assert "BOS" in only(stage.check(staged, "sampler"), "sampler", "prompt", True)["summary"]


@pytest.mark.slow
def test_padding_beyond_the_longest_prompt_with_learned_positions(staging):
    stage = staging("float32", "gpt2", count=3, length=12, cool=False)
    score, engine = scenes.score, stage.scene.engine
    values = [score(engine, row, [0] * (32 - len(row["prompt_token_ids"]))) for row in stage.rows]
    report = stage.check(Staged("prompt", values), "trainer")
    assert "padding" in only(report, "trainer", "prompt", True)["summary"]


@pytest.mark.parametrize(("restart", "words"), [(False, "restart position_ids"), (True, "not enough")])
@pytest.mark.sample(1, total=1)
def test_attention_across_packs_of_three(staging, restart, words):
    stage = staging("float32")
    entry = only(
        stage.check(stage.packed(restart, attend=True, size=3), "trainer"), "trainer", "context", True
    )
    assert lines(entry) == [2, 3, 5, 6] and words in entry["remedy"]


@pytest.mark.slow
def test_packs_in_another_order_than_the_files_are_only_suggested(staging):
    stage = staging("float32")
    rows = [
        row | {"trainer_logprobs": x}
        for row, x in zip(stage.rows, stage.packed(False, True, 2).values, strict=True)
    ]
    assert lines(
        only(check_parity(rows[::-1], model=stage.scene.model).to_dict(), "trainer", "context", False)
    ) == [1, 3, 5]


@pytest.mark.parametrize("use_model", [True, False])
def test_two_tokens_merge_in_3_of_12_rollouts(staging, use_model):
    stage = staging("float32", count=12)
    staged = stage.encoded_again(3)
    report = stage.check(staged, "trainer", **{} if use_model else {"use_model": False})
    entry = only(report, "trainer", "retokenized", use_model)
    assert lines(entry) == differing(stage, staged) and "1 place early" in entry["basis"]


@pytest.mark.slow
def test_rollouts_that_derail_each_at_its_own_place(staging):
    stage = staging("float32")
    rows = copy.deepcopy(stage.rows)
    for number, at in ((1, 8), (4, 25)):
        rows[number]["trainer_logprobs"][at:] = [-2.0 - index % 3 for index in range(40 - at)]
    entry = only(check_parity(rows, model=stage.scene.model).to_dict(), "trainer", "retokenized", False)
    assert lines(entry) == [2, 5] and entry["onset"] == {"index": 8}


def test_a_few_tokens_with_other_experts(staging):
    stage = staging("float32", "mixtral", count=8, cool=False)
    staged = stage.other_experts(0.01)
    errors = (torch.tensor(staged.values) - torch.tensor([row["logprobs"] for row in stage.rows])).abs()
    assert (errors < 1e-3).float().mean() > 0.5 and errors.max() > 0.5
    only(stage.check(staged, "trainer"), "trainer", "routing", True)


@pytest.mark.parametrize(("name", "words"), [("granite", "scale of 0.167"), ("gemma2", "soft cap of 20")])
@pytest.mark.sample(1)
def test_a_trainer_that_drops_the_scale_or_the_cap(staging, name, words):
    stage = staging("float32", name, count=3)
    assert (
        words
        in only(stage.check(stage.scale_or_soft_cap_dropped(), "trainer"), "trainer", "logit_scale", True)[
            "basis"
        ]
    )


@pytest.mark.slow
def test_an_experiment_that_fails_leaves_the_model_as_it_was(staging):
    stage = staging("float32", "granite", count=3)
    model, staged = stage.scene.model, stage.another_checkpoint(0.03)

    def refuse(_, args, kwargs):
        if "position_ids" in kwargs or len(model.lm_head._forward_hooks):
            raise RuntimeError("not here")

    with model.register_forward_pre_hook(refuse, with_kwargs=True):
        report = stage.check(staged, "trainer")
    assert report["verdict"] == "mismatch" and any("not here" in note for note in report["notes"])
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.slow
def test_experiments_do_not_grow_with_the_file(staging, monkeypatch):
    stage, passes, score = staging("float32"), [], rescore.Rescorer._score
    monkeypatch.setattr(rescore.Rescorer, "_score", lambda *args: passes.append(1) or score(*args))
    rows = [
        row | {"logprobs": x}
        for row, x in zip(stage.rows, stage.each(stage.updated(stage.scene.engine, 0.01)), strict=True)
    ]
    counts = []
    for copies in (2, 20):
        assert check_parity(rows * copies, model=stage.scene.model).diagnosis["sampler"]["cause"] == "weights"
        counts.append(len(passes) - sum(counts))
    assert 0 < counts[1] <= counts[0] < 60


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gpt2", "BOS dropped"),
        ("llama", "left padding attended to"),
        ("gpt2", "positions not restarted"),
        ("gpt2", "a sliding window"),
    ],
)
@pytest.mark.sample(0, total=1)
def test_a_slice_of_the_suite(dtype, name, fault):
    (result,) = causes.run(name, dtype, 0, [fault])
    assert result["right"] and not result["wrongly_confirmed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "number", "smaller"),
    # Three near-greedy files, two with a router's flip, and two flips that a group shares.
    [
        (11, 10, False),
        (11, 22, False),
        (21, 134, True),
        (12, 34, True),
        (13, 84, True),
        (13, 157, True),
        (59, 11, True),
    ],
)
@pytest.mark.sample(0, total=1)
def test_a_slice_of_the_clean_files(seed, number, smaller):
    file = clean.draw(seed, number, clean.SMALLER if smaller else clean.SHAPES)
    assert "mismatch" not in clean.check(*file)["verdicts"].values()
