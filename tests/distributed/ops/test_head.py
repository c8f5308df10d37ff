"""The fused head gives what `linear` and then `token_logprobs` give, without holding the logits."""

import itertools
import math
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from counting import Traffic
from meshes import make_mesh, spread
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_logprobs import KeptSets, Sampling, linear_token_logprobs, token_logprobs
from nemo_logprobs.conformance import DTYPES, SHARDINGS
from nemo_logprobs.conformance.compare import expect
from nemo_logprobs.conformance.shards import Shards
from nemo_logprobs.ops import replay

VOCAB, HIDDEN = 701, 12
FLOATS = ("logprobs", "entropy", "unfiltered_logprobs", "unfiltered_entropy", "logsumexp")
FILTERS = Sampling(temperature=0.7, top_k=300, top_p=0.9)


def make_head(rows, flat=slice(0), seed=0):
    """Every sum in the product is exact in float32, so that no order of adding can move a cutoff."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randint(-3, 4, (*rows, HIDDEN), generator=generator).float()
    hidden.view(-1, HIDDEN)[flat] /= 16
    weight = torch.randint(-64, 65, (VOCAB, HIDDEN), generator=generator) / 64
    bias = torch.randint(-16, 17, (VOCAB,), generator=generator) / 64
    targets = linear(hidden, weight).topk(3).indices[..., 2].clone()
    return hidden, weight, bias, targets


def some_sets(targets, sizes):
    draw = random.Random(0)
    lists = [draw.choices(range(VOCAB), k=draw.choice(sizes)) for _ in range(targets.numel())]
    pairs = zip(lists, targets.flatten().tolist(), strict=True)
    return KeptSets.from_lists(ids + [t] * (t >= 0 and len(ids) % 2) for ids, t in pairs)


REGIMES = {
    "peaked": {},
    "flat": {"flat": slice(None)},
    "mixed": {"flat": slice(5)},
    "no-filter": {"sampling": Sampling(temperature=1.3)},
    "unfiltered": {"unfiltered": True, "token_rank": True},
    "logsumexp": {"logsumexp": True},
    "outside": {"sampling": Sampling(top_k=2), "outside": "-inf"},
    "replayed": {"sets": [1, 4, 21]},
    "replayed-outside": {"sets": [1, 4, 21], "outside": "-inf"},
    "replayed-or-not": {"sets": [0, 5, 6], "flat": slice(3)},
    "replayed-and-ranked": {"sets": [0, 5, 6], "token_rank": True},
    "replayed-and-unfiltered": {"sets": [0, 5, 6], "unfiltered": True},
    "replayed-and-logsumexp": {"sets": [0, 5, 6], "logsumexp": True},
    "replayed-large-sets": {"sets": [301, 400]},
    "broken": {"broken": True},
    "replayed-broken": {"sets": [3], "broken": True},
}


def equals_unfused(group, engine, regime, turn):
    options, device = dict(REGIMES[regime], entropy=True, backend=engine["backend"]), engine["device"]
    dtype = DTYPES[turn % (3 if engine["backend"] == "triton" else 4)]
    rows = (3, 5)
    hidden, weight, bias, targets = make_head(rows, options.pop("flat", slice(0)), turn)
    targets[1, 0], hidden[1, 0] = -100, math.nan  # An ignored row is never read.
    hidden[0, 1, 0] += math.nan if options.pop("broken", False) else 0
    options["kept"] = some_sets(targets, options.pop("sets")) if "sets" in options else None
    sampling, softcap = options.pop("sampling", FILTERS), (None, None, 16.0)[turn % 3]
    hidden, weight, targets = hidden.to(device, dtype), weight.to(dtype), targets.to(device)
    bias = bias.to(dtype) if turn % 5 < 3 else None

    clean = hidden.masked_fill((targets == -100)[..., None], 0)
    scale = 0.75 if turn // 2 % 2 else None
    logits_dtype = torch.float32 if dtype.itemsize == 2 and turn // 4 % 2 else None
    inputs = (x if x is None else x.to(device, logits_dtype) for x in (clean, weight, bias))
    product = linear(*inputs).requires_grad_()
    logits = product if softcap is None else (product / softcap).tanh() * softcap
    expected = token_logprobs(logits * (scale or 1), targets, sampling, **options)
    options |= {"logit_scale": scale, "logits_dtype": logits_dtype}

    shards = Shards(VOCAB, group, SHARDINGS[turn % 5])
    mine = {"weight": shards.take(weight.T).T, "bias": None if bias is None else shards.take(bias)}
    mine = {"hidden": hidden} | {name: value.to(device) for name, value in mine.items() if value is not None}
    options |= shards.keywords(check=turn % 4 > 0)
    options["max_scratch_bytes"] = None if turn % 7 == 0 else 4 * VOCAB * dtype.itemsize
    trained = ["hidden"] if turn // 3 % 3 == 1 else mine
    leaves = {name: mine[name].requires_grad_() for name in trained}
    out = linear_token_logprobs(**mine, targets=targets, sampling=sampling, softcap=softcap, **options)
    for name, value in vars(expected).items():
        if value is None:
            assert getattr(out, name) is None
        else:
            torch.testing.assert_close(getattr(out, name), value, rtol=0, atol=2e-6, equal_nan=True, msg=name)

    names = [name for name in FLOATS if getattr(out, name) is not None]
    upstream = torch.randn(len(names), *rows, generator=torch.Generator().manual_seed(1)).to(out.logprobs)
    upstream[:, 2, : turn % 6] = 0  # Backward leaves these rows out.
    found = torch.autograd.grad([getattr(out, name) for name in names], list(leaves.values()), list(upstream))
    (g,) = torch.autograd.grad([getattr(expected, name) for name in names], product, list(upstream))
    g, h, w = g.double().cpu().view(-1, VOCAB), clean.double().cpu().view(-1, HIDDEN), weight.double()
    chain = {
        "hidden": lambda g, h, w: g @ w,
        "weight": lambda g, h, w: h.T @ g,
        "bias": lambda g, *_: g.sum(0),
    }
    for name, gradient in zip(leaves, found, strict=True):
        gradient = gradient.cpu().view(-1, HIDDEN) if name == "hidden" else gradient.cpu().t()
        if name != "hidden":
            gradient, padding = shards.join(shards.exchange(gradient)).split([VOCAB, shards.padding], -1)
            assert not padding.any() or "broken" in regime
        # A rounding for each chunk's or rank's term and one for their sum, and a few more in a cap's slope.
        roundings = (2 if softcap is None else 4) * torch.finfo(dtype).eps
        tolerance = roundings * chain[name](g.abs(), h.abs(), w.abs()) + (
            1e-12 if dtype.itemsize == 8 else 2e-6
        )
        expect(f"the gradient of {name}, turn {turn}", gradient, chain[name](g, h, w), tolerance)


def several_turns(group, engine, regime):
    """A regime meets every dtype and most shardings, with and without a bias, a cap and chunks."""
    first = 5 * group.size() + list(REGIMES).index(regime)
    for turn in range(first, first + (4 if group.size() == 1 else 2)):
        equals_unfused(group, engine, regime, turn)


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.sample(3, total=20)
def test_equals_the_unfused_call(pool, size, engine, regime):
    pool.run(size, several_turns, engine, regime)


class Products(TorchDispatchMode):
    """Lists the shape of each dense product's result."""

    def __enter__(self):
        self.shapes = []
        super().__enter__()
        return self.shapes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if re.fullmatch(r"aten::(add)?mm_?(\.out)?", op.name()):
            self.shapes.append(tuple(out.shape))
        return out


