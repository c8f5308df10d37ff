"""Bad input raises the same ValueError on every rank, and the group goes on working."""

import math
import re

import pytest
import torch

from nemo_logprobs import Sampling, log_softmax, token_logprobs
from nemo_logprobs.conformance.shards import Shards

VOCAB = 24
LOGITS = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(0))
TARGETS = torch.tensor([0, 11, 23])


def good_call(group, engine):
    logits = Shards(VOCAB, group).take(LOGITS).to(engine["device"])
    return {
        "logits": logits,
        "targets": TARGETS.to(logits.device),
        "group": group,
        "backend": engine["backend"],
    }


def sampling(**settings):
    return lambda call: {"sampling": Sampling(**settings)}


def per_row(name, values):
    return lambda call: {"sampling": Sampling(**{name: torch.tensor(values, device=call["logits"].device)})}


def targets(values):
    return lambda call: {"targets": torch.tensor(values, device=call["logits"].device)}


def start(call):
    return Shards(VOCAB, call["group"]).mine.start


# By name: a word that the message must have, and what to change in a good call.
BAD_ARGUMENTS = {
    "negative temperature": ("temperature", sampling(temperature=-1.0)),
    "NaN temperature": ("temperature", sampling(temperature=math.nan)),
    "infinite temperature": ("temperature", sampling(temperature=math.inf)),
    "no temperature": ("temperature", sampling(temperature=None)),
    "top_k below -1": ("top_k", sampling(top_k=-2)),
    "fractional top_k": ("top_k", sampling(top_k=2.5)),
    "top_p of 0": ("top_p", sampling(top_p=0.0)),
    "top_p over 1": ("top_p", sampling(top_p=1.01)),
    "NaN top_p": ("top_p", sampling(top_p=math.nan)),
    "top_p as text": ("top_p", sampling(top_p="0.9")),
    "negative min_p": ("min_p", sampling(min_p=-0.1)),
    "min_p over 1": ("min_p", sampling(min_p=2.0)),
    "one row's temperature": ("temperature", per_row("temperature", [1.0, -1.0, 1.0])),
    "one row's top_k": ("top_k", per_row("top_k", [1, 1, -5])),
    "one row's top_p": ("top_p", per_row("top_p", [math.nan, 0.5, 0.5])),
    "one row's min_p": ("min_p", per_row("min_p", [0.0, 1.5, 0.0])),
    "float top_k tensor": ("top_k", per_row("top_k", [1.0, 2.0, 3.0])),
    "settings for other rows": ("top_p", per_row("top_p", [0.5, 0.5])),
    "settings that add rows": ("top_p", per_row("top_p", [[0.5], [0.5]])),
    "sampling as a dict": ("sampling", lambda call: {"sampling": {"top_k": 3}}),
    "integer logits": ("logits", lambda call: {"logits": call["logits"].long()}),
    "scalar logits": ("logits", lambda call: {"logits": call["logits"][0, 0]}),
    "logits as a list": ("logits", lambda call: {"logits": call["logits"].tolist()}),
    "too few targets": ("targets", targets([0, 1])),
    "targets that would broadcast": ("targets", targets([0])),
    "float targets": ("targets", targets([0.0, 1.0, 2.0])),
    "target beyond the vocabulary": ("target", targets([0, VOCAB, 2])),
    "target that wraps in int32": ("target", targets([0, 2**32 + 1, 2])),
    "negative target": ("target", targets([0, -1, 2])),
    "target in the padding": ("target|vocab_size", lambda call: {"vocab_size": VOCAB - 1}),
    "vocab_size beyond the shards": ("vocab_size", lambda call: {"vocab_size": VOCAB + 1}),
    "vocab_size of 0": ("vocab_size", lambda call: {"vocab_size": 0}),
    "negative vocab_start": ("vocab_start", lambda call: {"vocab_start": -1}),
    "vocabulary over the limit": (
        "vocabulary",
        lambda call: {"logits": call["logits"][:, :1].expand(3, 2**22 + 1)},
    ),
    "unknown backend": ("backend", lambda call: {"backend": "cutlass"}),
}

# Each is a valid call, made by one rank while the others make the good one.
DISAGREEMENTS = {
    "dtype": ("dtype", lambda call: {"logits": call["logits"].bfloat16()}),
    "rows": ("rows", lambda call: {"logits": call["logits"][:2], "targets": call["targets"][:2]}),
    "targets": ("target", targets([0, 11, 22])),
    "order of targets": ("target", targets([11, 0, 23])),
    "ignored rows": ("target", targets([0, -100, 23])),
    "temperature": ("temperature", sampling(temperature=0.9)),
    "top_k": ("top_k", sampling(top_k=3)),
    "top_p": ("top_p", sampling(top_p=0.9)),
    "a flag": ("keep_top_p_ties", sampling(keep_top_p_ties=True)),
    "a row's min_p": ("min_p", per_row("min_p", [0.0, 0.1, 0.0])),
    "entropy": ("entropy", lambda call: {"entropy": True}),
    "unfiltered": ("unfiltered", lambda call: {"unfiltered": True}),
    "outside": ("outside", lambda call: {"outside": "-inf"}),
    "operation": ("operation|log_softmax", lambda call: {"operation": log_softmax}),
}

