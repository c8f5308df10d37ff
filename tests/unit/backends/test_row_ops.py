"""Each backend has its own copy of the search's arithmetic. Given the same inputs, each step must agree."""

import pytest
import torch

from nemo_logprobs.conformance import CASES
from nemo_logprobs.kernels import for_logits
from nemo_logprobs.kernels import state as s
from nemo_logprobs.prepare.arguments import Asked, Checks, Options
from nemo_logprobs.search import schedule

BY_NAME = {case.name: case for case in CASES if case.logits.numel()}
MASSES = [3, 6]  # The columns of a search that hold one: Bracket.remaining and Cutoff.need.


def assert_same_masses(found, expected):
    """Each backend has its own exponential, so they differ in the last bits of a float32."""
    torch.testing.assert_close(found.double(), expected.double(), rtol=2e-5, atol=64)


def assert_same_search(found, expected, plan):
    if plan.top_k and plan.top_p:  # Then top-p's total includes the backend's own mass for top-k's ties.
        torch.testing.assert_close(found[:, MASSES], expected[:, MASSES], rtol=0, atol=int(s.ONE * 1e-4))
        found[:, MASSES] = expected[:, MASSES]
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.sample(6, 50)
def test_every_step_agrees_with_the_torch_backend(engine, name, dtype):
    case, device = BY_NAME[name].to(dtype), engine["device"]
    checks, asked = (
        Checks("token_logprobs", case.logits.to(device), Options()),
        Asked(case.outside, True, True, True),
    )
    call = checks.new_call(case.sampling, case.targets.to(device), asked)
    ours, reference = (
        for_logits(name, call.logits)(call.logits, call.shard) for name in (engine["backend"], "torch")
    )
    query = call.query

    stats, own_stats = reference.row_stats(query), ours.row_stats(query)
    read, exact = query.targets != -100, [s.TOP, s.TARGET, s.END]  # Any valid bound will do.
    for each in (stats, own_stats):  # A row with a NaN may have any NaN's key as its greatest.
        each[:, s.TOP].clamp_(max=reference.format.infinity + 1)
    assert torch.equal(own_stats[read][:, exact], stats[read][:, exact])

    search, last = None, None
    for by_mass in (False,) * query.plan.top_k + (True,) * query.plan.top_p:
        search = reference.new(torch.int64, s.SEARCH_COLUMNS) if search is None else search
        for step in schedule(reference.format.bits, by_mass):
            own_search = search.clone()
            own_histogram = ours.histogram(query, stats, own_search, last, step)
            last = step, reference.histogram(query, stats, search, last, step)
            assert_same_search(own_search, search, query.plan)
            (assert_same_masses if by_mass else torch.testing.assert_close)(own_histogram, last[1])

    own_sums = ours.sums(query, stats, None if search is None else search.clone(), last)
    sums, counts = reference.sums(query, stats, search, last), [s.COUNT, s.ABOVE_TARGET, s.TIES]
    assert torch.equal(own_sums[..., counts], sums[..., counts])
    assert_same_masses(own_sums, sums)

    own_state, state = (s.fields(each.finish(query, stats, search, sums).state) for each in (ours, reference))
    torch.testing.assert_close(own_state._asdict(), state._asdict(), rtol=1e-12, atol=1e-12)
