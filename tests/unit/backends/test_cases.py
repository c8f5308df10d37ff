"""The table of cases on whole logits, and the checker that judges them."""

import dataclasses
import math

import pytest
import torch

from nemo_logprobs import Sampling, reference
from nemo_logprobs.conformance import CASES, DTYPES, SHARDINGS, Case, Mismatch, check_case, large_cases
from nemo_logprobs.conformance.compare import compare_answers, compare_log_softmax, compare_token_logprobs
from nemo_logprobs.conformance.shards import LAYOUTS, split


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sample(16)
def test_case(engine, case, dtype):
    check_case(case, dtype=dtype, **engine)


@pytest.mark.parametrize("case", [case for case in CASES if case.answers], ids=lambda case: case.name)
def test_the_reference_gives_the_worked_answers(case):
    logits = case.logits.double().requires_grad_()
    out = reference.token_logprobs(logits[None], case.targets[None], case.sampling, case.outside)
    results = {name: value[0] for name, value in vars(out).items() if value is not None}
    results["gradient"] = torch.autograd.grad(out.logprobs.sum(), logits)[0]
    assert case.answers.keys() <= results.keys()
    compare_answers(case, results)


def test_a_wrong_answer_is_reported_with_its_case_and_values():
    case = dataclasses.replace(CASES[0], answers={"logprobs": -1.203973})
    with pytest.raises(Mismatch, match=r"renormalised.*backend torch.*logprobs.* is -0\.98.*expected -1\.2"):
        check_case(case, backend="torch")


def judge(sampling, actual, **errors):
    """Compares what the reference gives for one sampling, plus some errors, with another's case."""
    case = Case("quarters", torch.zeros(1, 4), torch.tensor([3]), sampling)
    logits = case.logits.clone().requires_grad_()
    out = reference.token_logprobs(logits, case.targets, actual)
    results = {"logprobs": out.logprobs.float(), "num_kept": out.num_kept, "in_support": out.in_support}
    results["gradient"] = torch.autograd.grad(out.logprobs.sum(), logits)[0]
    results |= {name: results[name] + error for name, error in errors.items()}
    compare_token_logprobs(case, results, results.pop("gradient"), {"logprobs": torch.ones(1)})


@pytest.mark.parametrize(("p", "right"), [(0.5, {2, 3}), (0.5 - 2e-6, {2}), (0.5 + 2e-6, {3}), (1.0, {4})])
def test_the_checker_accepts_exactly_the_sets_within_the_band_around_p(p, right):
    for k in range(1, 5):
        arguments = Sampling(top_p=p), Sampling(top_k=k, keep_top_k_ties=False)
        if k in right:
            judge(*arguments)
        else:
            with pytest.raises(Mismatch, match="num_kept"):
                judge(*arguments)


@pytest.mark.parametrize("error", [2e-5, -2e-5, math.nan, math.inf])
@pytest.mark.parametrize("name", ["logprobs", "gradient"])
def test_the_checker_holds_results_to_the_accuracy(name, error):
    judge(Sampling(), Sampling(), **{name: 5e-6})
    with pytest.raises(Mismatch, match=name):
        judge(Sampling(), Sampling(), **{name: error})


def test_the_checker_notices_the_wrong_survivors_of_a_tie():
    case = Case("quarters", torch.zeros(1, 4), torch.tensor([3]), Sampling(top_k=2, keep_top_k_ties=False))
    zeros = torch.zeros(1, 4)
    compare_log_softmax(case, torch.tensor([[0.5, 0, 0, 0.5]]).log(), zeros, zeros)
    with pytest.raises(Mismatch, match="log_softmax"):
        compare_log_softmax(case, torch.tensor([[0, 0.5, 0, 0.5]]).log(), zeros, zeros)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_shards_cover_the_vocabulary_once(sharding):
    for ranks in range(1, 9):
        for width in (1, 5, 64, 203):
            columns = [id_ for part in split(width, ranks, sharding) for id_ in range(part.start, part.stop)]
            assert sorted(columns) == list(range(width))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_only_the_strides(layout):
    x = torch.arange(24.0).view(2, 3, 4)
    assert torch.equal(LAYOUTS[layout](x), x)
    assert LAYOUTS[layout](x).is_contiguous() == (layout == "contiguous")


@pytest.mark.slow
def test_the_large_cases(engine):
    for case in large_cases():
        check_case(case, dtype=torch.bfloat16, **engine)
