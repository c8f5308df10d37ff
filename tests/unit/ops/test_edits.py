"""The logits processors' kernels against a sampler's loop, and what a call with edits costs."""

import math
import random
from unittest import mock

import executor
import pytest
import torch
from counting import counting
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_logprobs import KeptSets, Sampling, ops, token_logprobs
from nemo_logprobs.edits import Edits, History
from nemo_logprobs.ops.processor_tables import Place, Prepared
from nemo_logprobs.ops.processors import edited_rows
from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB = 3000
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.15}
COMMON = range(100, 106)  # Half of a history is made of these, so that bad words come up.


def masks():
    draw = random.Random(0)
    words = [[*draw.choices(COMMON, k=draw.randrange(4)), draw.randrange(VOCAB)] for _ in range(300)]
    words += [[101, token] for token in range(0, VOCAB, 7)]
    allowed = draw.sample(range(VOCAB), 2500)
    return {
        "bad_words": words,
        "allowed_token_ids": allowed,
        "min_tokens": 40,
        "stop_token_ids": [5, 102, 102],
    }


def worker(**generation):
    policy = SamplingLogprobsMixin()
    policy.cfg = {"generation": {"top_p": 0.9, **generation}}
    policy.sampling_overrides = {"engine_kind": "v0"}
    return policy


def random_ids(*shape):
    generator = torch.Generator().manual_seed(0)
    common = torch.randint(COMMON.start, COMMON.stop, shape, generator=generator)
    return common.where(
        torch.rand(shape, generator=generator) < 0.5, torch.randint(VOCAB, shape, generator=generator)
    )


def sampled_row(row, prompt, output, given):
    """An engine's steps on a whole float32 row, and the slope of each logit."""
    bias = torch.zeros(VOCAB)
    for token, value in given.logit_bias:
        bias[token] = value
    seen, counts = (
        torch.bincount(ids[ids >= 0], minlength=VOCAB) for ids in (torch.cat([prompt, output]), output)
    )
    before, after = bias, -(counts * given.frequency_penalty + counts.sign() * given.presence_penalty)
    if given.order == "sglang":
        before, after, seen = after, before, counts
    row, penalty = row + before, torch.where(seen > 0, given.repetition_penalty, 1.0)
    slope = torch.where(row > 0, 1 / penalty, penalty)
    row = torch.where(row > 0, row / penalty, row * penalty) + after
    said = output.tolist()
    banned = [word[-1] for word in given.bad_words if (*said[-4:], word[-1])[-len(word) :] == word]
    banned += given.stop_token_ids if len(said) < given.min_tokens else ()
    banned += set(range(VOCAB)).difference(given.allowed_token_ids or range(VOCAB))
    row[banned] = -math.inf
    return row, slope


