"""What the parity checker decides before a model loads."""

import pytest
import torch
from records import FILTERS, RECORD

from nemo_logprobs import Sampling
from nemo_logprobs.parity.inputs.engine import TrainerConfig
from nemo_logprobs.parity.inputs.files import open_inputs
from nemo_logprobs.parity.inputs.plan import MAX_LABELS, MAX_NOTES
from nemo_logprobs.parity.inputs.read import plan_files
from nemo_logprobs.parity.scoring.batches import BATCH_TOKENS, WINDOW_TOKENS, batches


@pytest.fixture
def planned(tmp_path):
    def planned(*changes, **overrides):
        rollouts = (RECORD | change for change in changes)
        return plan_files(*open_inputs(rollouts)[:2], tmp_path / "plan", overrides)

    return planned


V0, V1, RAW = Sampling(**FILTERS, min_p_last=True), Sampling(**FILTERS), Sampling()
PROCESSED = {"engine_kind": "v1", "logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize(
    ("change", "expected", "note"),
    [
        ({}, V0, None),
        ({"engine_kind": None, "engine_version": "0.7.3"}, V0, None),
        ({"engine_version": "0.35.0"}, V0, "has no V0"),
        (
            {"dtype": "bfloat16"},
            Sampling(temperature=0.69921875, top_k=20, top_p=0.8984375, min_p=205 / 4096, min_p_last=True),
            "rounds it to bfloat16",
        ),
        ({**PROCESSED, "dtype": "bfloat16"}, V1, None),
        ({**PROCESSED, "engine_version": "0.10.2"}, V1, None),
        ({**PROCESSED, "engine_version": "v0.10.1.1"}, RAW, None),
        ({"engine_kind": "v1", "logprobs_mode": "raw_logprobs"}, RAW, None),
        ({"engine_kind": "v1"}, RAW, "default is assumed"),
        ({"engine_kind": None, "engine_version": "0.11.0"}, RAW, "default is assumed"),
        ({"engine_kind": None, "engine_version": "0.9.2"}, V1, "engine is not stated"),
        ({"engine_kind": None, "engine_version": "0.9.2", "logprobs_mode": "processed_logprobs"}, V0, None),
        ({"engine_kind": "transformers", "sampling_params": {}}, Sampling(min_p_last=True), None),
        ({"sampling_params": {"temperature": 0}}, Sampling(temperature=0, min_p_last=True), None),
        (
            {"sampling_params": {**FILTERS, "temperature": 0.001}},
            Sampling(**FILTERS | {"temperature": 0.01}, min_p_last=True),
            "goes no lower",
        ),
    ],
)
def test_the_distribution_that_each_engine_reports(planned, monkeypatch, change, expected, note):
    monkeypatch.setenv("NRL_VLLM_USE_V1", "0")  # It says nothing about a file.
    plan = planned(change)
    assert next(plan.comparisons()).stated.reported == expected
    assert (plan.declared_gap == "raw_logprobs") == (expected == RAW)
    assert any(note in text for text in plan.notes) if note else not plan.notes


@pytest.mark.parametrize(
    ("kind", "params", "gap", "label"),
    [
        ("sglang", {"temperature": 0.7, "frequency_penalty": 0.5}, None, "T=0.7 freq=0.5"),
        ("sglang", {"temperature": 0.7, "top_p": 0.9}, "unfiltered", "T=0.7 p=0.9"),
        ("slime", {"temperature": 0.7, "top_p": 0.9}, None, "T=0.7 p=0.9"),
        ("slime", {"temperature": 0.7, "top_k": 20}, "unfiltered", "T=0.7 k=20"),
    ],
)
def test_sglang_reports_its_filters_only_under_slimes_top_p(planned, kind, params, gap, label):
    plan = planned({"engine_kind": kind, "sampling_params": params})
    claim = next(plan.comparisons()).stated
    assert (plan.declared_gap, claim.reports_drawn, list(plan.labels)) == (gap, gap is None, [label])
    assert claim.drawn.top_p_first and "return_sampling_mask" in plan.mode_remedies["unfiltered"]


