"""KeptSets: its formats and operations, and worked examples of replaying it."""

import base64
import io
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_logprobs import KeptSets, Sampling, gather_logprobs, kept_sets, token_logprobs, top_logprobs

LISTS = st.lists(st.lists(st.integers(0, 2**22 - 1), max_size=5), max_size=6)
QUICK = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def encoded(numbers):
    return base64.b64encode(np.array(numbers, "<i4").tobytes()).decode()


@QUICK
@given(LISTS)
def test_every_format_gives_the_same_sets(lists):
    ids, counts = [i for row in lists for i in row], [len(row) for row in lists]
    offsets = np.cumsum([0, *counts]).tolist()
    padded = torch.tensor([[-1, *row] + [-1] * (5 - len(row)) for row in lists], dtype=torch.int32)
    made = [
        KeptSets.from_lists(lists),
        KeptSets.from_lists(np.array(row, np.int32) if row else None for row in lists),
        KeptSets.from_padded(padded.view(1, len(lists), 6)),
        *(
            KeptSets.from_offsets(form(ids), form(offsets))
            for form in (list, np.array, torch.tensor, encoded)
        ),
        KeptSets.from_counts(ids, torch.tensor([counts])),
    ]
    for kept in made:
        assert kept.to_lists() == lists
        assert (len(kept), kept.ids.tolist(), kept.offsets.tolist()) == (len(lists), ids, offsets)
        assert pickle.loads(pickle.dumps(kept)) == kept.to("cpu") == made[0]


@QUICK
@given(LISTS, LISTS, st.data())
def test_sets_index_and_concatenate_as_lists_do(first, second, data):
    lists = [*first, *second, [7]]
    kept = KeptSets.cat(map(KeptSets.from_lists, (first, second, [[7]])))
    rows = data.draw(st.lists(st.integers(-len(lists), len(lists) - 1)))
    mask, span = torch.arange(len(lists)) % 2 == 0, data.draw(st.slices(len(lists)))
    assert kept[rows].to_lists() == [lists[row] for row in rows]
    assert kept[mask[None]].to_lists() == lists[::2]
    assert kept[span].to_lists() == lists[span]
    assert [ids.tolist() for ids in kept] == lists
    assert kept != KeptSets.from_lists([*first, *second, [8]])


def test_saved_sets_carry_a_version():
    kept, file = KeptSets.from_offsets(encoded([1, 2]).encode(), [0, 0, 2]), io.BytesIO()
    torch.save(kept, file)
    with torch.serialization.safe_globals([KeptSets]):
        assert torch.load(io.BytesIO(file.getvalue())).to_lists() == [[], [1, 2]]
    assert kept.__getstate__().keys() == {"format_version", "ids", "offsets"}
    with pytest.raises(ValueError, match="format version 2"):
        kept.__setstate__(kept.__getstate__() | {"format_version": 2})


@pytest.mark.parametrize("index", [(0, 1), torch.tensor([[0, 1]])], ids=["position", "integer-mask"])
def test_an_index_that_could_mean_two_things_is_refused(index):
    with pytest.raises(IndexError, match="mask"):
        KeptSets.from_lists([[1], [2]])[index]


def test_sets_own_their_memory():
    ids = torch.tensor([1, 2], dtype=torch.int32)
    kept = KeptSets.from_counts(ids, [2])
    ids += 1
    assert kept.to_lists() == [[1, 2]]
    assert kept.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    ("message", "form", "given"),
    [
        ("fall from 2 to 1 at row 1", "offsets", ([1, 2], [0, 2, 1, 2])),
        (r"offsets are \[0, 3\]. They must rise from 0 to 2", "offsets", ([1, 2], [0, 3])),
        (r"offsets are \[1, 2\]", "offsets", ([1, 2], [1, 2])),
        (r"offsets are \[\]", "offsets", ([], [])),
        ("ids can't be read", "offsets", ("not base64!", [0])),
        ("ids can't be read", "offsets", ("AAA=", [0])),
        ("Pass one flat list", "offsets", ([[1, 2]], [0, 2])),
        ("with the sum 3", "counts", ([1, 2], [1, 2])),
        ("None may be negative", "counts", ([1, 2], [-1, 1, 2])),
        ("they are torch.float32", "counts", ([1.0], [1])),
        ("the id -1", "lists", ([[1, -1]],)),
        ("the id 4294967297", "lists", ([[2**32 + 1]],)),
        ("one list of integer ids for each row", "lists", ([1, 2],)),
        ("one list of integer ids for each row", "lists", ([[[1], [2]]],)),
        ("one list of integer ids for each row", "lists", ([[1.5]],)),
        ("they are a mask", "lists", (torch.tensor([[True, False]]),)),
        ("they are bytes", "lists", ([b"AQAAAA=="],)),
        ("the id -100", "padded", ([[1, -100]],)),
        ("have the shape", "padded", ([1, 2],)),
    ],
)
def test_malformed_sets(message, form, given):
    with pytest.raises(ValueError, match=message):
        getattr(KeptSets, f"from_{form}")(*given)


