"""`linear_divergence` and `linear_gather_logprobs` give what `linear` and then the unfused call give."""

import math
import re
from unittest import mock

import pytest
import torch
from meshes import make_mesh, spread
from torch.distributed.tensor import Replicate, Shard
from torch.nn.functional import linear

from nemo_logprobs import (
    KeptSets,
    Sampling,
    divergence,
    gather_logprobs,
    linear_divergence,
    linear_gather_logprobs,
)
from nemo_logprobs.conformance import SHARDINGS
from nemo_logprobs.conformance.compare import expect
from nemo_logprobs.conformance.shards import Shards
from nemo_logprobs.kernels import sparse as sparse_products
from nemo_logprobs.kernels.divergence import KINDS
from nemo_logprobs.ops.head.projection import Projection

ROWS, VOCAB = (3, 4), 701
REGIMES = {
    "no filter": (Sampling(temperature=1.3), None),
    "few kept": (Sampling(temperature=0.6, top_k=20, top_p=0.95), None),
    "many kept": (Sampling(temperature=3.0, top_p=0.9), None),
    "some rows filtered": (Sampling(top_k=torch.tensor([[4], [0], [9]])), None),
    "replayed or not": (Sampling(top_k=5), [[], [3, 700, 3], range(50)] * 4),
    "large sets": (Sampling(), [range(1, VOCAB, 2)] * 12),
}


