"""What crosses the network, counted at the dispatcher."""

import pytest
import torch
from counting import Traffic

from nemo_logprobs import Sampling, log_softmax, token_logprobs
from nemo_logprobs.conformance.shards import Shards

ROWS = 8
SAMPLINGS = {
    "none": Sampling(),
    "top-k": Sampling(top_k=50),
    "top-p": Sampling(top_p=0.95),
    "both": Sampling(temperature=0.6, top_k=20, top_p=0.95),
}


def traffic(group, engine, operation, sampling, dtype, vocab_size):
    """A larger vocabulary has the same likely tokens, and a longer tail."""
    generator = torch.Generator().manual_seed(0)
    whole = 3 * torch.randn(ROWS, 1000, generator=generator)
    whole = torch.cat([whole, torch.randn(ROWS, vocab_size - 1000, generator=generator) - 12], 1)
    logits = Shards(vocab_size, group).take(whole).to(engine["device"], dtype).requires_grad_()
    options = {"targets": whole.argmax(1).to(logits.device), "group": group, "backend": engine["backend"]}
    with Traffic() as forward:
        if operation is log_softmax:
            loss = log_softmax(logits, sampling, **options).exp().square().sum()
        else:
            out = token_logprobs(logits, sampling=sampling, entropy=True, unfiltered=True, **options)
            loss = (out.logprobs + out.entropy + out.unfiltered_logprobs + out.unfiltered_entropy).sum()
    with Traffic() as backward:
        loss.backward()
    return forward, backward


@pytest.mark.sizes(2)
@pytest.mark.parametrize(("dtype", "budget"), [(torch.float32, 4096), (torch.bfloat16, 2048)], ids=str)
@pytest.mark.parametrize("name", SAMPLINGS)
def test_token_logprobs_sends_little_forward_and_nothing_backward(pool, size, engine, name, dtype, budget):
    small, large = (
        pool.run(size, traffic, engine, token_logprobs, SAMPLINGS[name], dtype, vocab_size)
        for vocab_size in (2_000, 32_000)
    )
    for (few, _), (many, backward) in zip(small, large, strict=True):
        assert 0 < sum(many) <= sum(few) <= budget * ROWS
        assert backward == []


@pytest.mark.sizes(2)
def test_log_softmax_sends_one_number_per_row_backward(pool, size, engine):
    for _, backward in pool.run(size, traffic, engine, log_softmax, SAMPLINGS["both"], torch.float32, 2_000):
        assert len(backward) == 1
        assert backward[0] <= 8 * ROWS
