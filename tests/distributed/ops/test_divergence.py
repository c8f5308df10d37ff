"""`divergence` against the float64 reference."""

import dataclasses
import math
import re

import pytest
import torch
from counting import counting
from meshes import GRIDS, make_mesh, of_rows, spread
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import Replicate, Shard

from nemo_logprobs import KeptSets, Sampling, divergence, reference
from nemo_logprobs.conformance import SHARDINGS
from nemo_logprobs.conformance.compare import expect
from nemo_logprobs.conformance.shards import LAYOUTS, Shards
from nemo_logprobs.kernels.divergence import KINDS

ROWS, VOCAB = (2, 4), 1208
PER_ROW = Sampling(
    temperature=torch.tensor([0.7, 0.0, 1.0, 2.0]),
    top_k=torch.tensor([[5], [0]]),
    top_p=torch.tensor([1.0, 0.5, 0.875, 0.25]),
)
SAMPLINGS = {
    "none": Sampling(temperature=0.8),
    "top-k": Sampling(top_k=30, keep_top_k_ties=False),
    "top-p": Sampling(temperature=1.4, top_p=0.83),
    "min-p": Sampling(min_p=0.01),
    "per-row": PER_ROW,
    "replayed": Sampling(temperature=0.6, top_k=9),
}
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.bfloat16),
    (torch.float64, torch.float16),
]


def sides(seed):
    """Tied logits. The rows differ in their masked tokens, and in one the teacher has a large constant."""
    noise = torch.randn(3, math.prod(ROWS), VOCAB, generator=torch.Generator().manual_seed(seed))
    student = ((noise[0] + noise[1].square()) * 2).round() / 2
    teacher = student + noise[2]
    student[1, ::3] = teacher[1, ::3] = -math.inf
    student[2, 100:] = student[4, :700] = -math.inf
    teacher[3, student[3].argmax()] = -math.inf
    teacher[5] += 3000
    teacher[6, student[6] > 0] = -math.inf
    return student, teacher


def run(group, engine, student, teacher, sampling=Sampling(), upstream=None, turn=0, **options):
    """The values, which all ranks must share, and the whole gradient."""
    shards, device = Shards(student.shape[-1], group, SHARDINGS[turn % len(SHARDINGS)]), engine["device"]
    layouts = [
        list(LAYOUTS.values())[at % len(LAYOUTS)] for at in (turn * (turn % 2), turn * (turn % 3 == 1))
    ]
    x, y = (
        lay_out(shards.take(side).to(device)).detach().requires_grad_()
        for lay_out, side in zip(layouts, (student, teacher), strict=True)
    )
    out = divergence(x, y, sampling, backend=engine["backend"], **shards.keywords(turn % 4 > 0), **options)
    out.backward(torch.ones_like(out) if upstream is None else upstream.to(out))
    assert y.grad is None
    values, parts = zip(*shards.exchange((out.detach().cpu(), x.grad.cpu())), strict=True)
    for theirs in values[1:]:
        expect("another rank's values", theirs, values[0])
    gradient = shards.join(list(parts))
    assert not gradient[..., student.shape[-1] :].nan_to_num().any()
    return values[0], gradient[..., : student.shape[-1]]