def products(hidden, weight, targets, sampling=FILTERS, use="logprobs", **options):
    """The rows of each projection in forward, and in backward."""
    with Products() as forward:
        out = linear_token_logprobs(hidden, weight.requires_grad_(), targets, sampling, **options)
    with Products() as backward:
        getattr(out, use).sum().backward()
    return [[rows for rows, columns in shapes if columns == VOCAB] for shapes in (forward, backward)]


def test_only_scored_rows_are_projected():
    hidden, weight, _, targets = make_head((1024,))
    assert products(hidden, weight, targets.where(torch.arange(1024) % 128 == 5, -100)) == [[8], []]
    assert products(hidden, weight, torch.full_like(targets, -100)) == [[], []]


@pytest.mark.sample(1)
def test_a_chunk_is_dense_only_if_it_must_be(engine):
    *head, _, targets = (x.to(engine["device"]) for x in make_head((30,), flat=slice(10, 20)))
    budget = {"max_scratch_bytes": 10 * VOCAB * 4, "backend": engine["backend"]}
    assert products(*head, targets, **budget) == [[10, 10, 10], [10]]
    assert products(*head, targets, unfiltered=True, **budget) == [[10, 10, 10], [10]]
    assert products(*head, targets, unfiltered=True, use="unfiltered_logprobs", **budget) == [[10] * 3] * 2
    assert products(*head, targets, kept=some_sets(targets, [20]), **budget) == [[], []]


