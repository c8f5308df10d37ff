"""What autograd can't notice by itself, and faults that only one rank runs into."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from nemo_logprobs import Sampling, kernels, log_softmax, token_logprobs

TARGETS, TOP_P = torch.tensor([3, 7]), Sampling(top_p=0.9)


def leaf(width=20):
    return torch.randn(2, width, generator=torch.Generator().manual_seed(0)).requires_grad_()


def overwrite_a_dtensor(group, needed_again):
    shard = leaf()
    logits = DTensor.from_local(shard, DeviceMesh.from_group(group, "cpu"), [Shard(1)])
    logits = logits.tanh() if needed_again else logits * 2  # tanh saves its result
    try:
        token_logprobs(logits, TARGETS, TOP_P, inplace_backward=True).logprobs.sum().backward()
    except RuntimeError as error:
        return str(error)
    return torch.equal(shard.grad, 2 * logits.to_local())


@pytest.mark.sizes(2)
def test_autograd_notices_an_overwritten_dtensor(pool, size):
    assert all(
        "modified by an inplace operation" in error for error in pool.run(size, overwrite_a_dtensor, True)
    )
    assert pool.run(size, overwrite_a_dtensor, False) == [True] * size


def test_checkpointed_logits_are_not_overwritten():
    def loss(x, inplace):
        logits = x * 2
        z_loss = logits.logsumexp(-1).square().sum()
        return z_loss + token_logprobs(logits, TARGETS, TOP_P, inplace_backward=inplace).logprobs.sum()

    x = leaf()
    with pytest.warns(UserWarning, match="inplace_backward has no effect"):
        (found,) = torch.autograd.grad(checkpoint(loss, x, True, use_reentrant=False), x)
    assert torch.equal(found, torch.autograd.grad(loss(x, False), x)[0])


@pytest.mark.parametrize("score", [lambda x: token_logprobs(x, TARGETS).logprobs, log_softmax])
def test_a_second_derivative_raises(score):
    x, scale = leaf(), torch.tensor(1.5, requires_grad=True)
    (slope,) = torch.autograd.grad(score(x * scale).sum(), scale, create_graph=True)
    assert slope == torch.autograd.grad(score(x * scale).sum(), scale)[0]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(slope, x)


def test_an_ignored_row_may_have_any_settings(engine):
    logits, targets = leaf().to(engine["device"]), torch.tensor([3, -100], device=engine["device"])
    padded = Sampling(
        temperature=torch.tensor([1, -1.0]), top_k=torch.tensor([0, -5]), top_p=torch.tensor([0.9, 0])
    )
    found, expected = (token_logprobs(logits, targets, s, backend=engine["backend"]) for s in (padded, TOP_P))
    assert found.logprobs.tolist() == expected.logprobs.tolist()


def fail_on_the_last_rank(group):
    def broken(*_):
        raise OSError("libbroken.so is missing")

    with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, OSError)) as error:
        if group.rank() == group.size() - 1:
            patch.setattr(kernels, "choose", broken)
        token_logprobs(leaf(), TARGETS, group=group)
    return error.type, str(error.value), token_logprobs(leaf(), TARGETS, group=group).num_kept.tolist()


@pytest.mark.sizes(2)
def test_any_exception_reaches_every_rank(pool, size):
    assert pool.run(size, fail_on_the_last_rank) == [
        (ValueError, "On rank 1 of the vocabulary group: OSError: libbroken.so is missing", [40, 40]),
        (OSError, "libbroken.so is missing", [40, 40]),
    ]