def equals_reference(group, engine, name, kind, turn):
    dtypes, sampling = DTYPES[turn % len(DTYPES)], SAMPLINGS[name]
    student, teacher = (side.to(dtype) for side, dtype in zip(sides(turn), dtypes, strict=True))
    sets = (
        [[], [5, 9, 5], [0, 50, 600], range(0, VOCAB, 7), [3], [], [1207], [2]]
        if name == "replayed"
        else None
    )
    upstream, mask = torch.randn(ROWS, generator=torch.Generator().manual_seed(0)), torch.arange(8) < 7
    flat = {key: getattr(sampling, key) for key in ("temperature", "top_k", "top_p")}
    flat = {key: value.expand(ROWS).flatten() for key, value in flat.items() if torch.is_tensor(value)}
    x = student.double().clone().requires_grad_()
    lists = sets and list(map(list, sets))
    wanted = reference.divergence(
        x, teacher.double(), dataclasses.replace(sampling, **flat), kind, 0.3, lists
    )
    (exact,) = torch.autograd.grad(wanted, x, upstream.flatten().double() * mask)

    student[7] = teacher[7] = math.nan  # The mask has it off.
    options = {"kind": kind, "beta": 0.3, "kept": sets and KeptSets.from_lists(sets)}
    options["mask"] = mask.view(ROWS).to(engine["device"])
    given = (side.unflatten(0, ROWS) for side in (student, teacher))
    values, gradient = run(group, engine, *given, sampling, upstream, turn, **options)
    assert values.dtype == (torch.float64 if torch.float64 in dtypes else torch.float32)
    wanted, slack = wanted.detach().where(mask, 0), 1e-12 if torch.float64 in dtypes else 2e-6
    expect("divergence", values.flatten(), wanted, slack * (1 + wanted))
    assert gradient.isfinite().all()
    expect(
        "gradient", gradient.flatten(0, 1), exact, 5 * slack + torch.finfo(dtypes[0]).eps / 2 * exact.abs()
    )


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.sample(12, 72)
def test_values_and_gradients(pool, size, engine, name, kind):
    pool.run(
        size, equals_reference, engine, name, kind, 7 * list(SAMPLINGS).index(name) + KINDS.index(kind) + size
    )


def test_the_reference_by_hand():
    q, p = torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([[0.1, 0.3, 0.6]]).log()
    found = [reference.divergence(q, p, Sampling(top_k=2), kind, 0.2).item() for kind in KINDS]
    # Over the student's two likeliest tokens, q is (5, 3) / 8, p is (2, 6) / 8, and m is (0.55, 0.45).
    assert found == pytest.approx([0.312752, 0.290788, 0.046421], abs=1e-6)


def near_and_equal(group, engine, kind, sampling):
    noise = torch.randn(2, 4, 20_000, generator=torch.Generator().manual_seed(0))
    student = 3 * noise[0]
    for same in (student, student.bfloat16()):
        values, gradient = run(group, engine, same, same, sampling, kind=kind, beta=0.3)
        assert not values.any() and not gradient.any()
    teacher = student + 1.5e-3 * noise[1] + torch.tensor([[0], [0.37], [-100], [5]])
    wanted = reference.divergence(student.double(), teacher.double(), sampling, kind, 0.3)
    assert 5e-8 < wanted.min() < wanted.max() < 2e-6
    values, _ = run(group, engine, student, teacher, sampling, kind=kind, beta=0.3)
    expect("a small divergence", values, wanted, 1e-3 * wanted)


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["none", "top-k"])
@pytest.mark.sample(4, 16)
def test_equal_logits_give_zero_and_close_ones_keep_their_digits(pool, size, engine, name, kind):
    pool.run(size, near_and_equal, engine, kind, SAMPLINGS[name])


def broken_rows(group, engine, kind):
    student, teacher = torch.zeros(2, 6, 90).bfloat16()
    student[0, 80], teacher[1, 3], teacher[2, 50], student[3], teacher[4] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
    )
    student[5, :9] = teacher[5, :4] = torch.finfo(torch.bfloat16).min  # Masks of this kind are no fault.
    values, gradient = run(group, engine, student, teacher, Sampling(temperature=0.5), kind=kind)
    assert values[:5].isnan().all() and gradient[:5].isnan().all()
    assert values[5].isfinite() and gradient[5].isfinite().all()


@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(4, 12)
def test_a_broken_row_on_either_side_is_nan(pool, size, engine, kind):
    pool.run(size, broken_rows, engine, kind)


def test_lazy_logits_are_read_as_plain_ones(engine):
    """Tensor-parallel models give their gathered logits as an AsyncCollectiveTensor, whose address is 0."""
    student, teacher = (side[:2].to(engine["device"], torch.bfloat16) for side in sides(0))

    def results(wrap):
        x = wrap(student.clone()).requires_grad_()
        out = divergence(x, wrap(teacher), backend=engine["backend"])
        return out, *torch.autograd.grad(out.sum(), x)

    for wrap in (AsyncCollectiveTensor, lambda side: torch._neg_view(-side)):
        assert all(map(torch.equal, results(wrap), results(torch.clone)))