# Each is what every rank does.
BAD_SHARDS = {
    "overlap": ("overlap", lambda call: {"vocab_start": max(0, start(call) - 1)}),
    "gap": ("gap", lambda call: {"vocab_start": 2 * start(call)}),
    "no first column": ("gap|vocab_start", lambda call: {"vocab_start": start(call) + 1}),
    "gathered": ("gathered", lambda call: {"logits": LOGITS.to(call["logits"].device), "vocab_size": VOCAB}),
    "over the limit only together": (
        "vocabulary",
        lambda call: {"logits": call["logits"][:, :1].expand(3, 2**21 + 1)},
    ),
}

OTHERS = {
    "unknown outside": ("outside", lambda call: {"outside": "drop"}),
    "requires_grad": ("grad", lambda call: {"logits": call["logits"].requires_grad_()}),
    "another backend": ("backend", lambda call: {"backend": "numba"}),
    "rows swapped": ("top_k", per_row("top_k", [2, 1, 3])),
}

FAULTS = BAD_ARGUMENTS | DISAGREEMENTS | BAD_SHARDS | OTHERS


def fail_then_recover(group, engine, fault, culprits, common):
    call = {"operation": token_logprobs, **good_call(group, engine), **common}
    if group.rank() in culprits:
        call |= FAULTS[fault][1](call)
    message = None
    try:
        call.pop("operation")(**call)
    except ValueError as error:
        message = str(error)
    return message, token_logprobs(**good_call(group, engine)).logprobs.cpu()


def assert_refused(pool, size, engine, fault, culprits, **common):
    messages, afterwards = zip(
        *pool.run(size, fail_then_recover, engine, fault, culprits, common), strict=True
    )
    assert messages[0] is not None, "nothing was raised"
    assert messages == (messages[0],) * size
    assert re.search(FAULTS[fault][0], messages[0], re.IGNORECASE), messages[0]
    for logprobs in afterwards:
        torch.testing.assert_close(logprobs, LOGITS.log_softmax(1)[range(3), TARGETS], rtol=0, atol=1e-5)


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize("fault", [*BAD_ARGUMENTS, "unknown outside"])
@pytest.mark.sample(24, 40)
def test_bad_argument_on_every_rank(pool, size, engine, fault):
    assert_refused(pool, size, engine, fault, range(size))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
@pytest.mark.sample(2, 12)
def test_bad_argument_to_log_softmax(pool, size, engine, fault):
    assert_refused(pool, size, engine, fault, [0], operation=log_softmax)


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("fault", [*BAD_ARGUMENTS, "unknown outside", *DISAGREEMENTS])
@pytest.mark.sample(2, 40)
def test_one_rank_at_fault(pool, size, engine, fault):
    assert_refused(pool, size, engine, fault, [1])


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("fault", BAD_SHARDS)
def test_shards_that_are_not_one_vocabulary(pool, size, engine, fault):
    assert_refused(pool, size, engine, fault, range(size))


@pytest.mark.sizes(2)
def test_the_same_settings_in_different_rows(pool, size, engine):
    assert_refused(pool, size, engine, "rows swapped", [1], sampling=Sampling(top_k=torch.tensor([1, 2, 3])))


@pytest.mark.sizes(2)
def test_log_softmax_needs_every_rank_in_its_backward(pool, size, engine):
    assert_refused(pool, size, engine, "requires_grad", [1], operation=log_softmax)


@pytest.mark.sizes(2)
def test_ranks_on_different_backends(pool, size):
    assert_refused(pool, size, {"backend": "torch", "device": "cpu"}, "another backend", [1])


def unchecked(group, engine, fault, with_start):
    call = good_call(group, engine) | {"check": False}
    call |= FAULTS[fault][1](call) | ({"vocab_start": start(call)} if with_start else {})
    try:
        return token_logprobs(**call).logprobs.isnan().tolist()
    except ValueError as error:
        return str(error)


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize(
    ("fault", "row"),
    [
        ("target beyond the vocabulary", 1),
        ("target that wraps in int32", 1),
        ("negative target", 1),
        ("target in the padding", 2),
        ("one row's temperature", 1),
        ("one row's top_k", 2),
        ("one row's top_p", 0),
        ("one row's min_p", 1),
    ],
)
def test_without_the_check_a_bad_row_is_nan(pool, size, engine, fault, row):
    assert pool.run(size, unchecked, engine, fault, True) == [[i == row for i in range(3)]] * size


@pytest.mark.sizes(2)
def test_without_the_check_shards_need_their_start(pool, size, engine):
    for message in pool.run(size, unchecked, engine, "top_k", False):
        assert "vocab_start" in message


def one_row(group, top_k):
    logits = torch.tensor([[1.0, 2, 3, 4]]).chunk(2, 1)[group.rank()]
    sampling = Sampling(top_k=torch.tensor(top_k) if group.rank() else 2)
    return token_logprobs(logits, torch.tensor([3]), sampling, group=group).logprobs.item()


def one_row_that_differs(group):
    with pytest.raises(ValueError, match="disagree on top_k"):
        one_row(group, 3)


@pytest.mark.sizes(2)
def test_one_row_with_top_k_as_a_number_and_as_a_tensor(pool, size):
    assert pool.run(size, one_row, 2) == [pytest.approx(-0.31326, abs=1e-5)] * 2
    pool.run(size, one_row_that_differs)
