"""A sharded loss inside the machinery of a training step."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.conformance.shards import Shards

WRAPPERS = {
    "checkpoint": lambda loss: lambda hidden: checkpoint(loss, hidden, use_reentrant=False),
    "reentrant-checkpoint": lambda loss: lambda hidden: checkpoint(loss, hidden, use_reentrant=True),
    "compile": lambda loss: torch.compile(loss, backend="aot_eager"),
}


def head_gradients(group, engine, wrapper):
    """This rank's part of a head's gradient: from a sharded, wrapped loss, and from a whole, plain one."""
    generator, shards, device = torch.Generator().manual_seed(0), Shards(101, group), engine["device"]
    hidden = torch.randint(-2, 3, (4, 8), generator=generator).float().to(device)  # Products are exact.
    whole = (torch.randint(-8, 9, (8, 101), generator=generator) / 8).to(device)
    targets, sampling = torch.tensor([3, 100, -100, 50], device=device), Sampling(top_k=20, top_p=0.9)

    def gradient(weight, group, wrap):
        def loss(hidden):
            out = token_logprobs(hidden @ weight, targets, sampling, group=group, backend=engine["backend"])
            return -out.logprobs.mean()

        wrap(loss)(hidden.clone().requires_grad_()).backward()
        return weight.grad.cpu()

    sharded = gradient(whole[:, shards.mine].clone().requires_grad_(), group, WRAPPERS[wrapper])
    return sharded, gradient(whole.requires_grad_(), None, lambda loss: loss)[:, shards.mine]


@pytest.mark.sizes(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sample(1)
def test_wrapped_loss(pool, size, engine, wrapper):
    for sharded, whole in pool.run(size, head_gradients, engine, wrapper):
        assert whole.count_nonzero() > 0
        torch.testing.assert_close(sharded, whole, rtol=0, atol=1e-5)
