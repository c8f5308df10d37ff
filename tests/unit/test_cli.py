"""The command's errors, and all that `parity` decides without a model."""

import importlib.metadata
import json
import subprocess
import sys

import pytest
import torch

from nemo_logprobs import Sampling, launch
from nemo_logprobs.cli import main
from nemo_logprobs.parity.plan import make_plan
from nemo_logprobs.parity.score import BATCH_TOKENS, Errors, batches

FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
RECORD = {
    "model": "some/model",
    "dtype": "float32",
    "engine_kind": "v0",
    "prompt_token_ids": [1, 2],
    "token_ids": [3, 4, 5],
    "logprobs": [-0.5, -1.0, -2.0],
    "sampling_params": FILTERS,
}


@pytest.fixture
def write(tmp_path):
    def write(*changes):
        path = tmp_path / "rollouts.jsonl"
        path.write_text("".join(json.dumps(RECORD | change) + "\n" for change in changes))
        return str(path)

    return write


@pytest.fixture
def judge(write, monkeypatch, tmp_path):
    """The status and report for one rollout, had the ranks found these errors."""

    def judge(errors, *others, **change):
        errors = torch.tensor(errors, dtype=torch.float64)
        none = torch.zeros_like(errors, dtype=torch.bool)
        monkeypatch.setattr(launch, "run", lambda *_, **__: ([Errors(errors, errors, none, none)], 1))
        path = write({"token_ids": [3] * len(errors), "logprobs": [-1.0] * len(errors), **change}, *others)
        status = main(["parity", path, "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)

    return judge


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nemo-logprobs {importlib.metadata.version('nemo-logprobs')}\n"


def test_help_needs_no_extra():
    code = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['transformers', 'tqdm', 'numba', 'megatron']));"
        "sys.argv = ['', 'parity', '--help']; runpy.run_module('nemo_logprobs', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--tp N" in done.stdout


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (ValueError("bad \x1b[2J value"), 2, r"error: bad \x1b[2J value"),
        (ChildProcessError("Rank 1 died"), 2, "error: Rank 1 died"),
        (ModuleNotFoundError("No module", name="transformers"), 2, "pip install '.[parity]'"),
        (KeyError("a bug"), 2, "unexpected KeyError"),
    ],
)
def test_a_failure_never_looks_like_a_verdict(write, monkeypatch, capsys, error, status, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(launch, "run", fail)
    assert main(["parity", write({})]) == status
    out, err = capsys.readouterr()
    assert message in err and not out
    assert ("Traceback" in err) == isinstance(error, KeyError)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ([], [], "nothing compared"),
        ([{"loss_mask": [0, 0, 0]}], [], "nothing compared. Its completion tokens: 3 masked"),
        ([{"logprobs": [None] * 3}], [], "3 without a logprob"),
        ([{"logprobs_mode": "raw_logits"}], [], "raw_logits are not logprobs"),
        ([{}, {"logprobs": [0]}], [], "rollouts.jsonl, line 2: token_ids has 3"),
        ([{"model": None}], [], "line 1: There is no model"),
        ([{}, {"model": "other"}], [], "line 2: model is 'other', but on line 1"),
        ([{}, {"dtype": "bf16"}], [], "line 2: dtype is 'bfloat16', but on line 1"),
        ([{}], ["--tp", "0"], "ranks is 0"),
        ([{}], ["--dtype", "int8"], "dtype is 'int8'"),
        ([{}], ["--json", "no/such/folder.json"], "cannot be written"),
        ([{}], ["--json", "rollouts.jsonl"], "would overwrite the rollouts"),
    ],
)
def test_bad_input(write, capsys, monkeypatch, tmp_path, changes, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["parity", write(*changes), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_file_that_is_not_there(capsys, tmp_path):
    assert main(["parity", str(tmp_path / "absent.jsonl")]) == 2
    assert "absent.jsonl" in capsys.readouterr().err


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
        ({**PROCESSED, "engine_version": "v0.10.1.1"}, RAW, "0.10.1"),
        ({"engine_kind": "v1", "logprobs_mode": "raw_logprobs"}, RAW, "logprobs leave out"),
        ({"engine_kind": "v1"}, RAW, "default is assumed"),
        ({"engine_kind": None, "engine_version": "0.11.0"}, RAW, "default is assumed"),
        ({"engine_kind": None, "engine_version": "0.9.2"}, V1, "engine is not stated"),
        ({"engine_kind": None, "engine_version": "0.9.2", "logprobs_mode": "processed_logprobs"}, V0, None),
        ({"sampling_params": {"temperature": 0}}, Sampling(temperature=0, min_p_last=True), None),
        (
            {"sampling_params": {**FILTERS, "temperature": 0.001}},
            Sampling(**FILTERS | {"temperature": 0.01}, min_p_last=True),
            "goes no lower",
        ),
    ],
)
def test_the_distribution_that_each_engine_reports(write, monkeypatch, change, expected, note):
    monkeypatch.setenv("NRL_VLLM_USE_V1", "0")  # It says nothing about a file.
    plan = make_plan(write(change), {})
    assert plan.comparisons[0].sampling == expected
    assert any(note in text for text in plan.notes) if note else not plan.notes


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
def test_what_cannot_be_reproduced_is_not_compared(write, edit):
    idle = {"repetition_penalty": "1.0", "min_tokens": 0, "bad_words": [], "logit_bias": None, "seed": 3}
    plan = make_plan(write({"sampling_params": idle}, {"sampling_params": edit}), {})
    assert [comparison.line for comparison in plan.comparisons] == [1]
    ((reason, sizes),) = plan.not_compared.items()
    assert next(iter(edit)) in reason and sizes == [3]