def test_chunks_of_replayed_rows_are_joined_under_deterministic_algorithms():
    hidden, weight, _, targets = make_head((16,))
    weight, kept = weight.repeat(30, 1), some_sets(targets, [5])
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(replay, "score_sets", wraps=replay.score_sets) as scored:
            budget = weight.nbytes // HIDDEN
            out = linear_token_logprobs(
                hidden, weight.requires_grad_(), targets, kept=kept, max_scratch_bytes=budget
            )
        out.logprobs.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert scored.call_count == 2
    assert torch.equal(out.logprobs, token_logprobs(linear(hidden, weight), targets, kept=kept).logprobs)


def test_large_sets_are_not_held_again_until_backward():
    hidden, weight, _, targets = make_head((64,))
    kept, held = KeptSets.from_lists([range(VOCAB)] * 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        linear_token_logprobs(
            hidden, weight.requires_grad_(), targets, kept=kept, max_scratch_bytes=32 * VOCAB
        )
    logits = 64 * VOCAB * 4
    given = {x.data_ptr() for x in (hidden, weight, kept.ids)}
    assert sum(x.nbytes for x in held if x.data_ptr() not in given) < logits / 5


class Head(torch.nn.Linear):
    def forward(self, hidden, targets):
        return linear_token_logprobs(hidden, self.weight, targets, FILTERS, bias=self.bias)


def train_under_fsdp(group):
    hidden, weight, bias, targets = make_head((2, 3))
    fused, dense, mask = Head(HIDDEN, VOCAB), torch.nn.Linear(HIDDEN, VOCAB), torch.tensor([1, 0, 1])
    for head in (fused, dense):
        head.load_state_dict({"weight": weight, "bias": bias})
        fully_shard(head, mesh=DeviceMesh.from_group(group, "cpu"))
    for sharded in (fused.weight, fused.weight.detach()):
        with pytest.raises(ValueError, match="still sharded by FSDP"):
            linear_token_logprobs(hidden + group.rank(), sharded, targets)
    out = fused(hidden, targets)
    assert any(leaf is out.logprobs for leaf in tree_leaves(out))  # Where older versions look.
    out.logprobs.mul_(mask).sum().backward()
    (token_logprobs(dense(hidden), targets, FILTERS).logprobs * mask).sum().backward()
    torch.testing.assert_close(fused.weight.grad.to_local(), dense.weight.grad.to_local())


@pytest.mark.sizes(2)
def test_fsdp_trains_a_module_whose_result_is_masked_in_place(pool, size):
    pool.run(size, train_under_fsdp)


def test_a_16_bit_weight_sums_its_gradient_in_float32():
    """A bfloat16 sum of 400 equal terms would stop growing after 256 of them."""
    hidden, weight, _, targets = make_head((1,))
    for sampling in (Sampling(top_k=3), Sampling()):
        leaf, gradients = weight.bfloat16().requires_grad_(), []
        for rows in (1, 400):
            given = hidden.bfloat16().expand(rows, -1), leaf, targets.expand(rows), sampling
            out = linear_token_logprobs(*given, max_scratch_bytes=VOCAB * 2)
            gradients += torch.autograd.grad(out.logprobs.sum(), leaf)
        torch.testing.assert_close(gradients[1] / 400, gradients[0], rtol=2**-6, atol=1e-30)


def gradients_on_threads(_, threads):
    torch.manual_seed(0)
    hidden, weight = torch.randn(600, 64), torch.randn(VOCAB, 64, requires_grad=True)
    try:
        torch.set_num_threads(threads)
        out = linear_token_logprobs(hidden, weight, torch.arange(600), Sampling(top_k=50))
        return [torch.autograd.grad(out.logprobs.sum(), weight, retain_graph=True)[0] for _ in range(3)]
    finally:
        torch.set_num_threads(1)


@pytest.mark.sizes(1)
def test_the_weights_gradient_repeats_bit_for_bit(pool, size):
    (first, *others), (again, *_) = (pool.run(size, gradients_on_threads, 3)[0] for _ in range(2))
    assert first.any()
    assert all(torch.equal(first, other) for other in [*others, again])


def test_autocast_and_strided_hidden_states():
    hidden, weight, bias, targets = make_head((4, 3))
    leaves = [x.requires_grad_() for x in (hidden, weight, bias)]
    given, targets = hidden.transpose(0, 1)[:, :-1], targets.T[:, :-1]
    with torch.autocast("cpu", torch.bfloat16):
        fused = linear_token_logprobs(given, weight, targets, FILTERS, bias=bias).logprobs
        unfused = token_logprobs(linear(given.contiguous(), weight, bias), targets, FILTERS).logprobs
    assert torch.equal(fused, unfused)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), leaves) for x in (fused, unfused)), rtol=2**-6, atol=0
    )


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("regime", ["peaked", "no-filter", "replayed"])
def test_float32_logits_are_never_rounded_and_the_weight_is_not_copied(weight_dtype, regime):
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 256).bfloat16(), torch.randn(9000, 256).to(weight_dtype) / 4
    leaves, targets = [hidden.requires_grad_(), weight.requires_grad_()], torch.arange(6)
    sampling = Sampling() if regime == "no-filter" else Sampling(top_k=5)
    kept = some_sets(targets, [5]) if regime == "replayed" else None
    expected = token_logprobs(linear(hidden.float(), weight.float()), targets, sampling, kept=kept).logprobs

    class NoCopy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._to_copy.default or args[0].numel() < weight.numel() / 2
            return op(*args, **(kwargs or {}))

    with torch.autocast("cpu", torch.bfloat16), NoCopy():
        found = linear_token_logprobs(*leaves, targets, sampling, kept=kept, logits_dtype=torch.float32)
    torch.testing.assert_close(found.logprobs, expected, rtol=0, atol=2e-5)
    for ours, theirs in zip(
        *(torch.autograd.grad(x.sum(), leaves) for x in (found.logprobs, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-7 * theirs.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scale_rounds_as_granites_division_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite() & (values.abs() > 2**-8)]
    for divisor in (4, 6, 8, 10, 16):
        assert torch.equal(values * (1 / divisor), values / divisor)


def test_checkpointing_compiling_and_a_second_derivative():
    hidden, weight, _, targets = make_head((6,), flat=slice(2))
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def loss(hidden, weight):
        options = {"max_scratch_bytes": 2 * VOCAB * 4, "check": False}
        return linear_token_logprobs(hidden * 1, weight, targets, FILTERS, **options).logprobs.sum()

    plain = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    checkpointed = torch.utils.checkpoint.checkpoint(loss, *leaves, use_reentrant=False)
    for other in (checkpointed, torch.compile(loss, backend="aot_eager")(*leaves)):
        assert all(map(torch.equal, torch.autograd.grad(other, leaves), plain))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        plain[1].sum().backward()


def backward_traffic(group, reduce):
    hidden, weight, _, targets = make_head((12,), flat=slice(4))
    (expected,) = torch.autograd.grad(
        token_logprobs(linear(hidden.requires_grad_(), weight), targets, FILTERS).logprobs.sum(), hidden
    )
    options = {"group": group, "reduce_hidden_grad": reduce, "max_scratch_bytes": 2 * VOCAB * 4}
    out = linear_token_logprobs(hidden, weight.chunk(group.size())[group.rank()], targets, FILTERS, **options)
    with Traffic() as sent:
        out.logprobs.sum().backward()
    if not reduce:
        dist.all_reduce(hidden.grad, group=group)
    torch.testing.assert_close(hidden.grad, expected)
    return sent


@pytest.mark.sizes(2)
@pytest.mark.parametrize("reduce", [True, False])
def test_backward_sums_the_hidden_gradient_once_unless_the_caller_does(pool, size, reduce):
    assert pool.run(size, backward_traffic, reduce) == [[12 * HIDDEN * 4] * reduce] * size


# For each mesh dimension: the placements of the hidden states, or None for plain ones, and of the weight.
MESHES = {
    "plain-hidden": (None, [Shard(0)]),
    "replicated": ([Replicate()], [Shard(0)]),
    "sequence-parallel": ([Shard(1)], [Shard(0)]),
    "hidden-size-split": ([Shard(2)], [Shard(0)]),
    "data-parallel": ([Shard(0)], [Replicate()]),
    "batch-and-vocabulary": ([Shard(0), Replicate()], [Replicate(), Shard(0)]),
    "both-along-the-sequence": ([Shard(1), Shard(1)], [Replicate(), Shard(0)]),
}


def dtensors_equal_plain(group, name):
    of_hidden, of_weight = MESHES[name]
    mesh, (*whole, targets) = make_mesh(group, "cpu", len(of_weight)), make_head((3, 6), flat=slice(2))
    kept, upstream = some_sets(targets, [0, 0, 5]), torch.linspace(-1, 2, 18).view(3, 6)
    expected = token_logprobs(linear(*(x.requires_grad_() for x in whole)), targets, FILTERS, kept=kept)
    gradients = torch.autograd.grad(expected.logprobs, whole, upstream)

    for reduce in (True, False) if of_hidden else (True,):
        leaves = [
            (x.detach() if placements is None else spread(x.detach(), mesh, placements)).requires_grad_()
            for x, placements in zip(whole, (of_hidden, of_weight, of_weight), strict=True)
        ]
        ids, weights = (
            spread(x, mesh, [Replicate()] * mesh.ndim) if of_hidden else x for x in (targets, upstream)
        )
        options = {"bias": leaves[2], "kept": kept, "reduce_hidden_grad": reduce}
        out = linear_token_logprobs(*leaves[:2], ids, FILTERS, **options).logprobs
        found = out, *torch.autograd.grad(out, leaves, weights)
        for ours, theirs in zip(found, (expected.logprobs, *gradients), strict=True):
            torch.testing.assert_close(ours if type(ours) is torch.Tensor else ours.full_tensor(), theirs)


@pytest.mark.sizes(4)
@pytest.mark.parametrize("name", MESHES)
def test_dtensors(pool, size, name):
    pool.run(pool.size, dtensors_equal_plain, name)


def bad_placements(group):
    mesh, (hidden, weight, _, targets) = make_mesh(group, "cpu", 2), make_head((4,))
    for placements in ([Shard(0), Shard(0)], [Replicate(), Shard(1)], [Partial(), Shard(0)]):
        given = type(spread(weight, mesh, [Replicate()] * 2)).from_local(weight, mesh, placements)
        with pytest.raises(ValueError, match=r"Shard\(0\) on at most one mesh dimension"):
            linear_token_logprobs(hidden, given, targets)
    split = [spread(x, mesh, [Replicate(), Shard(0)]) for x in (hidden, weight, targets)]
    with pytest.raises(
        ValueError, match="rank 1 of the vocabulary group: softcap is 0"
    ):  # After the gathers.
        linear_token_logprobs(*split, softcap=0 if mesh.get_local_rank(1) == 1 else None)
    with pytest.raises(ValueError, match="hidden is a DTensor, but weight is not"):
        linear_token_logprobs(spread(hidden, mesh, [Replicate()] * 2), weight, targets)


@pytest.mark.sizes(4)
def test_placements_that_are_refused(pool, size):
    pool.run(pool.size, bad_placements)


FAULTS = {
    "The hidden size is 11": lambda call: {"hidden": call["hidden"][:, 1:]},
    "hidden is of type NoneType": lambda call: {"hidden": None},
    "weight is a torch.int64": lambda call: {"weight": call["weight"].long()},
    "must be .vocabulary, hidden size.": lambda call: {"weight": call["weight"].T},
    "bias is a torch.float32 tensor of shape .3,.": lambda call: {"bias": torch.zeros(3)},
    "one dtype or torch.autocast": lambda call: {"weight": call["weight"].half()},
    "pass logits_dtype=torch.float32": lambda call: {"hidden": call["hidden"].half()},
    "logits_dtype is 'float32'": lambda call: {"logits_dtype": "float32"},
    "that dtype or float32": lambda call: {"weight": call["weight"].half(), "logits_dtype": torch.float32},
    "FSDP and ZeRO leave it flat": lambda call: {"weight": call["weight"].flatten()},
    "logit_scale is -1": lambda call: {"logit_scale": -1},
    "softcap is 0": lambda call: {"softcap": 0},
    "sample_grad_below is 1. It must be a probability": lambda call: {"sample_grad_below": 1},
    "sample_grad_below is nan": lambda call: {"sample_grad_below": math.nan},
    "sample_grad_below is '0.01'": lambda call: {"sample_grad_below": "0.01"},
    "max_scratch_bytes is 1.5": lambda call: {"max_scratch_bytes": 1.5},
    "targets has the shape": lambda call: {"targets": call["targets"][1:]},
    "kept has 1 sets": lambda call: {"kept": KeptSets.from_lists([[1]])},
}
DISAGREEMENTS = {
    "softcap=30": lambda call: {"softcap": 30},
    "logit_scale=0.5": lambda call: {"logit_scale": 0.5},
    "logits_dtype=torch.float32": lambda call: {"logits_dtype": torch.float32},
    "max_scratch_bytes=99999": lambda call: {"max_scratch_bytes": 99999},
    "reduce_hidden_grad=False": lambda call: {"reduce_hidden_grad": False},
    "sample_grad_below=0.01": lambda call: {"sample_grad_below": 0.01},
    "weight.requires_grad=True": lambda call: {"weight": call["weight"].clone().requires_grad_()},
    "hidden.requires_grad=True": lambda call: {"hidden": call["hidden"].clone().requires_grad_()},
}


def faulty_calls(group):
    hidden, weight, _, targets = make_head((4,))
    good = {"hidden": hidden, "weight": weight.chunk(2)[group.rank()], "targets": targets, "group": group}
    calls = [(m, f, [1]) for m, f in itertools.chain(FAULTS.items(), DISAGREEMENTS.items())]
    calls += [("one row of logits takes 1,404 bytes", lambda call: {"max_scratch_bytes": 1400}, [0, 1])]
    messages = []
    for message, fault, culprits in calls:
        with pytest.raises(ValueError, match=message) as caught:
            linear_token_logprobs(**good | (fault(good) if group.rank() in culprits else {}))
        messages.append(str(caught.value))
    return messages, linear_token_logprobs(**good).logprobs.tolist()


@pytest.mark.sizes(2)
def test_bad_input_raises_the_same_error_on_every_rank(pool, size):
    first, second = pool.run(size, faulty_calls)
    assert first == second