@pytest.mark.parametrize(
    "edit",
    [
        {"guided_decoding": {"regex": "a+"}},
        {"logits_processors": ["mine"]},
        {"use_beam_search": True},
        {"a_future_filter": 0},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_what_cannot_be_reproduced_is_not_compared(planned, edit):
    idle = {"repetition_penalty": "1.0", "min_tokens": 0, "bad_words": [], "logit_bias": None, "seed": 3}
    plan = planned({"sampling_params": idle}, {"sampling_params": edit})
    assert [comparison.line for comparison in plan.comparisons()] == [1]
    ((reason, sizes),) = plan.not_compared.items()
    assert next(iter(edit)) in reason and sizes == {"rollouts": 1, "tokens": 3}


def test_every_token_is_accounted_for(planned):
    plan = planned({"token_ids": [3, 4, 5, 6], "logprobs": [None, -1, None, 0], "loss_mask": [0, 1, 1, 0]})
    (one,) = plan.comparisons()
    assert (one.ids, one.compared, one.sampler) == ([1, 2, 3, 4], [3], [-1.0])
    assert (plan.masked, plan.missing) == (2, 1)


def test_replaced_and_misplaced_keys_are_noted(planned):
    plan = planned({"dtype": None, "top_p": 0.5}, model="m", dtype="float16")
    assert (plan.model, plan.dtype) == ("m", "float16")
    assert [note.split()[:3] for note in plan.notes[:2]] == [
        ["The", "file's", "model,"],
        ["top_p", "is", "ignored"],
    ]


def test_a_plan_stays_small_when_every_rollout_has_its_own_settings(planned):
    plan = planned(*({"sampling_params": {"temperature": 1 + i / 1000}, "dtype": "bf16"} for i in range(200)))
    assert (len(plan.labels), sum(plan.labels.values()), len(plan.notes)) == (
        MAX_LABELS + 1,
        600,
        MAX_NOTES + 1,
    )


def test_batches_are_bounded_in_tokens_and_keep_the_settings_apart(planned):
    lengths = [5, 300, 2 * BATCH_TOKENS, 300, 40, 300, 300, 5]
    plan = planned(*({"prompt_token_ids": [1] * n, **engine} for n in lengths for engine in ({}, PROCESSED)))
    found = list(batches(plan.comparisons(), torch.device("cpu")))
    assert sorted(one.line for batch in found for one in batch.comparisons) == list(range(1, 17))
    for batch in found:
        assert len(batch.ids) == 1 or batch.ids.numel() <= BATCH_TOKENS
        runs = list(batch.runs(0, len(batch.rows)))
        assert sum(span.stop - span.start for _, span in runs) == 3 * len(batch.ids)
        for setting, span in runs:
            assert set((batch.rows.line[span] % 2).tolist()) == {setting.drawn.min_p_last}


def test_only_a_window_of_the_file_is_read_ahead(planned):
    comparisons = planned(*[{"prompt_token_ids": [1] * 1000}] * 100).comparisons()
    next(batches(comparisons, torch.device("cpu")))
    assert len(list(comparisons)) >= 99 - WINDOW_TOKENS // 1000


@pytest.mark.parametrize(
    ("config", "top_p", "min_p"),
    [
        ({"policy": {"generation": {"top_p": 0.9}}}, "policy.generation.top_p", "policy.generation.min_p"),
        ({"rollout_temperature": 0.7}, "rollout_top_p", "rollout_min_p"),
        ({"generation_kwargs": '{"top_p": 0.9}'}, "generation_kwargs: top_p", "min_p"),
    ],
)
def test_remedies_name_the_keys_of_the_users_config(config, top_p, min_p):
    keys = TrainerConfig(config)
    assert (keys.key("top_p"), keys.key("min_p")) == (top_p, min_p)
    assert "top_k" not in keys.keys  # TRL has a default for it, which no key states


def test_the_gap_is_left_to_the_verdict_however_it_is_worded(planned, monkeypatch):
    monkeypatch.setattr("nemo_logprobs.config.load._gap_note", lambda *_: "Other words.")
    plan = planned({"engine_kind": "v1", "logprobs_mode": "raw_logprobs"})
    assert (plan.declared_gap, plan.notes) == ("raw_logprobs", [])