def make_head(size, dtype, seed):
    """Every sum in the product is exact in float32, so that no order of adding can move a cutoff."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randint(-3, 4, (*ROWS, size), generator=generator)
    weight, bias = (
        torch.randint(-64, 65, shape, generator=generator) / 64 for shape in ((VOCAB, size), (VOCAB,))
    )
    return [each.to(dtype) for each in (hidden, weight, bias)]


def logits_of(head, softcap=None, logit_scale=None, logits_dtype=None):
    """The product, as a leaf, and the logits."""
    product = linear(*(each.to(logits_dtype) for each in head)).requires_grad_()
    return product, (product if softcap is None else (product / softcap).tanh() * softcap) * (
        logit_scale or 1
    )


def local(head, shards, device, frozen=False):
    hidden, weight, bias = head
    rest = (
        each.to(device).requires_grad_(not frozen) for each in (shards.take(weight.T).T, shards.take(bias))
    )
    return [hidden.clone().to(device).requires_grad_(), *rest]


def assert_chain_rule(shards, head, leaves, product):
    """Each gradient is within a few roundings of the terms that it sums."""
    g, (h, w, _) = product.grad.double().flatten(0, 1), (each.double() for each in head)
    chain = [(leaves[0].grad.cpu().flatten(0, 1), g, w)]
    if leaves[1].requires_grad:
        of_weight, of_bias = (
            shards.join(shards.exchange(each.grad.cpu().t()))[..., :VOCAB] for each in leaves[1:]
        )
        chain += [(of_weight, h.flatten(0, 1).T, g), (of_bias, g.new_ones(len(g)), g)]
    for found, a, b in chain:
        expect("gradient", found, a @ b, 4 * torch.finfo(found.dtype).eps * (a.abs() @ b.abs()) + 1e-5)


def head_options(turn):
    dtype = (torch.float32, torch.bfloat16)[turn % 2]
    options = {"softcap": 16.0 if turn % 3 == 0 else None, "logit_scale": 0.5 if turn % 5 < 2 else None}
    return dtype, options | {"logits_dtype": torch.float32 if turn % 4 == 1 or turn % 3 == 0 else None}


def divergence_equals_unfused(group, engine, regime, turn):
    (sampling, sets), device = REGIMES[regime], engine["device"]
    (dtype, own), (teacher_dtype, theirs) = head_options(turn), head_options(turn + 2)
    student, teacher = make_head(12, dtype, turn), make_head(7, teacher_dtype, -turn)
    mask, upstream = torch.arange(12).view(ROWS) != 5, torch.linspace(-1, 2, 12).view(ROWS)
    options = {"kind": KINDS[turn % 3], "beta": 0.6, "kept": sets and KeptSets.from_lists(sets)}
    product, logits = logits_of(student, **own)
    wanted = divergence(logits, logits_of(teacher, **theirs)[1], sampling, mask=mask, **options)
    wanted.backward(upstream)

    shards = Shards(VOCAB, group, SHARDINGS[turn % 5])
    mine, teachers = local(student, shards, device, frozen=turn % 4 == 3), local(teacher, shards, device)
    teachers[0].data[1, 1] = math.nan  # The mask has it off.
    options |= own | {f"teacher_{name}": value for name, value in theirs.items()}
    options |= {
        "bias": mine[2],
        "teacher_bias": teachers[2],
        "mask": mask.to(device),
        "backend": engine["backend"],
    }
    options |= shards.keywords(check=turn % 4 > 0) | {"max_scratch_bytes": 40 * VOCAB if turn % 7 else None}
    out = linear_divergence(*mine[:2], *teachers[:2], sampling, **options)
    out.backward(upstream.to(device))
    torch.testing.assert_close(out.cpu(), wanted, rtol=2e-6, atol=2e-6)
    assert_chain_rule(shards, student, mine, product)
    assert [each.grad for each in teachers] == [None] * 3


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.sample(6, 30)
def test_linear_divergence(pool, size, engine, regime):
    pool.run(size, divergence_equals_unfused, engine, regime, 4 * list(REGIMES).index(regime) + size)


def gather_equals_unfused(group, engine, regime, turn):
    (dtype, options), sampling, device = head_options(turn), REGIMES[regime][0], engine["device"]
    head = make_head(12, dtype, turn)
    product, logits = logits_of(head, **options)
    ids = logits.topk(30).indices[..., ::6].clone()
    ids[0, 0], ids[0, 1, :2], ids[2, 2, 1] = -100, -1, ids[2, 2, 0]
    upstream, wanted = (
        torch.linspace(-1, 2, ids.numel()).view(ids.shape),
        gather_logprobs(logits, ids, sampling),
    )
    wanted.backward(upstream)

    shards = Shards(VOCAB, group, SHARDINGS[turn % 5])
    mine = local(head, shards, device, frozen=turn % 4 == 1)
    options |= shards.keywords(check=turn % 4 > 0) | {
        "max_scratch_bytes": 40 * VOCAB,
        "backend": engine["backend"],
    }
    out = linear_gather_logprobs(*mine[:2], ids.to(device), sampling, bias=mine[2], **options)
    out.backward(upstream.to(device))
    torch.testing.assert_close(out.cpu(), wanted, rtol=1e-6, atol=2e-6)
    assert_chain_rule(shards, head, mine, product)


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize("regime", ["no filter", "few kept"])
@pytest.mark.sample(3, 12)
def test_linear_gather_logprobs(pool, size, engine, regime):
    pool.run(size, gather_equals_unfused, engine, regime, 3 * list(REGIMES).index(regime) + size)


@pytest.mark.parametrize(("regime", "count"), [("few kept", 1), ("no filter", 2)])
def test_equal_heads_give_zero_and_a_filter_spares_the_dense_products(regime, count):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(n, 64, generator=generator).bfloat16().requires_grad_() for n in (40, VOCAB)
    )
    with mock.patch.object(Projection, "dense", autospec=True, side_effect=Projection.dense) as dense:
        out = linear_divergence(hidden, weight, hidden, weight, REGIMES[regime][0])
        out.sum().backward()
    assert dense.call_count == count
    assert not (out.any() or hidden.grad.any() or weight.grad.any())


@pytest.mark.parametrize(("regime", "sparse"), [("replayed or not", True), ("large sets", False)])
def test_large_sets_take_a_dense_backward_pass(regime, sparse):
    student, teacher = (make_head(8, torch.float32, n)[:2] for n in (0, 1))
    weight, kept = student[1].requires_grad_(), KeptSets.from_lists(REGIMES[regime][1])
    out = linear_divergence(*student, *teacher, kept=kept, softcap=4.0, backend="torch").sum()
    with mock.patch.object(
        sparse_products, "embedding_bag", side_effect=sparse_products.embedding_bag
    ) as bag:
        first, second = (torch.autograd.grad(out, weight, retain_graph=True)[0] for _ in range(2))
    assert bag.called == sparse
    assert first.any() and torch.equal(first, second)


def test_a_teacher_from_inference_mode():
    (hidden, weight, _), teacher = (make_head(8, torch.float32, n) for n in (0, 1))
    with torch.inference_mode():
        frozen = [each.clone() for each in teacher]
    outs = (
        linear_divergence(hidden, weight.requires_grad_(), *head[:2], teacher_bias=head[2], backend="torch")
        for head in (frozen, teacher)
    )
    assert torch.equal(*(torch.autograd.grad(out.sum(), weight)[0] for out in outs))


def test_a_teacher_that_changes_before_backward_is_noticed():
    (hidden, weight, _), (teacher_hidden, teacher_weight, _) = (
        make_head(8, torch.float32, n) for n in (0, 1)
    )
    out = linear_divergence(hidden, weight.requires_grad_(), teacher_hidden, teacher_weight)
    teacher_weight.mul_(0.99)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def with_dtensors(group):
    mesh, heads = make_mesh(group, "cpu", 1), [make_head(size, torch.float32, size)[:2] for size in (12, 7)]
    whole = [each.requires_grad_() for head in heads for each in head]
    placed = [
        spread(each.detach(), mesh, [p]).requires_grad_()
        for each, p in zip(whole, [Shard(1), Shard(0), Replicate(), Shard(0)], strict=True)
    ]
    found, wanted = (linear_divergence(*each, REGIMES["few kept"][0]) for each in (placed, whole))
    (found.sum() + wanted.sum()).backward()
    torch.testing.assert_close(found, wanted)
    for shard, leaf in zip(placed[:2], whole, strict=False):
        torch.testing.assert_close(shard.grad.full_tensor(), leaf.grad)
    for message, teacher in {
        "Shard the two alike": whole[2:],
        "In the teacher's head: The hidden size is 12": [placed[0], placed[3]],
        "The student has 701 tokens here, and the teacher 700": [
            placed[2],
            spread(whole[3][:-1].detach(), mesh, [Shard(0)]),
        ],
    }.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            linear_divergence(*placed[:2], *teacher)


@pytest.mark.sizes(2)
def test_dtensors_and_bad_teachers(pool, size):
    pool.run(size, with_dtensors)


def differently_padded(group, engine, fused):
    """290 tokens. Only the last rank's padding differs, or else the shards don't line up."""
    sides = [[each.to(engine["device"]) for each in make_head(8, torch.float32, seed)[:2]] for seed in (0, 1)]
    whole = [linear(hidden, weight[:290]) for hidden, weight in sides]
    wanted = divergence(whole[0].requires_grad_(), whole[1], REGIMES["few kept"][0])
    wanted.sum().backward()

    def score(*shards, **options):
        weights = [weight[shard] for (_, weight), shard in zip(sides, shards, strict=True)]
        options |= {"sampling": REGIMES["few kept"][0], "group": group, "backend": engine["backend"]}
        if fused:
            return linear_divergence(
                sides[0][0], weights[0].requires_grad_(), sides[1][0], weights[1], **options
            ), weights[0]
        logits = [linear(hidden, weight) for (hidden, _), weight in zip(sides, weights, strict=True)]
        return divergence(logits[0].requires_grad_(), logits[1], **options), logits[0]

    start, is_last = 100 * group.rank(), group.rank() == group.size() - 1
    for ends in ((304, 320), (320, 304)):
        shards = [slice(start, end if is_last else start + 100) for end in ends]
        found, leaf = score(*shards, vocab_size=290)
        found.sum().backward()
        torch.testing.assert_close(found, wanted)
        gradient = torch.nn.functional.pad(whole[0].grad, (0, 30))[..., shards[0]]
        torch.testing.assert_close(
            leaf.grad, gradient.flatten(0, 1).T @ sides[0][0].flatten(0, 1) if fused else gradient
        )
    with pytest.raises(ValueError, match="If only their padding differs, pass vocab_size"):
        score(*shards)
    with pytest.raises(ValueError, match="The shards don't line up"):
        even = [
            slice(group.rank() * width, (group.rank() + 1) * width)
            for width in (304 // group.size(), 280 // group.size())
        ]
        score(*even, vocab_size=290)


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.sample(3, 8)
def test_a_teacher_may_be_padded_differently(pool, size, engine, fused):
    pool.run(size, differently_padded, engine, fused)