def test_a_teacher_from_inference_mode_is_saved_with_no_copy():
    student, teacher = sides(0)
    with torch.inference_mode():
        frozen = teacher.clone()
    x, saved = student[:2, 5:].requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found, wanted = (divergence(x, side[:2, 5:], backend="torch") for side in (frozen, teacher))
    assert frozen[:2, 5:].data_ptr() in [each.data_ptr() for each in saved]
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, wanted)))


def counts(group, engine, sampling):
    shards = Shards(VOCAB, group)
    x, y = (shards.take(side).to(engine["device"], torch.bfloat16) for side in sides(0))
    with counting() as forward:
        out = divergence(x.requires_grad_(), y, sampling, backend=engine["backend"], **shards.keywords(False))
    with counting() as backward:
        out.sum().backward()
    return len(forward.collectives), len(backward.collectives), len(forward.waits) + len(backward.waits)


@pytest.mark.sizes(2)
@pytest.mark.parametrize(("name", "collectives"), [("none", 2), ("top-k", 3)])
def test_collectives_and_waits(pool, size, engine, name, collectives):
    for forward, backward, waits in pool.run(size, counts, engine, SAMPLINGS[name]):
        assert backward == 0
        assert forward == collectives or (engine["backend"], name) == ("torch", "top-k")  # which takes rounds
        assert waits == 0 or engine["backend"] != "triton"  # The others read a CPU's tensors freely.


def on_a_mesh(group, grid):
    mesh, placements = make_mesh(group, "cpu", 2), GRIDS[grid]
    student, teacher = (side.unflatten(0, ROWS)[..., :-1].nan_to_num(neginf=-9) for side in sides(0))
    mask, sampling = torch.arange(8).view(ROWS) != 2, SAMPLINGS["top-k"]
    wanted = divergence(student.requires_grad_(), teacher, sampling, mask=mask)
    x, y = (spread(side.detach(), mesh, placements) for side in (student, teacher))
    out = divergence(x.requires_grad_(), y, sampling, mask=spread(mask, mesh, of_rows(placements)))
    (out.full_tensor().sum() + wanted.sum()).backward()
    torch.testing.assert_close((out.full_tensor(), x.grad.full_tensor()), (wanted, student.grad))
    with pytest.raises(ValueError, match="Shard the two alike"):
        divergence(x, spread(teacher, mesh, (Replicate(), Shard(0))))


@pytest.mark.sizes(4)
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.sample(1, 4)
def test_dtensors(pool, size, grid):
    pool.run(size, on_a_mesh, grid)


BAD = {
    "The student has 6 tokens here, and the teacher 7": {"teacher_logits": torch.zeros(3, 7)},
    "rows of the shape (3,), and the teacher (2,)": {"teacher_logits": torch.zeros(2, 6)},
    "teacher_logits is": {"teacher_logits": torch.zeros(3, 6, dtype=torch.int64)},
    "kind is 'kl'": {"kind": "kl"},
    "beta is 1": {"beta": 1},
    "beta is nan": {"beta": math.nan},
    "pass mask.bool()": {"mask": torch.ones(3)},
    "The ranks disagree on the divergence": {"kind": "jsd"},
    "The ranks disagree on mask": {"mask": torch.tensor([True, False, True])},
}


def last_rank_errs(group, message):
    given = {"logits": torch.zeros(3, 6), "teacher_logits": torch.zeros(3, 6), "group": group}
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        divergence(**given | (BAD[message] if group.rank() == group.size() - 1 else {}))
    return str(raised.value)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("message", BAD)
def test_bad_input_raises_alike_on_every_rank(pool, size, message):
    assert len(set(pool.run(size, last_rank_errs, message))) == 1


def test_unchecked_bad_values_give_nan():
    logits, kept = torch.zeros(3, 6), KeptSets.from_lists([[1, 6], [], [0, 1]])
    sampling = Sampling(temperature=torch.tensor([1.0, -1, 1]))
    assert divergence(logits, logits, sampling, kept=kept, check=False).isnan().tolist() == [
        True,
        True,
        False,
    ]
