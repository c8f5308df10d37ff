"""Replayed sets and the operations on several tokens, on the table of cases, over process groups."""

import dataclasses
import math
import pickle
import random
from unittest import mock

import pytest
import torch
from meshes import GRIDS, make_case, make_mesh, of_rows, spread
from torch.distributed.tensor import Replicate

from nemo_logprobs import KeptSets, gather_logprobs, kept_sets, reference, token_logprobs, top_logprobs
from nemo_logprobs.conformance import CASES, DTYPES, SHARDINGS
from nemo_logprobs.conformance.compare import _expect_values, _Rows, compare_token_logprobs, expect
from nemo_logprobs.conformance.shards import LAYOUTS, Shards
from nemo_logprobs.ops import replay

FLOATS = ("logprobs", "entropy", "unfiltered_logprobs", "unfiltered_entropy")
SHARES = 6


class Bench:
    """One case on this rank. `turn` varies whatever should change no result."""

    def __init__(self, group, engine, case, turn):
        dtype = DTYPES[turn % (3 if engine["backend"] == "triton" else 4)]
        self.case, self.device, self.turn = case.to(dtype), engine["device"], turn
        self.shards = Shards(case.logits.shape[-1], group, SHARDINGS[turn % 5], case.padding)
        self.options = {"backend": engine["backend"], **self.shards.keywords(check=turn % 3 > 0)}
        self.targets, self.generator = case.targets.to(self.device), torch.Generator().manual_seed(turn)

    def logits(self):
        shard = self.shards.take(self.case.logits).to(self.device)
        return LAYOUTS[self.case.layout](shard).detach().requires_grad_()

    def noise(self, shape):
        dtype = torch.promote_types(self.case.logits.dtype, torch.float32)
        return torch.randn(shape, generator=self.generator).to(dtype)

    def gradient(self, logits, outputs, upstream):
        (mine,) = torch.autograd.grad(outputs, logits, [weight.to(self.device) for weight in upstream])
        return self.shards.join(self.shards.exchange(mine.cpu()))

    def score(self, kept, everything):
        upstream = {name: self.noise(self.targets.shape) for name in FLOATS[: 4 if everything else 2]}
        options = self.options | {"outside": self.case.outside, "inplace_backward": self.turn % 2 == 0}
        options |= {"kept": kept, "entropy": True, "unfiltered": everything, "token_rank": everything}
        out = token_logprobs(logits := self.logits(), self.targets, self.case.sampling, **options)
        gradient = self.gradient(logits, [getattr(out, name) for name in upstream], upstream.values())
        return {k: v.detach().cpu() for k, v in vars(out).items() if v is not None}, gradient, upstream

    def own_sets(self):
        return kept_sets(self.logits(), self.case.sampling, targets=self.targets, **self.options)


def own_sets_replay_the_recomputed_values(bench):
    kept = bench.own_sets()
    assert all(ids == sorted(set(ids)) for ids in kept.to_lists())
    replayed, gradient, upstream = bench.score(kept, everything=False)
    compare_token_logprobs(bench.case, replayed, gradient, upstream)
    expect("the sets' sizes", kept.counts.cpu(), replayed["num_kept"].flatten())
    recomputed, inside = bench.score(None, everything=False)[0], replayed["in_support"]
    for name in replayed:
        expect(f"the bits of {name}", replayed[name][inside], recomputed[name][inside])


