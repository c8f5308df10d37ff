"""The mixin under packing and context and tensor parallelism gives what one process gives."""

import itertools

import pytest
import torch
import torch.distributed as dist
from meshes import grid, zigzag
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from workers import FILTERS, V0Worker

from nemo_logprobs import KeptSets, Sampling

pytestmark = pytest.mark.sizes(4)

VOCAB, WIDTH = 13, 16  # the last three columns are padding
EDITS = {
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.3,
    "logit_bias": {1: 1.0, 12: 2.0},
    "allowed_token_ids": [0, 1, 2, 3, 9, 10, 11, 12],
    "bad_words": [[0, 11], [9, 3]],
    "min_tokens": 2,
    "stop_token_ids": [2, 10],
}
OPTIONS = {"vocab_size": VOCAB, "entropy": True, "unfiltered": True}
CONFIGS = pytest.mark.parametrize("generation", [FILTERS, FILTERS | EDITS], ids=["filters", "edits"])


def make_batch(lengths):
    """Hidden states and a head whose products are exact, and right-padded ids with their mask."""
    generator, shape = torch.Generator().manual_seed(0), (len(lengths), max(lengths))
    hidden = torch.randint(-2, 3, (*shape, 8), generator=generator).float().requires_grad_()
    head = (torch.randint(-64, 65, (8, WIDTH), generator=generator) / 128).requires_grad_()
    ids = torch.tensor([0, 1, 9, 12])[torch.randint(4, shape, generator=generator)]
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    mask[:, :1] = mask[:, 6:7] = False
    return hidden, head, ids, mask


def some_sets(mask):
    """For the tokens under the mask. Every third is left to be recomputed."""
    return KeptSets.from_lists([0, 1 + i % 11, 12] if i % 3 else [] for i in range(int(mask.sum())))


def losses_gradients(out, parameters):
    generator = torch.Generator().manual_seed(1)
    values = torch.stack([out.logprobs, out.entropy, out.unfiltered_logprobs, out.unfiltered_entropy])
    return torch.autograd.grad(values, parameters, torch.randn(values.shape, generator=generator))


def dtensor(local, mesh, placements, shape):
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=torch.empty(shape).stride()
    )


def compare_with_one_process(_, cp_size, layout, generation, lengths=(3, 14, 5), check=True, fused=False):
    (mesh, cp, tp), worker = grid(cp_size), V0Worker(generation)
    hidden, head, ids, mask = make_batch(lengths)
    options = OPTIONS | ({"kept": some_sets(mask), "token_rank": True} if fused else {})
    if fused:  # with a scale that rounds nothing, and each sequence's own settings
        each = torch.arange(len(ids))
        options["sampling"] = Sampling(temperature=0.5 + each / 4, top_k=8 - each, top_p=0.9)
    expected = worker.compute_logprobs(hidden @ head / (2 if fused else 1), ids, token_mask=mask, **options)

    mine, start = head.chunk(tp.size(), 1)[tp.rank()], None if check else tp.rank() * WIDTH // tp.size()
    keywords = {"group": tp, "cp_group": cp, "vocab_start": start}
    order = torch.randperm(ids.shape[1], generator=torch.Generator().manual_seed(2))
    if fused:  # What is called logits below stays hidden states.
        options |= {
            "weight": mine.T,
            "reduce_hidden_grad": False,
            "max_scratch_bytes": 300,
            "logit_scale": 0.5,
        }
        mine = torch.eye(len(head))
    if layout == "zigzag":
        logits = zigzag(hidden, cp) @ mine
    elif layout == "packed":
        parts = [zigzag(row[None, :length], cp) for row, length in zip(hidden, lengths, strict=True)]
        bounds = [0, *itertools.accumulate(part.shape[1] * cp.size() for part in parts)]
        logits, keywords["cu_seqlens"] = torch.cat(parts, 1) @ mine, torch.tensor(bounds)
    elif layout == "seq_index":
        logits, keywords["seq_index"] = hidden[:, order.chunk(cp.size())[cp.rank()]] @ mine, order
    elif layout == "dtensor-zigzag":
        local = zigzag(hidden, cp) @ mine
        logits, keywords = dtensor(local, mesh["tp"], [Shard(2)], (*local.shape[:2], WIDTH)), {"cp_group": cp}
    elif layout == "dtensor":
        local, keywords = hidden.chunk(cp.size(), 1)[cp.rank()] @ mine, {}
        logits = dtensor(local, mesh, [Shard(1), Shard(2)], (*ids.shape, WIDTH))
    elif layout == "dtensor-seq_index":
        local, keywords = hidden[:, order.chunk(cp.size())[cp.rank()]] @ mine, {"seq_index": order}
        logits = dtensor(local, mesh, [Shard(1), Shard(2)], (*ids.shape, WIDTH))
        ids = distribute_tensor(ids[:, order], mesh["cp"], [Shard(1)], src_data_rank=None)
    out = worker.compute_logprobs(logits, ids, token_mask=mask, check=check, **keywords, **options)

    for name, value in vars(expected).items():
        assert value is None or (
            type(getattr(out, name)) is torch.Tensor and torch.equal(getattr(out, name), value)
        )
    with CommDebugMode() as backward:
        gradients = [gradient.contiguous() for gradient in losses_gradients(out, (hidden, head))]
    assert backward.get_total_counts() == 0
    silent = not any(gradient.any() for gradient in gradients)
    for ours, theirs in zip(gradients, losses_gradients(expected, (hidden, head)), strict=True):
        for group in (tp, cp):
            dist.all_reduce(ours, group=group)  # A plain sum of the ranks' terms.
        assert theirs.any()
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    return silent


