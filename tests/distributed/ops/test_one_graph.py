"""An unchecked call over several ranks compiles to one graph, collectives included."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from nemo_logprobs import Sampling, token_logprobs


def eager_and_compiled(group, engine, as_dtensor):
    device, start = engine["device"], 50 * group.rank()
    whole = 3 * torch.randn(2, 100, generator=torch.Generator().manual_seed(0)).to(device)
    targets, shard = whole.argmax(1), whole[:, start : start + 50].clone().requires_grad_()
    place = {} if as_dtensor else {"group": group, "vocab_start": start}

    def score(logits):
        sampling = Sampling(top_k=20, top_p=0.9)
        return token_logprobs(
            logits, targets, sampling, check=False, backend=engine["backend"], **place
        ).logprobs

    def run(function):
        logits = (
            DTensor.from_local(shard, DeviceMesh.from_group(group, device), [Shard(1)])
            if as_dtensor
            else shard
        )
        logprobs = function(logits)
        return logprobs.detach().cpu(), torch.autograd.grad(logprobs.sum(), shard)[0].cpu()

    torch.compiler.reset()
    return run(score), run(torch.compile(score, fullgraph=True, backend="aot_eager"))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("as_dtensor", [False, True])
@pytest.mark.sample(1)
def test_one_graph(pool, size, engine, as_dtensor):
    for eager, compiled in pool.run(size, eager_and_compiled, engine, as_dtensor):
        assert eager[1].any()
        torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