KINDS = {
    "all": lambda: Edits(**PENALTIES, **masks(), logit_bias={100: -9.0, 103: 9.0, 2999: 0.5}),
    "sglang": lambda: Edits(**PENALTIES, **masks(), logit_bias={100: -9.0, 103: 9.0}, order="sglang"),
    "sglang's repetition": lambda: Edits(repetition_penalty=1.2, order="sglang"),
    "masks": lambda: Edits(**masks()),
    "repetition": lambda: Edits(repetition_penalty=0.8),
    "frequency": lambda: Edits(frequency_penalty=0.1),
}
LAYOUTS = {
    "aligned": (0, 2400, lambda x: x.contiguous()),
    "ragged": (99, 2901, lambda x: x.contiguous()),
    "transposed": (101, 700, lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(12, 36)
def test_the_kernels_give_a_samplers_bits_on_any_shard(engine, kind, layout):
    """Two long sequences, the first with two requests. Their rows come in no order."""
    given, (start, width, lay_out), device = KINDS[kind](), LAYOUTS[layout], engine["device"]
    ids, draw = random_ids(2000), random.Random(0)
    ids[:3], ids[1199] = -100, 101
    requests = [(0, 50, 400), (0, 500, 1200), (1200, 1201, 2000)]
    bounds = [(p, o, e) for p, o, last in requests for e in (o, o + 1, o + 2, o + 39, o + 40, last)]
    bounds += [(p, o, draw.randrange(o, last)) for p, o, last in requests * 4]
    draw.shuffle(bounds)
    generator = torch.Generator().manual_seed(0)
    logits, upstream = torch.randn(2, len(bounds), VOCAB, generator=generator).bfloat16()
    pairs = [
        sampled_row(x.float(), ids[p:o], ids[o:e], given) for x, (p, o, e) in zip(logits, bounds, strict=True)
    ]
    expected, slopes = (torch.stack(each)[:, start : start + width] for each in zip(*pairs, strict=True))

    shard = lay_out(logits[:, start : start + width].to(device).unflatten(0, (5, 6)))
    used = torch.arange(len(bounds)) != 7
    history = History(ids.to(device), *torch.tensor(bounds, device=device).T)
    prepared = Prepared(given, Place(start, width, shard.dtype, shard.device, 1.0))
    processors = prepared.for_rows(engine["backend"], history, used.to(device)).select(slice(4, None))
    edited = processors.edit(shard, 4)
    assert edited.dtype == (torch.bfloat16 if kind == "masks" else torch.float32)
    assert torch.equal(edited.cpu().float()[used[4:]], expected[4:][used[4:]])

    grad = (upstream[:, start : start + width] * used[:, None]).masked_fill(expected == -math.inf, 0)
    out = processors.backward(edited.copy_(grad[4:]), shard, shard, 4).flatten(0, 1).cpu()
    assert torch.equal(out[:4], logits[:4, start : start + width])
    torch.testing.assert_close(out[4:].float(), (grad * slopes)[4:], rtol=2**-8, atol=0)


def test_logsumexp_is_that_of_the_unedited_logits():
    ids, logits = random_ids(1, 6), torch.randn(1, 6, VOCAB, generator=torch.Generator().manual_seed(0))
    policy, options = worker(temperature=0.5, **PENALTIES), {"token_mask": torch.arange(6)[None] > 0}
    out = policy.compute_logprobs(logits.requires_grad_(), ids, logsumexp=True, **options)
    found, expected = out.logsumexp[:, 1:], (logits[:, :-1] / 0.5).logsumexp(2)
    assert out.unfiltered_logprobs is None
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (found, expected)))


@pytest.mark.parametrize(("order", "expected"), [("vllm", [1, 1, 2]), ("sglang", [2, 1.75, 2])])
def test_each_engines_order_by_hand(order, expected):
    """The prompt is token 0, and the output so far token 1."""
    given = Edits(repetition_penalty=2, frequency_penalty=0.5, logit_bias={1: 1}, order=order)
    history = History(torch.tensor([0, 1]), *torch.tensor([[0], [1], [2]]))
    assert edited_rows(torch.full((1, 3), 2.0), (torch.tensor([0]),), given, history).tolist() == [expected]


@pytest.mark.parametrize("vocab_size", [VOCAB, 2900])
@pytest.mark.sample(1)
def test_backward_needs_only_the_kept_blocks(engine, vocab_size):
    """With an outside target in a block of its own, a broken row, unscored rows and padding."""
    generator, device = torch.Generator().manual_seed(0), engine["device"]
    ids, mask = random_ids(1, 24) % 2900, torch.arange(24)[None] > 4
    logits = torch.randn(1, 24, VOCAB, generator=generator).bfloat16()
    logits[..., COMMON.start : COMMON.stop] += 4
    logits[0, 9, 1000] = math.nan
    options = {"backend": engine["backend"], "vocab_size": vocab_size}
    leaf = logits.to(device).requires_grad_()
    policy = worker(**PENALTIES, top_k=8)
    out = policy.compute_logprobs(leaf, ids.to(device), token_mask=mask.to(device), **options)
    (found,) = torch.autograd.grad(out.logprobs.sum(), leaf)

    rows = [
        sampled_row(logits[0, i - 1].float(), ids[0, :5], ids[0, 5:i], Edits(**PENALTIES))
        for i in range(5, 24)
    ]
    edited, slopes = (torch.stack(each).detach().to(device) for each in zip(*rows, strict=True))
    plain = token_logprobs(
        edited.requires_grad_(), ids[0, 5:].to(device), Sampling(top_k=8, top_p=0.9), **options
    )
    expected = torch.autograd.grad(plain.logprobs.sum(), edited)[0] * slopes
    assert not plain.in_support.all() and expected[5].isnan().all() and not found[0, [0, 1, 2, 3, 23]].any()
    torch.testing.assert_close(found[0, 4:23].float(), expected, rtol=2**-8, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 5])
