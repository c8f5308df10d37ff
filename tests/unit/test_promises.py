"""What was released keeps working, and what it wrote still loads. See tests/data/released/write.py."""

import json
import os
import pickle
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import targets
import torch
from released import RELEASED, RELEASES, keys, released

from nemo_logprobs.rollouts import read_rollouts, write_rollouts

today = SimpleNamespace(**runpy.run_path(str(RELEASED / "write.py")))

UPGRADE_STEPS = {"nemo_logprobs.policy:SamplingLogprobsMixin.compute_logprobs": ["distribution"]}
"""The parameters whose meaning has changed. CHANGELOG.md says what to do about each."""


def lost(old, new, path=""):
    """Where `new` lacks or has changed something of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [at for key in old for at in lost(old[key], new.get(key, "<absent>"), f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [at for index, item in enumerate(old) for at in lost(item, new[index], f"{path}/{index}")]
    return [] if repr(old) == repr(new) else [f"{path}: {old!r} became {new!r}"]


def broken_calls(old, new):
    """The parameters for which a call that suited the `old` signature fails, or means something else."""
    by_name, broken = {parameter["name"]: parameter for parameter in new}, []
    for position, was in enumerate(old):
        now = by_name.pop(was["name"], {"kind": None})
        if was["kind"] == "KEYWORD_ONLY":
            fits = now["kind"] in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        else:
            fits = now["kind"] == was["kind"] and (was["kind"] == "VAR_KEYWORD" or new.index(now) == position)
        if not fits or ("default" in was and lost(was["default"], now.get("default", "<required>"))):
            broken.append(was["name"])
    added = by_name.values()
    return broken + [p["name"] for p in added if "default" not in p and not p["kind"].startswith("VAR_")]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, new=0, c=2, **more: 0, []),
        (lambda b=1, a=0, *, c=2: 0, ["a", "b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=True, *, c: 0, ["b", "c"]),
        (lambda a, b=1, *, renamed: 0, ["c", "renamed"]),
    ],
)
def test_the_comparison_of_signatures(function, broken):
    assert broken_calls(today.parameters(lambda a, b=1, *, c=2: 0), today.parameters(function)) == broken


def test_every_name_is_there_and_takes_the_same_calls():
    old, new = released("names"), today.public_names()
    assert sorted(old.keys() - new.keys()) == []
    assert [name for name in old if (old[name] is not None) != callable(new[name])] == []
    broken = {
        name: broken_calls(old[name], today.parameters(new[name])) for name in old if old[name] is not None
    }
    assert {name: parameters for name, parameters in broken.items() if parameters} == UPGRADE_STEPS


def test_every_flag_is_there_and_takes_the_same_values():
    old, new = released("flags"), today.flags()
    # No command line spells a positional's name, and `files` takes none, one or more.
    del old["parity file"], old["parity more"]
    assert new["parity files"]["nargs"] == "*"
    del old["bench --cost-model"]  # CHANGELOG.md has the step.
    assert sorted(old.keys() - new.keys()) == []
    assert [flag for flag in new.keys() - old.keys() if new[flag]["required"]] == []
    for flag, was in old.items():
        for wider in ("choices", "accepts"):
            assert new[flag][wider] is None or set(was[wider]) <= set(new[flag][wider]), flag
            del was[wider]
        assert lost(was, new[flag], flag) == []


@pytest.mark.parametrize("name", ["KeptSets", "Sampling"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_pickle_loads_whole(release, name):
    loaded = pickle.loads(pickle.loads((RELEASED / release / "objects.pickle").read_bytes())[name])
    for copy in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert lost(released("objects", release)[name], today.plain(copy)) == []


@pytest.mark.parametrize("name", ["rollouts.jsonl", "rollouts.jsonl.gz"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_rollout_file_loads_whole(release, name):
    assert list(read_rollouts(RELEASED / release / name)) == today.rollouts()


def test_a_rollout_file_is_written_as_it_was(tmp_path):
    write_rollouts(tmp_path / "rollouts.jsonl", today.rollouts())
    old, new = (
        (folder / "rollouts.jsonl").read_text().splitlines() for folder in (RELEASED / RELEASES[-1], tmp_path)
    )
    assert lost(list(map(json.loads, old)), list(map(json.loads, new))) == []


def test_the_parity_report_keeps_its_keys():
    new = today.parity_report().to_dict()
    for old in (released("parity", release) for release in RELEASES):
        assert sorted(keys(old) - keys(new)) == []
        assert (new["format_version"], new["verdict"]) == (old["format_version"], old["verdict"])
        assert new["diagnosis"]["trainer"]["cause"] == old["diagnosis"]["trainer"]["cause"]


@pytest.mark.slow
def test_the_benchmark_keeps_its_keys():
    old = released("bench")
    del old["targets"]  # CHANGELOG.md has the step.
    assert sorted(keys(old) - keys(today.bench("bench"))) == []


@pytest.mark.parametrize("name", today.BENCH)
@pytest.mark.parametrize("release", RELEASES)
def test_a_benchmarks_file_gives_its_verdicts(release, name):
    old = released(name, release)
    assert old["targets"] and lost(old["targets"], [vars(v) for v in targets.of_json(old)]) == []


def test_results_are_the_same_to_the_bit(tmp_path):
    # The last bit of torch's exp depends on the CPU, unless MKL is told to use the same code on all of them.
    env = os.environ | {"MKL_CBWR": "COMPATIBLE"}
    subprocess.run([sys.executable, RELEASED / "write.py", tmp_path, "results"], env=env, check=True)
    old, new = (torch.load(folder / "results.pt") for folder in (RELEASED / RELEASES[0], tmp_path))
    # This one is a matrix product, whose order of summation is the BLAS library's choice.
    torch.testing.assert_close(new["head"]["gradient"], old["head"].pop("gradient"), rtol=1e-6, atol=1e-6)
    new = {case: {name: new[case][name] for name in tensors} for case, tensors in old.items()}
    torch.testing.assert_close(new, old, rtol=0, atol=0)