LAYOUTS = ["zigzag", "packed", "seq_index", "dtensor-zigzag", "dtensor", "dtensor-seq_index"]


@CONFIGS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cp_size", [2, 4], ids=["cp2-tp2", "cp4"])
@pytest.mark.sample(4)
def test_equals_one_process(pool, size, cp_size, layout, generation):
    pool.run(pool.size, compare_with_one_process, cp_size, layout, generation)


@CONFIGS
@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.sample(2)
def test_hidden_states_and_replayed_sets_equal_one_process(pool, size, layout, generation):
    pool.run(pool.size, compare_with_one_process, 2, layout, generation, (3, 14, 5), True, True)


@CONFIGS
def test_packing_with_tensor_parallelism_alone(pool, size, generation):
    pool.run(pool.size, compare_with_one_process, 1, "packed", generation)


@CONFIGS
def test_padded_boundaries(pool, size, generation):
    pool.run(pool.size, compare_with_one_process, 2, "packed", generation, (3, 5))


@CONFIGS
def test_unchecked(pool, size, generation):
    pool.run(pool.size, compare_with_one_process, 2, "packed", generation, (3, 14, 5), False)


@CONFIGS
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.sample(1)
def test_a_rank_with_no_scored_token(pool, size, generation, fused):
    silent = pool.run(pool.size, compare_with_one_process, 2, "zigzag", generation, (2, 2), True, fused)
    assert silent[:4] == [False, False, True, True]


def split_by_batch(_, generation):
    (mesh, rows, _), worker = grid(2), V0Worker(generation)
    hidden, head, ids, mask = make_batch((3, 14, 5))
    expected = worker.compute_logprobs(hidden @ head, ids, token_mask=mask, vocab_size=VOCAB).logprobs
    logits = distribute_tensor((hidden @ head).detach(), mesh, [Shard(0), Shard(2)])

    own_ids, own_mask, own = (x.chunk(2)[rows.rank()] for x in (ids, mask, expected))
    assert torch.equal(
        worker.compute_logprobs(logits, own_ids, token_mask=own_mask, vocab_size=VOCAB).logprobs, own
    )
    for placements in ((Shard(0), Replicate()), (Replicate(), Shard(1))):
        given = [distribute_tensor(x, mesh, placements) for x in (ids, mask.long())]
        out = worker.compute_logprobs(logits, given[0], token_mask=given[1], vocab_size=VOCAB).logprobs
        assert out.placements == placements and torch.equal(out.full_tensor(), expected)

    options = {"kept": some_sets(torch.ones_like(mask)), "vocab_size": VOCAB}
    expected = worker.compute_logprobs(hidden @ head, ids, token_mask=mask, **options).logprobs
    out = worker.compute_logprobs(logits, given[0], token_mask=given[1], **options).logprobs
    assert torch.equal(out.full_tensor(), expected)
    with pytest.raises(ValueError, match="each of the 42 tokens in input_ids, in"):
        worker.compute_logprobs(logits, given[0], token_mask=given[1], kept=some_sets(own_mask))


@CONFIGS
@pytest.mark.sample(1)
def test_results_follow_dtensor_ids(pool, size, generation):
    pool.run(pool.size, split_by_batch, generation)


def dtensor_hidden_states(_, generation):
    """Split along the sequence by context parallelism, and again by sequence parallelism."""
    mesh, worker, (hidden, head, ids, mask) = grid(2)[0], V0Worker(generation), make_batch((3, 14, 5))
    options = {"token_mask": mask, "kept": some_sets(mask), **OPTIONS}
    expected = worker.compute_logprobs(hidden @ head, ids, **options)
    states = distribute_tensor(hidden.detach(), mesh, [Shard(1), Shard(1)]).requires_grad_()
    weight = distribute_tensor(head.detach().T, mesh, [Replicate(), Shard(0)]).requires_grad_()
    out = worker.compute_logprobs(states, ids, weight=weight, **options)
    assert torch.equal(out.logprobs, expected.logprobs)
    ours, theirs = losses_gradients(out, (states, weight)), losses_gradients(expected, (hidden, head))
    torch.testing.assert_close((ours[0].full_tensor(), ours[1].full_tensor().T), theirs)