def any_sets_match_the_reference(bench):
    """Sets of any size, with repeats, with and without the target, among rows that have none."""
    case = bench.case = dataclasses.replace(bench.case, outside=("include", "-inf")[bench.turn // 2 % 2])
    draw, rows, lists = random.Random(bench.turn), _Rows(case, case.targets), []
    for row, target in zip(case.logits.view(-1, case.logits.shape[-1]), case.targets.flatten(), strict=True):
        ids = draw.choices(range(len(row)), k=draw.choice([0, 1, 3, 62, 63, 64, 200]))
        ids += [int(target)] * (bool(ids) and target >= 0 and draw.random() < 0.6)
        lists.append(ids if (row[ids] > -math.inf).any() else [])
    out, gradient, upstream = bench.score(KeptSets.from_lists(lists), everything=True)

    effective = KeptSets.from_lists(a or b for a, b in zip(lists, bench.own_sets().to_lists(), strict=True))
    sets = effective[rows.scored].to_lists()
    wanted = reference.token_logprobs(rows.logits, rows.targets, rows.sampling, case.outside, sets)
    for name in FLOATS:
        _expect_values(name, out[name], rows.spread(getattr(wanted, name)), case.logits.dtype)
    for name, ignored in (("in_support", True), ("num_kept", 0), ("token_rank", 0)):
        expect(name, out[name], rows.spread(getattr(wanted, name), ignored=ignored, broken=0))
    weights = [weight[rows.scored].double() for weight in upstream.values()]
    (exact,) = torch.autograd.grad([getattr(wanted, name) for name in FLOATS], rows.logits, weights)
    rows.expect_gradient(gradient, exact, torch.stack(weights).abs().sum(0)[:, None])


def expect_entries(bench, logits, ids, logprobs):
    """That these are entries of the whole filtered distribution, in value and in gradient."""
    rows, upstream = _Rows(bench.case, None), bench.noise(ids.shape)
    sets = kept_sets(bench.logits(), bench.case.sampling, **bench.options)[rows.scored]
    kept = torch.zeros_like(rows.logits, dtype=torch.bool)
    for row, members in enumerate(sets.to_lists()):
        kept[row, members] = True
    fewest, most = rows.band()
    assert (fewest <= kept).all()
    assert (kept <= most).all()

    named = ids[rows.scored]
    wanted = reference.log_softmax(rows.logits, rows.sampling, kept).gather(1, named.clamp(min=0))
    wanted = wanted.masked_fill(named == -1, -math.inf).masked_fill(named == -100, 0)
    expected = rows.spread(wanted).masked_fill(ids == -100, 0)
    _expect_values("logprobs", logprobs.detach().cpu(), expected, logits.dtype)
    weights = upstream[rows.scored].double().where(wanted > -math.inf, 0)
    (exact,) = torch.autograd.grad(wanted, rows.logits, weights)
    rows.expect_gradient(bench.gradient(logits, [logprobs], [upstream]), exact, weights.abs().sum(1, True))


def named_tokens_match_the_reference(bench):
    whole = bench.case.logits
    likely = whole.double().nan_to_num().argsort(descending=True)[..., [0, 1 % whole.shape[-1]]]
    ids = torch.randint(whole.shape[-1], (*whole.shape[:-1], 9), generator=bench.generator)
    ids[..., :4], ids[..., 4], ids[..., 5], ids[..., 6] = torch.cat([likely, likely], -1), -100, -1, 0
    out = gather_logprobs(
        logits := bench.logits(), ids.to(bench.device), bench.case.sampling, **bench.options
    )
    expect_entries(bench, logits, ids, out)


def top_tokens_match_a_stable_sort(bench):
    whole = bench.case.logits.double()
    n = min((1, 5, 70, 200)[bench.turn // 2 % 4], whole.shape[-1])
    top = top_logprobs(logits := bench.logits(), n, bench.case.sampling, **bench.options)
    values, order = whole.sort(descending=True, stable=True)
    exists = (values > -math.inf) & whole.amax(-1, True).isfinite()
    expect("ids", top.ids.cpu(), order.where(exists, -1)[..., :n])
    expect_entries(bench, logits, top.ids.cpu(), top.logprobs)


CHECKS = (
    own_sets_replay_the_recomputed_values,
    any_sets_match_the_reference,
    named_tokens_match_the_reference,
    top_tokens_match_a_stable_sort,
)


def run(group, engine, check, share):
    for turn, case in enumerate(CASES[share::SHARES], group.size() + share):
        try:
            check(Bench(group, engine, case, turn))
        except AssertionError as error:
            raise AssertionError(f"Case {case.name}, turn {turn}") from error


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.sample(2, total=14)
def test_every_case(pool, size, engine, check, share):
    pool.run(size, run, engine, check, share)


@pytest.mark.parametrize("outside", ["include", "-inf"])
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.sample(2, total=12)
def test_the_one_kernel_for_whole_rows_gives_the_tiles_bits(share, outside):
    """With repeats, outside targets, sets of nothing but -inf, and unchecked ids beyond the vocabulary."""
    for turn, case in enumerate(CASES[share::SHARES], share):
        draw, vocab, lists = random.Random(turn), case.logits.shape[-1], []
        for target in case.targets.flatten().tolist():
            ids = draw.choices(range(vocab), k=draw.choice([1, 3, 63, 64, 200]))
            ids += [target] * (target >= 0 and draw.random() < 0.6)
            lists.append(ids + [vocab] * (turn % 3 == 0 and draw.random() < 0.2))
        case, found = dataclasses.replace(case, outside=outside), []
        for unused in ("search_with_sets", None):
            bench = Bench(None, {"backend": "numba", "device": "cpu"}, case, turn)
            patch = (unused, None) if unused else ("from_sets_alone", lambda *_: None)
            with mock.patch.object(replay, *patch):
                out, gradient, _ = bench.score(KeptSets.from_lists(lists), everything=False)
            found.append(out | {"gradient": gradient})
        torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True, msg=f"Case {case.name}")


def test_sets_made_under_inference_mode_can_be_trained_on():
    logits = torch.tensor([[0.0, 1.0, 0.0]], requires_grad=True)
    with torch.inference_mode():
        kept = KeptSets.from_lists([[0, 2]])
    token_logprobs(logits, torch.tensor([2]), kept=kept).logprobs.backward()
    assert logits.grad.tolist() == [[-0.5, 0, 0.5]]


GOOD = KeptSets.from_lists([[0, 9], [], [3]])
IDS = torch.tensor([[0, 9], [1, -1], [-100, 3]])
FAULTS = {
    "offsets fall": (token_logprobs, lambda: {"kept": KeptSets.from_offsets([0, 9, 3], [0, 2, 1, 3])}),
    "must rise from 0 to 3": (
        token_logprobs,
        lambda: {"kept": KeptSets.from_offsets([0, 9, 3], [0, 2, 2, 4])},
    ),
    "with the sum 2": (
        token_logprobs,
        lambda: {"kept": KeptSets.cat([GOOD, KeptSets.from_counts([1], [2])])[1:]},
    ),
    "offsets are [0, 3]": (
        token_logprobs,
        lambda: {"kept": pickle.loads(pickle.dumps(KeptSets.from_offsets([1, 2], [0, 3])))},
    ),
    "kept has 2 sets, but there are 3 rows": (token_logprobs, lambda: {"kept": GOOD[:2]}),
    "kept is of type list": (token_logprobs, lambda: {"kept": GOOD.to_lists()}),
    "kept holds the id 10": (token_logprobs, lambda: {"kept": KeptSets.from_lists([[0, 10], [], [3]])}),
    "disagree on kept": (token_logprobs, lambda: {"kept": GOOD[[0, 2, 1]]}),
    "disagree on kept or ids": (token_logprobs, lambda: {"kept": None}),
    "disagree on token_rank": (token_logprobs, lambda: {"token_rank": True}),
    "ids holds the id -2": (gather_logprobs, lambda: {"ids": IDS - (IDS == -1).long()}),
    "need (3, n): n ids for each row": (gather_logprobs, lambda: {"ids": IDS[:, 0]}),
    "disagree on the number of ids": (gather_logprobs, lambda: {"ids": IDS[:, :1]}),
    "n is 0": (top_logprobs, lambda: {"n": 0}),
    "the vocabulary has 10 tokens": (top_logprobs, lambda: {"n": 11}),
    "disagree on the number of ids in a row": (top_logprobs, lambda: {"n": 3}),
}


def faulty_call(group, message, culprits):
    operation, fault = FAULTS[message]
    good = {
        token_logprobs: {"targets": torch.tensor([9, 1, 3]), "kept": GOOD},
        gather_logprobs: {"ids": IDS},
        top_logprobs: {"n": 2},
    }[operation] | {"logits": torch.zeros(3, 5), "group": group}
    arguments = good | (fault() if group.rank() in culprits else {})  # Making bad sets doesn't raise yet.
    with pytest.raises(ValueError) as caught:
        operation(**arguments)
    operation(**good)  # The ranks are still in step.
    return str(caught.value)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_raises_the_same_error_on_every_rank(pool, size, message):
    shared = "holds the id" in message or "vocabulary has" in message  # One rank's would be a disagreement.
    (error,) = set(pool.run(size, faulty_call, message, [0, 1] if shared else [1]))
    assert message in error


def unchecked_id(group):
    logits, place = torch.zeros(2, 5), {"group": group, "vocab_start": 5 * group.rank(), "check": False}
    out = token_logprobs(logits, torch.tensor([1, 1]), kept=KeptSets.from_lists([[1, 9], [1, 10]]), **place)
    named = gather_logprobs(logits, torch.tensor([[9], [10]]), **place)
    return out.logprobs.isnan().tolist(), named.isnan().flatten().tolist()


@pytest.mark.sizes(2)
def test_without_the_check_an_id_beyond_every_shard_is_nan(pool, size):
    assert pool.run(size, unchecked_id) == [([False, True], [False, True])] * size


def on_dtensors(group, placements):
    mesh, (case, _) = make_mesh(group, "cpu", 2), make_case(13)
    whole, rows = case.logits.requires_grad_(), of_rows(placements)
    logits = spread(whole.detach(), mesh, placements).requires_grad_()
    own = spread(torch.arange(6).view(3, 2), mesh, rows).to_local()
    sets, top = kept_sets(whole, case.sampling, targets=case.targets), top_logprobs(whole, 3, case.sampling)
    targets, ids = spread(case.targets, mesh, rows), spread(top.ids, mesh, [Replicate()] * 2)
    assert kept_sets(logits, case.sampling, targets=targets) == sets[own.flatten()]
    assert torch.equal(top_logprobs(logits, 3, case.sampling).ids, top.ids.view(6, 3)[own])

    replayed = token_logprobs(whole, case.targets, kept=sets).logprobs
    pairs = [
        (token_logprobs(logits, targets, kept=kept).logprobs, replayed)
        for kept in (sets, sets[own.flatten()])
    ]
    for ours, theirs in [*pairs, (gather_logprobs(logits, ids, case.sampling), top.logprobs)]:
        assert torch.equal(ours.full_tensor(), theirs)
        (gradient,) = torch.autograd.grad(ours.to_local().exp().sum(), logits)
        (expected,) = torch.autograd.grad(theirs.exp().sum(), whole, retain_graph=True)
        torch.testing.assert_close(gradient.full_tensor(), expected)


@pytest.mark.sizes(4)
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.sample(1)
def test_dtensors(pool, size, grid):
    pool.run(pool.size, on_dtensors, GRIDS[grid])
