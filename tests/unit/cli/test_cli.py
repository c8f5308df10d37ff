"""The command's errors, and those of `parity` that need no model."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
from records import RECORD

from nemo_logprobs import kernels
from nemo_logprobs.bench import calls, contenders, inputs, records
from nemo_logprobs.cli import _COMMANDS, _parser, bench, config, main, record
from nemo_logprobs.config.engines import ENGINES
from nemo_logprobs.distributed import launch
from nemo_logprobs.parity.check import joins
from nemo_logprobs.rollouts import read_rollouts
from nemo_logprobs.rollouts.request import DEFAULTS


@pytest.fixture
def write(tmp_path):
    def write(*changes):
        path = tmp_path / "rollouts.jsonl"
        path.write_text("".join(json.dumps(RECORD | change) + "\n" for change in changes))
        return str(path)

    return write


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nemo-logprobs {importlib.metadata.version('nemo-logprobs')}\n"


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "--version",
        *(f"{command} --help" for command in _COMMANDS),
    ],
)
def test_help_imports_only_the_standard_library(words):
    script = """
import atexit, runpy, sys
before = set(sys.modules)
packages = lambda: {name.partition(".")[0] for name in sys.modules.keys() - before}
atexit.register(lambda: print(*packages() - sys.stdlib_module_names, file=sys.stderr))
runpy.run_module("nemo_logprobs", run_name="__main__")
"""
    command = [sys.executable, "-c", script, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "nemo-logprobs" in done.stdout
    assert done.stderr.split() == ["nemo_logprobs"]


def test_the_help_agrees_with_the_library_that_it_does_not_import():
    assert tuple(kernels.BACKENDS) == bench.BACKENDS
    assert (inputs.KINDS, tuple(records.SETTINGS)) == (bench.LOGITS, bench.SETTINGS)
    assert tuple(contenders.CONTENDERS) == bench.CONTENDERS
    assert _parser().parse_args(["bench", "--head"]).head == calls.MEMORY_ROWS
    assert config._ENGINES.split(", ") == list(ENGINES)
    assert {name: type(value) for name, value in DEFAULTS.items()} == record._NUMBERS
    assert f" {DEFAULTS['max_tokens']} tokens)" in _parser()._actions[-1].choices["record"].format_help()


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
    assert main(["parity", write({}), "--tp", "2"]) == status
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
        ([{}], ["--html", "rollouts.jsonl"], "would overwrite the rollouts"),
        ([{}], ["--json", "out", "--html", "out"], "would overwrite the --json report"),
        ([{}], ["--top-p", "0.9"], "--top-p says how to sample"),
        ([{}], ["--no-model"], "line 1: There is no model, and no trainer_logprobs"),
        ([{"trainer_logprobs": [None] * 3}], ["--no-model"], "nothing compared"),
        ([{}], ["--no-model", "--model", "m"], "is not to be used"),
        ([{}, {"format_version": 2}], [], "line 2: format_version is 2"),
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


def test_nothing_to_check(capsys):
    assert main(["parity"]) == 2
    assert "Give a rollout file, or --model" in capsys.readouterr().err


@pytest.mark.parametrize(("trainer", "status"), [([-0.5, -1, -2], 0), ([-9, -1, -2], 1), ([None, -1, -2], 3)])
def test_the_status_and_the_files_follow_the_verdict(write, tmp_path, capsys, trainer, status):
    out = ["--json", str(tmp_path / "report.json"), "--html", str(tmp_path / "report.html")]
    assert main(["parity", write({"trainer_logprobs": trainer}), "--no-model", *out]) == status
    verdict = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)["verdict"]
    assert verdict == {0: "match", 1: "mismatch", 3: "inconclusive"}[status]
    assert capsys.readouterr().out.startswith(verdict.upper())
    assert f"parity: {verdict}</title>" in (tmp_path / "report.html").read_text()


def test_the_file_may_be_a_pipe():
    line = json.dumps(RECORD | {"model": None, "trainer_logprobs": RECORD["logprobs"]})
    read, write = os.pipe()
    os.write(write, line.encode())
    os.close(write)
    with open(read):
        assert main(["parity", f"/dev/fd/{read}"]) == 0


def test_a_run_that_fails_leaves_no_earlier_verdict(write, tmp_path):
    flags = ["--no-model", "--json", str(out := tmp_path / "report.json")]
    assert main(["parity", write({"trainer_logprobs": RECORD["logprobs"]}), *flags]) == 0 and out.exists()
    assert main(["parity", write({"logprobs": []}), *flags]) == 2 and not out.exists()


def test_vllms_own_spellings_read(write):
    listed = [{"3": {"logprob": -0.5, "rank": 1, "decoded_token": "a"}}, None, None]
    (rollout,) = read_rollouts(write({"engine_kind": "vLLM", "top_logprobs": listed}))
    assert (rollout.engine_kind, rollout.top_logprobs) == (None, [[(3, -0.5, 1, "a")], [], []])


def test_any_launchers_ranks_are_joined_when_several_are_asked_for(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    assert [joins(tp) for tp in (None, 1, 2)] == [False, False, True]