def test_pieces_that_fit_the_cache_change_no_bit(rows):
    ids, policy = random_ids(2, 23), worker(**PENALTIES)
    logits = torch.randn(2, 23, VOCAB, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()

    def score():
        logprobs = policy.compute_logprobs(logits, ids, token_mask=ids >= 0).logprobs
        return logprobs, *torch.autograd.grad(logprobs, logits, torch.arange(46.0).view(2, 23))

    expected = score()
    with mock.patch.object(ops.processors, "CACHED_BYTES", rows * VOCAB * 4):
        torch.testing.assert_close(score(), expected, rtol=0, atol=0)


def test_edited_rows_takes_some_rows_of_a_shard():
    given, ids, logits = KINDS["all"](), random_ids(60), torch.randn(2, 3, VOCAB)
    history = History(ids, *torch.tensor([[0, 10, 30], [30, 35, 59]]).T)
    out = edited_rows(logits[..., 50:], (torch.tensor([1, 0]), torch.tensor([0, 2])), given, history, 50)
    assert torch.equal(out[0], sampled_row(logits[1, 0], ids[:10], ids[10:30], given)[0][50:])
    assert torch.equal(out[1], sampled_row(logits[0, 2], ids[30:35], ids[35:59], given)[0][50:])


@pytest.mark.executor
@pytest.mark.parametrize("replayed", [False, True], ids=["recomputed", "replayed"])
def test_waits_and_launches_do_not_grow_with_the_rows(replayed):
    policy = worker(**PENALTIES, bad_words=[[100, 101, 102]], min_tokens=2, stop_token_ids=[5])

    def count(length):
        ids, logits = random_ids(2, length) % 128, torch.randn(2, length, 128).bfloat16().requires_grad_()
        options = {"token_mask": ids >= 0, "check": False, "backend": "triton"}
        options["kept"] = KeptSets.from_padded(torch.stack([ids, ids // 2], 2)) if replayed else None
        with counting() as counts:
            torch.autograd.grad(policy.compute_logprobs(logits, ids, **options).logprobs.sum(), logits)
        return counts

    _, few, many = count(8), count(8), count(200)
    assert len(few.launches) == len(many.launches)
    assert len(many.waits) == 2 * replayed, many.waits  # The mixin has one for the sets too.
    assert len(few.waits) == len(many.waits)


class Work(TorchDispatchMode):
    """Counts the elements that torch's operations produce."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not op.is_view and "index_put" not in op.name():  # That one returns all of the tensor.
            self.elements += sum(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor))
        return out


@pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=[pytest.mark.executor, pytest.mark.slow])]
)
def test_the_head_with_penalties_is_linear_in_the_tokens(backend):
    """One sequence, in chunks of 256 rows. Compiled kernels count their instructions."""
    torch.manual_seed(0)
    policy, weight = worker(**PENALTIES), torch.randn(128, 4).bfloat16().requires_grad_()

    def work(tokens):
        ids, hidden, instructions = random_ids(1, tokens) % 128, torch.randn(1, tokens, 4).bfloat16(), []
        options = {"weight": weight, "max_scratch_bytes": 256 * 128 * 8, "backend": backend, "check": False}
        with (
            Work() as done,
            executor.listening(lambda _, counts: instructions.append(counts.warp_instructions)),
        ):
            policy.compute_logprobs(hidden, ids, token_mask=ids >= 0, **options).logprobs.sum().backward()
        return done.elements if backend == "torch" else sum(instructions)

    # A row's work grows until its history has every token of the vocabulary. On torch that shows.
    short = 2048 if backend == "torch" else 512
    assert 0 < work(4 * short) < 4.2 * work(short)


def test_long_lists_of_ids_are_validated_and_prepared_once():
    vocab = 151_936
    allowed, words = list(range(150_000)), [[token, 7] for token in range(5000)]
    policy = worker(allowed_token_ids=allowed, bad_words=words, logit_bias=dict.fromkeys(range(5000), 0.5))
    logits, ids = torch.randn(1, 8, vocab), torch.arange(8)[None]
    with (
        mock.patch.object(ops.processors, "validate", wraps=ops.processors.validate) as validated,
        mock.patch.object(ops.processors, "Prepared", wraps=Prepared) as prepared,
    ):
        with torch.inference_mode():
            first = policy.compute_logprobs(logits, ids, token_mask=ids > 0).logprobs
        again = policy.compute_logprobs(logits.requires_grad_(), ids, token_mask=ids > 0).logprobs
        again[0, :7].sum().backward()
        assert (validated.call_count, prepared.call_count) == (1, 1)
        assert torch.equal(first, again) and first[0, 7] == -math.inf
        with pytest.raises(ValueError, match="token ids from 0 to 149998"):
            policy.compute_logprobs(logits, ids, token_mask=ids > 0, vocab_size=149_999)