@CONFIGS
def test_dtensor_hidden_states(pool, size, generation):
    pool.run(pool.size, dtensor_hidden_states, generation)


def large_tensors_saved(_):
    _, cp, tp = grid(2)
    logits, saved = torch.randn(8, 2, 4096).requires_grad_().transpose(0, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        V0Worker(FILTERS).compute_logprobs(
            logits, torch.ones(2, 16, dtype=torch.int64), group=tp, cp_group=cp
        )
    return [x.data_ptr() == logits.data_ptr() for x in saved if x.numel() > logits.numel() // 8]


def test_the_logits_are_not_copied(pool, size):
    assert pool.run(pool.size, large_tensors_saved) == [[True]] * pool.size


IDS = torch.ones(2, 4, dtype=torch.int64)
FAULTS = {
    "top_p is 2": {"generation": {"top_p": 2}},
    "cannot be read": {"generation": "no/such.yaml"},
    "disagree on the settings": {"generation": {"top_p": 0.5}},
    "logit_bias is ((99": {"generation": {"logit_bias": {99: 1.0}}},
    "Pass token_mask": {"generation": EDITS, "token_mask": None},
    "disagree on input_ids": {"input_ids": IDS + 1},
    "disagree on token_mask": {"token_mask": IDS * 0},
    "disagree on passing sampling": {"sampling": Sampling()},
    "each of this rank's 2 sequences": {"sampling": Sampling(top_k=torch.tensor([1, 2, 3]))},
    "disagree on entropy": {"entropy": True},
    "disagree on dtype": {"logits": torch.zeros(1, 4, 8, dtype=torch.float64)},
    "disagree on seq_index": {"seq_index": torch.arange(8)},
    "holds the id 99": {"input_ids": IDS * 99},
    "kept has 1 sets": {"kept": KeptSets.from_lists([[1]])},
    "disagree on passing kept": {"kept": KeptSets.from_lists([[1]] * 8)},
    "The hidden size is 8": {"weight": torch.zeros(8, 5)},
    "need its weight": {"softcap": 30.0},
    "backend is 'cuda'": {"backend": "cuda"},
    "logits is of type NoneType": {"logits": None},
    "must rise from 0 to 6": {"logits": torch.zeros(1, 3, 8)},
    "multiple of 4": {"cu_seqlens": torch.tensor([0, 3, 8])},
    "gives 4 to this rank of 2": {"seq_index": torch.arange(8), "logits": torch.zeros(1, 3, 8)},
}


def call_with_fault(_, message, culprits):
    _, cp, tp = grid(2)
    good = {"logits": torch.zeros(1, 4, 8), "input_ids": IDS, "token_mask": IDS, "group": tp, "cp_group": cp}
    good["cu_seqlens"] = torch.tensor([0, 4, 8])
    arguments = good | (FAULTS[message] if dist.get_rank() % 4 in culprits else {})
    with pytest.raises(ValueError) as caught:
        V0Worker(arguments.pop("generation", FILTERS)).compute_logprobs(**arguments)
    V0Worker(FILTERS).compute_logprobs(**good)  # The groups are still in step.
    return str(caught.value)


def differing_sets(_):
    _, cp, tp = grid(2)
    kept = KeptSets.from_lists([[1, 2 + cp.rank()]] * 8)
    with pytest.raises(ValueError, match="context-parallel group disagree on kept"):
        V0Worker(FILTERS).compute_logprobs(torch.zeros(2, 2, 8), IDS, group=tp, cp_group=cp, kept=kept)
    sampling = Sampling(top_p=torch.tensor([0.5, 0.25 + cp.rank() / 2]))
    with pytest.raises(ValueError, match=r"context-parallel group disagree on sampling\.top_p"):
        V0Worker(FILTERS).compute_logprobs(
            torch.zeros(2, 2, 8), IDS, group=tp, cp_group=cp, sampling=sampling
        )


def test_context_parallel_ranks_need_the_same_sets_and_settings(pool, size):
    pool.run(pool.size, differing_sets)


@pytest.mark.parametrize("culprits", [(3,), (2, 3)], ids=["one-rank", "one-vocabulary-group"])
@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.sample(8)
def test_bad_input_raises_on_every_rank(pool, size, message, culprits):
    (error,) = set(pool.run(pool.size, call_with_fault, message, culprits))
    # A value that is bad only for the whole vocabulary is first seen as a difference between its ranks.
    assert message in error or (culprits == (3,) and "99" in message and "disagree" in error)
