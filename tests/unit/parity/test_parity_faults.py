"""A seeded slice of the fault suite, on real models and real recordings."""

import dataclasses
from pathlib import Path

import pytest
from parity_suites import faults as suite

from nemo_logprobs.parity import check_parity
from nemo_logprobs.rollouts import read_rollouts

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.parametrize("first_of_each", [True, False], ids=["first-side", "other-sides"])
@pytest.mark.sample(0, total=1)
def test_every_fault_in_float32(first_of_each):
    recording, seen = suite.from_transformers("distilgpt2", "float32", 2, seed=1), set()

    def wanted(case):
        first = case.fault not in seen
        seen.add(case.fault)
        return first == first_of_each

    results = list(suite.run(recording, 1, wanted))
    assert len(results) >= (9 if first_of_each else 5) and suite.tabulate(results)


@pytest.mark.slow
def test_vllm_in_bfloat16():
    recording = suite.from_vllm("v1-bfloat16", setting="t07_p09")
    faults = ("clean", "raw logprobs", "filter missing", "temperature twice", "another top-p", "shift by one")
    results = list(suite.run(recording, 1, lambda case: case.fault in faults))
    assert {result["fault"] for result in results} == set(faults) and suite.tabulate(results)


@pytest.mark.parametrize(("name", "warnings"), [("v1_raw_float32.jsonl", 1), ("v1_bfloat16.jsonl.gz", 0)])
@pytest.mark.sample(1)
def test_both_sides_raw_and_stated_to_be_processed(name, warnings):
    rollouts = [
        dataclasses.replace(one, trainer_logprobs=one.logprobs, logprobs_mode="processed_logprobs")
        for one in read_rollouts(ROOT / "tests" / "data" / name)
    ]
    report = check_parity(rollouts, use_model=False).to_dict()
    assert (report["verdict"], len(report["warnings"])) == ("match", warnings)


@pytest.mark.slow
def test_vllms_kept_sets_are_replayed():
    rollouts = read_rollouts(ROOT / "tests" / "data" / "v1_kept_sets_bfloat16.jsonl.gz")
    report = check_parity(one for one in rollouts if "min_p" in one.sampling_params).to_dict()
    kept = report["kept_sets"]
    assert (report["verdict"], report["outside"], kept["tokens"]) == ("match", 0, report["tokens"])
    assert kept["mean_abs_error"] < kept["recomputed_mean_abs_error"]
