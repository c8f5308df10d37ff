"""Faults of asynchronous RL, and files that are easily misread, on tiny models."""

import copy
import functools
import random
import re

import pytest
import torch
from parity_suites import doubled, scenes
from parity_suites.staged import Stage

from nemo_logprobs.parity import check_parity
from nemo_logprobs.parity.causes import CAUSES
from nemo_logprobs.rollouts import dump_batch, read_rollouts

PLAIN = {"temperature": 1.0}


@pytest.fixture(scope="module")
def staging(tmp_path_factory):
    @functools.cache
    def made(dtype, name, group):
        layout = {
            "params": PLAIN,
            "lengths": [32] * (6 if dtype == "float32" else 12),
            "turn": 0,
            "group": group,
        }
        return Stage(
            scenes.scene(name, dtype, 0), random.Random(0), tmp_path_factory.mktemp("stage"), **layout
        )

    def stage(dtype="float32", name="llama", group=1):
        found = made(dtype, name, group)
        found.rng.seed(0)
        return found

    with torch.no_grad():
        yield stage


def found(report):
    return {
        side: (entry["cause"], entry["confirmed"]) for side, entry in report["diagnosis"].items() if entry
    }


@pytest.mark.parametrize("given", [True, False], ids=["also-model", "alone"])
@pytest.mark.parametrize("keeps_cache", [True, False], ids=["cache kept", "cache made anew"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sample(2, total=4)
def test_weights_that_change_part_way_through_each_request(staging, dtype, keeps_cache, given):
    stage = staging(dtype)
    report = stage.check(
        stage.updated_in_flight(given, keeps_cache, 0.01 if dtype == "float32" else 0.04), "sampler"
    )
    assert found(report) == {"sampler": ("weights", given), "trainer": ("none", False)}
    if given or not keeps_cache:
        assert "part-way" in report["reason"] and "token_versions" in report["diagnosis"]["sampler"]["remedy"]


def test_an_update_in_flight_is_laid_to_the_sampler_without_a_model(staging):
    stage = staging()
    report = stage.check(stage.updated_in_flight(keeps_cache=False, size=0.01), "sampler", use_model=False)
    assert found(report) == {"sampler": ("weights", False), "trainer": ("none", False)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sample(1)
def test_a_prefix_that_the_old_weights_cached(staging, dtype):
    stage = staging(dtype, group=12)
    report = stage.check(stage.stale_prefix_cache(given=True, size=0.08), "sampler")
    assert found(report) == {"sampler": ("weights", True), "trainer": ("none", False)}
    assert "Reset the prefix cache" in report["diagnosis"]["sampler"]["remedy"]


def test_errors_that_fit_two_causes_name_neither(staging):
    stage = staging()
    rows = copy.deepcopy(stage.rows)
    for row in rows:  # they fade from the start, as after another prompt, or after a stale prefix
        row["logprobs"] = [
            x - 1.2 / (1 + index) * (1 if index % 2 or x > -1.2 else -1)
            for index, x in enumerate(row["logprobs"])
        ]
    entry = check_parity(rows, model=stage.scene.model).diagnosis["sampler"]
    assert (entry["cause"], entry["candidates"]) == ("unexplained", ["prompt", "weights"])
    assert "first tokens" in entry["basis"]
    assert "--also-model" in entry["remedy"] and "prompt_token_ids" in entry["remedy"]


def with_versions(stage, keeps_cache, fresh):
    """An update lands in each rollout but the first `fresh`, which began after it."""
    staged = stage.updated_in_flight(keeps_cache=keeps_cache, size=0.05)
    rows = scenes.written(staged.with_versions, "sampler", staged.values)
    return [row | {"token_versions": [1] * 32} for row in stage.rows[:fresh]] + rows[fresh:]


@pytest.mark.parametrize("use_model", [True, False])
@pytest.mark.parametrize(
    ("keeps_cache", "fresh", "verdict"), [(True, 2, "match"), (False, 0, "match"), (True, 0, "inconclusive")]
)
def test_expected_staleness_is_no_fault(staging, keeps_cache, fresh, verdict, use_model):
    stage = staging()
    rows = with_versions(stage, keeps_cache, fresh)
    report = check_parity(rows, model=stage.scene.model if use_model else None)
    data = report.to_dict()
    by_version = {(row["version"], row["after_update"]): row for row in data["versions"]}
    old = sum(row["token_versions"].count(0) for row in rows)
    assert (data["verdict"], data["tokens"], by_version[0, False]["tokens"]) == (verdict, 6 * 32, old)
    assert by_version[0, False]["stale"] == old and by_version[0, False]["mean_abs_error"] > 0.01
    assert (by_version[1, True]["mean_abs_error"] > 1e-3) == keeps_cache
    assert "1, after an update" in str(report) and "1, after an update" in report.to_html()


def test_versions_excuse_nothing_else(staging):
    stage = staging()
    rows = with_versions(stage, keeps_cache=True, fresh=2)
    hotter = [
        scenes.score(stage.scene.engine, row | {"sampling_params": {"temperature": 1.2}}) for row in rows
    ]
    for side in ("sampler", "trainer"):
        entry = check_parity(scenes.written(rows, side, hotter), model=stage.scene.model).diagnosis[side]
        assert (entry["cause"], entry["fitted"]) == ("temperature", {"temperature": 1.2})
    claimed = [row | {"token_versions": [1] * 32} for row in rows]
    assert check_parity(claimed, model=stage.scene.model).verdict == "mismatch"
    behind = check_parity([row | {"trainer_version": 2} for row in rows], model=stage.scene.model)
    assert behind.verdict == "inconclusive" and "Every token was drawn by other weights" in str(behind)


def test_one_fresh_token_among_stale_ones_is_no_match():
    row = {"prompt_token_ids": [1], "token_ids": [5] * 9, "logprobs": [-1.0] * 9, "dtype": "float32"}
    row |= {"trainer_logprobs": [-1.0] + [-3.0] * 8, "token_versions": [1] + [0] * 8}
    report = check_parity([row])
    assert report.verdict == "inconclusive" and "all but 1 of the tokens" in str(report)


@pytest.mark.filterwarnings("error")
def test_the_report_says_why_token_versions_are_not_read():
    row = {"prompt_token_ids": [1], "token_ids": [5] * 9, "logprobs": [-1.0] * 9, "dtype": "float32"}
    report = check_parity([row | {"trainer_logprobs": [-1.0] * 9, "token_versions": [1, 0]}])
    (note,) = (note for note in report.to_dict()["notes"] if "token_versions" in note)
    assert "for each of token_ids" in note


def test_dump_batch_takes_the_versions(tmp_path):
    ids, mask = torch.tensor([[5, 6, 7, 8, 9]]), torch.tensor([[1, 0, 1, 0]])
    arguments = tmp_path / "batch.jsonl", ids, mask, -torch.ones(1, 4)
    dump_batch(*arguments, token_versions=torch.tensor([[3, -1, 4, -1]]), trainer_version=5)
    (one,) = read_rollouts(tmp_path / "batch.jsonl")
    assert (one.token_versions, one.trainer_version) == ([3, None, 4], 5)
    with pytest.raises(ValueError, match=r"token_versions\[0\] is -1. It must be a version"):
        dump_batch(*arguments, token_versions=-torch.ones_like(mask))
    with pytest.raises(ValueError, match="shape of token_versions"):
        dump_batch(*arguments, token_versions=ids)
    with pytest.raises(ValueError, match="nothing without token_versions"):
        dump_batch(*arguments, trainer_version=5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stated", [{}, {"structured_outputs": {"regex": "a+"}}], ids=["unstated", "stated"])
@pytest.mark.sample(2, total=2)
def test_rollouts_under_a_grammar_match_by_their_kept_sets(staging, stated, dtype):
    scene, rows = staging(dtype).scene, []
    ids, noise = torch.tensor([[1, first] for first in range(3, 15)]), torch.Generator().manual_seed(0)
    logprobs, sets = [], []
    for _ in range(24):
        allowed = torch.rand(12, 512, generator=noise).argsort(1)[:, :6]
        scores = (scene.engine(ids).logits[:, -1].float().gather(1, allowed) / 0.8).log_softmax(1)
        chosen = scores.exp().multinomial(1, generator=noise)
        ids = torch.cat([ids, allowed.gather(1, chosen)], 1)
        logprobs.append(scores.gather(1, chosen))
        sets.append(allowed)
    origin = {"dtype": dtype, "engine_kind": "v1", "logprobs_mode": "processed_logprobs"}
    origin["sampling_params"] = {"temperature": 0.8, "top_k": 20} | stated
    for x, values, kept in zip(ids.tolist(), torch.cat(logprobs, 1), torch.stack(sets, 1), strict=True):
        rows.append(
            origin
            | {"prompt_token_ids": x[:2], "token_ids": x[2:], "logprobs": values, "sampling_mask": kept}
        )
    report = check_parity(rows, model=scene.model).to_dict()
    assert (report["verdict"], report["tokens"], len(report["warnings"])) == (
        "match",
        288,
        0 if stated else 1,
    )
    if stated:
        with pytest.raises(ValueError, match="nothing compared"):
            check_parity([row | {"sampling_mask": None} for row in rows], model=scene.model)


def test_a_file_whose_prompts_hold_their_padding(staging):
    stage = staging()
    report = stage.check(stage.padding_in_the_file(), "both")
    assert found(report) == dict.fromkeys(("sampler", "trainer"), ("padding", True))
    assert report["reason"].startswith("The file holds padding") and "attention mask" not in report["reason"]


def test_a_trainer_that_attends_to_the_files_padding_is_not_cleared(staging):
    stage = staging()
    rows = stage.padding_in_the_file().rows
    rows = scenes.written(rows, "trainer", [scenes.score(stage.scene.engine, row) for row in rows])
    assert "needs an attention mask" in check_parity(rows, model=stage.scene.model).to_dict()["reason"]


@pytest.mark.parametrize("use_model", [True, False])
def test_a_trainer_that_leaves_out_a_grammar(staging, use_model):
    stage = staging()
    forced = {"logprobs": [0.0] * 32, "sampling_params": PLAIN | {"structured_outputs": {"regex": "a+"}}}
    rows = [
        row | forced | {"trainer_logprobs": row["logprobs"], "sampling_mask": [[x] for x in row["token_ids"]]}
        for row in stage.rows
    ]
    report = check_parity(rows, model=stage.scene.model if use_model else None).to_dict()
    assert found(report) == {"sampler": ("none", False), "trainer": ("filter", use_model)}
    assert "leave out the grammar" in report["reason"]


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")
def test_an_adapters_folder_is_loaded_on_its_base(staging, tmp_path):
    stage = staging()
    stage.scene.model.save_pretrained(tmp_path / "base")
    adapted = doubled.with_adapter(stage.scene.model, "llama", 0.05)
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained(tmp_path / "adapter")
    rows = scenes.written(stage.rows, "trainer", stage.each(adapted))
    report = check_parity(rows, model=tmp_path / "adapter").to_dict()
    assert found(report) == {"sampler": ("weights", True), "trainer": ("none", False)}
    assert "without the adapters" in report["reason"]
    report = check_parity(rows, model=tmp_path / "base", also_model=tmp_path / "adapter").to_dict()
    assert found(report) == {"sampler": ("none", False), "trainer": ("weights", True)}

    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace("v_proj", "k_proj"))
    with pytest.raises(ValueError, match=r"lacks 4 weights, such as .*k_proj"):
        check_parity(rows, model=tmp_path / "adapter")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"whose base model, .* is not there"):
        check_parity(rows, model=tmp_path / "adapter")


@pytest.mark.parametrize("fault", doubled.FAULTS)
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sample(1, total=2)
def test_a_fault_that_doubles_the_error_is_no_match(seed, fault):
    report, times = doubled.run(doubled.MODELS[seed % len(doubled.MODELS)], seed, fault)
    assert 2 <= times < 4 and report.verdict != "match"


@pytest.mark.slow
@pytest.mark.parametrize("fault", doubled.FAULTS)
@pytest.mark.sample(0, total=1)
def test_an_error_that_is_doubled_by_flipping_a_router_is_no_match(fault):
    assert doubled.run("mixtral", 484, fault)[0].verdict == "inconclusive"


def test_dropout_is_named_by_the_size_of_its_errors(staging):
    stage = staging(name="gpt2")
    report = stage.check(stage.dropout_left_on(), "trainer")
    assert found(report) == {"sampler": ("none", False), "trainer": ("dropout", False)}
    assert not any(module.training for module in stage.scene.model.modules())


def test_without_a_model_a_groups_repeated_tokens_show_dropout(staging):
    stage = staging(name="gpt2")
    rows = stage.scene.draw(random.Random(0), {"temperature": 1.0, "top_k": 2}, [12] * 16, group=16)
    torch.manual_seed(0)
    noisy = copy.deepcopy(stage.scene.engine).train()
    entry = check_parity(
        scenes.written(rows, "trainer", [scenes.score(noisy, row) for row in rows])
    ).diagnosis["trainer"]
    assert "dropout" in (entry["cause"], *entry["candidates"]) and "same context" in entry["basis"]


def test_a_slight_fault_in_every_rollout_is_not_counted_as_one_rollouts(staging):
    stage = staging()
    rows = [
        row | {"logprobs": [x - 3e-4 * (-1) ** at for at, x in enumerate(row["logprobs"])]}
        for row in stage.rows
    ]
    rows[3]["logprobs"] = [x - 2e-3 * (-1) ** at for at, x in enumerate(rows[3]["logprobs"])]
    report = check_parity(rows, model=stage.scene.model)
    assert "all over the file" in report.diagnosis["sampler"]["basis"] and "1 of 6" not in str(report)

    sequences = report.to_dict()["worst_sequences"]
    assert (len(sequences), sequences[0]["line"], sequences[0]["tokens"]) == (6, 4, 32)
    assert sequences[0]["mean_abs_error"] == pytest.approx(2.3e-3, rel=0.02)
    assert "Worst sequences, by mean |error|: line 4 (0.0023)" in str(report)


def test_the_remedy_says_where_a_top_k_of_50_comes_from(staging):
    scene = staging().scene
    rows = scene.draw(random.Random(0), {"temperature": 2.0, "top_k": 50}, [16] * 3)
    rows = [row | {"sampling_params": {"temperature": 2.0}, "engine_kind": "transformers"} for row in rows]
    entry = check_parity(rows, model=scene.model).diagnosis["sampler"]
    assert entry["fitted"] == {"top_k": 50} and "generate applies top_k=50" in entry["remedy"]


@pytest.mark.parametrize("use_model", [True, False])
def test_a_small_clean_file_says_how_many_tokens_would_settle_it(staging, use_model):
    stage = staging("bfloat16")
    options = {"model": stage.scene.model} if use_model else {}
    few = scenes.written(stage.rows[1:2], "trainer", stage.each(stage.scene.model)[1:2])
    report = check_parity(few, **options).to_dict()
    needed = int(re.search(r"record about ([\d,]+) tokens", report["reason"])[1].replace(",", ""))
    assert report["verdict"] == "inconclusive" and 32 < needed <= 2000
    rows = stage.scene.draw(random.Random(1), PLAIN, [32] * (needed // 32 + 1))
    assert (
        check_parity(
            [row | {"trainer_logprobs": scenes.score(stage.scene.model, row)} for row in rows], **options
        ).verdict
        == "match"
    )


def test_the_docs_list_every_cause():
    from snippets import ROOT

    first_cells = re.findall(r"^\|[^|]*", (ROOT / "docs/parity.md").read_text(), re.MULTILINE)
    listed = re.findall(r"`(\w+)`", "".join(first_cells))
    assert {cause.name for cause in CAUSES} <= set(listed)
