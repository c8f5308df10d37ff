"""Megatron's vocabulary-parallel cross-entropy as a second opinion, above all on the gradient's scale."""

import pytest
import torch
from megatron_groups import megatron_groups

from nemo_logprobs import Sampling, reference, token_logprobs
from nemo_logprobs.conformance.shards import Shards


def in_megatrons_group(world, sampling):
    with megatron_groups(world.size()) as group:
        return both_losses(group, sampling)


def both_losses(group, sampling):
    from megatron.core import tensor_parallel

    generator, shards = torch.Generator().manual_seed(0), Shards(840, group)
    whole, upstream = 3 * torch.randn(6, 840, generator=generator), torch.randn(3, 2, generator=generator)
    targets = whole.topk(2).indices[:, 1]
    kept = reference.kept_mask(whole, sampling, targets).scatter(1, targets[:, None], True)
    logits, targets = shards.take(whole).view(3, 2, -1).requires_grad_(), targets.view(3, 2)

    # Megatron has no filter, so it is given logits that are already tempered and masked.
    masked = (logits / sampling.temperature).masked_fill(~kept[:, shards.mine].view(3, 2, -1), -1e4)
    theirs = tensor_parallel.vocab_parallel_cross_entropy(masked, targets)
    their_gradient = torch.autograd.grad(theirs, logits, upstream)[0]
    ours = -token_logprobs(logits, targets, sampling, group=group).logprobs
    return ours.detach(), theirs.detach(), torch.autograd.grad(ours, logits, upstream)[0], their_gradient


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.7, top_p=0.9)], ids=["raw", "top-p"])
def test_agrees_with_megatron(pool, sampling):
    for ours, theirs, our_gradient, their_gradient in pool.run(pool.size, in_megatrons_group, sampling):
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-5)
        torch.testing.assert_close(our_gradient, their_gradient, rtol=0, atol=1e-5)