def test_every_token_is_accounted_for(write):
    plan = make_plan(
        write({"token_ids": [3, 4, 5, 6], "logprobs": [None, -1, None, 0], "loss_mask": [0, 1, 1, 0]}), {}
    )
    assert (plan.comparisons[0].ids, plan.comparisons[0].recorded) == ([1, 2, 3, 4], {3: -1.0})
    assert (plan.masked, plan.missing) == (2, 1)


def test_replaced_and_unread_keys_are_noted(write):
    plan = make_plan(
        write({"dtype": None, "trainer_logprobs": [0, 0, 0]}), {"model": "m", "dtype": "float16"}
    )
    assert (plan.model, plan.dtype) == ("m", "float16")
    assert [note.split()[0:3] for note in plan.notes[:2]] == [
        ["The", "file's", "model,"],
        ["trainer_logprobs", "are", "not"],
    ]


def test_batches_are_bounded_in_tokens_and_keep_the_engines_apart(write):
    lengths = [5, 300, 2 * BATCH_TOKENS, 300, 40, 300, 300, 5]
    changes = [{"prompt_token_ids": [1] * n, **engine} for n in lengths for engine in ({}, PROCESSED)]
    comparisons = make_plan(write(*changes), {}).comparisons
    groups = [[comparisons[i] for i in indices] for indices in batches(comparisons)]
    assert sorted(one.line for group in groups for one in group) == list(range(1, 17))
    assert len(groups) == 8
    for group in groups:
        assert len(group) == 1 or len(group) * max(len(one.ids) for one in group) <= BATCH_TOKENS
        assert len({one.sampling.min_p_last for one in group}) == 1


@pytest.mark.parametrize(
    ("errors", "change", "status"),
    [
        ([1e-4, -1e-4], {}, 0),
        ([0, 2e-4], {}, 3),
        ([0] * 999 + [-1e-3], {}, 1),
        ([0, 2e-3], {"sampling_params": {"temperature": 0.01}}, 3),
        ([0.03, -0.03] * 50 + [0.7], {"dtype": "bfloat16"}, 3),
        ([1, -2] * 50, {"dtype": "bfloat16"}, 1),
        ([1, -2], {"dtype": "bfloat16"}, 3),
        ([1e-5], {"dtype": None}, 0),
        ([0.03] * 100, {"dtype": None}, 3),
    ],
)
def test_verdicts(judge, errors, change, status):
    got, report = judge(errors, **change)
    assert (got, report["verdict"]) == (status, {0: "match", 1: "mismatch", 3: "inconclusive"}[status])
    assert report["max_abs_error"] == max(map(abs, errors))


@pytest.mark.parametrize(("error", "status"), [(0, 3), (1, 1)])
def test_a_missing_logprob_is_never_a_match(judge, error, status):
    got, report = judge([error], {"logprobs": [None, -9999, float("nan")]})
    assert (got, report["missing"]) == (status, 3)


def test_text_from_the_file_is_inert(judge, capsys):
    judge([0], {"sampling_params": {"\x1b]0;x\x07": 1}}, model="\x1b[2J\nMISMATCH\u202e")
    out = capsys.readouterr().out
    assert all(line.isprintable() for line in out.split("\n"))
    assert r"\x1b[2J\nMISMATCH\u202e" in out and r"\x1b]0;x\x07" in out