def replay(engine, row, ids, target, sampling=Sampling(), **options):
    logits = torch.tensor(row, dtype=torch.float32, device=engine["device"], requires_grad=True)
    targets, kept = torch.tensor(target, device=logits.device), KeptSets.from_lists([ids])
    out = token_logprobs(logits, targets, sampling, kept=kept, backend=engine["backend"], **options)
    return out, torch.autograd.grad(out.logprobs, logits)[0].tolist()


@pytest.mark.parametrize(
    ("row", "ids", "sampling", "expected"),
    [
        ([30, 0, -1], [1, 2], Sampling(), -0.313262),  # far below the maximum
        ([2, 1, 1.01], [0, 1], Sampling(top_k=2), -1.313262),  # rounding moved the boundary
        ([2, 1, 1.01], [1, 0, 1, 0], Sampling(top_k=1), -1.313262),
        ([2, 1, 0], [0, 1], Sampling(temperature=0.5), -2.126928),
        ([2, 1, 0], [], Sampling(top_k=2), -1.313262),
        ([2, 1, math.nan], [0, 1], Sampling(), -1.313262),  # nothing else is read
    ],
)
def test_worked_examples(engine, row, ids, sampling, expected):
    out, gradient = replay(engine, row, ids, 1, sampling)
    assert (out.logprobs.item(), out.num_kept, out.in_support) == (pytest.approx(expected, abs=1e-6), 2, True)
    assert gradient[1] == pytest.approx(-math.expm1(expected) / sampling.temperature, abs=1e-5)
    assert gradient.count(0) == 1


def test_a_target_far_above_its_set(engine):
    out, gradient = replay(engine, [3000, 0, -1], [1, 2], 0)
    assert (out.logprobs, out.num_kept, out.in_support, gradient) == (0, 2, False, [0] * 3)
    out, gradient = replay(engine, [3000, 0, -1], [1, 2], 0, outside="-inf")
    assert (out.logprobs, out.num_kept, out.in_support, gradient) == (-math.inf, 2, False, [0] * 3)


@pytest.mark.parametrize(("target", "outside"), [(0, "-inf"), (1, "include")])
def test_a_set_whose_tokens_are_all_masked_is_no_broken_row(engine, target, outside):
    options = {"outside": outside, "entropy": True, "unfiltered": True}
    out, gradient = replay(engine, [0, -math.inf, 0], [1], target, **options)
    assert (out.logprobs, out.entropy, out.num_kept, out.in_support) == (-math.inf, 0, 0, False)
    assert gradient == [0] * 3 and out.unfiltered_entropy.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(("row", "ids"), [([2, 1, math.nan, 0], [1, 2]), ([2, 1, 0, 0], [1, 4])])
def test_a_nan_in_the_set_or_an_unchecked_id_breaks_the_row(engine, row, ids):
    out, gradient = replay(engine, row, ids, 1, check=False)
    assert (out.logprobs.isnan(), out.num_kept, out.in_support) == (True, 0, False)
    assert all(map(math.isnan, gradient))


def test_a_row_of_ignored_ids_is_not_read():
    logits = torch.tensor([[math.nan, 0], [0, 0]], requires_grad=True)
    out = gather_logprobs(logits, torch.tensor([[-100, -100], [1, -100]]))
    out.sum().backward()
    assert out.tolist() == [[0, 0], [pytest.approx(-math.log(2)), 0]]
    assert logits.grad.tolist() == [[0, 0], [-0.5, 0.5]]


def test_frozen_sets_outlast_a_change_of_the_logits():
    old, new, target = torch.tensor([3.0, 2, 0]), torch.tensor([3.0, 2, 9]), torch.tensor(1)
    frozen = kept_sets(old, Sampling(top_k=2), targets=target)
    assert token_logprobs(new, target, Sampling(top_k=2), kept=frozen).logprobs == pytest.approx(-1.313262)
    assert top_logprobs(new, 3, Sampling(top_k=2)).ids.tolist() == [2, 0, 1]
