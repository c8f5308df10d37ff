"""Scores tokens with the vocabulary split over two CPU ranks, and compares with the unsplit logits.

Run it with: torchrun --standalone --nproc-per-node 2 scripts/two_ranks.py
"""

import torch
import torch.distributed as dist

from nemo_logprobs import Sampling, token_logprobs

dist.init_process_group("gloo")
group = dist.group.WORLD  # in a trainer, the tensor-parallel group
rank, ranks = group.rank(), group.size()

torch.manual_seed(0)  # Every rank needs the same targets.
whole = (4 * torch.randn(8, 32_000)).requires_grad_()
targets = whole.topk(3).indices[:, -1]  # global ids: each row's third likeliest token
sampling = Sampling(temperature=0.7, top_p=0.95)

# A column-parallel LM head gives each rank its own columns of the logits.
shard = whole.detach().chunk(ranks, dim=-1)[rank].clone().requires_grad_()
out = token_logprobs(shard, targets, sampling, group=group)
out.logprobs.sum().backward()  # Every rank computes the same loss. Don't divide it by the number of ranks.

expected = token_logprobs(whole, targets, sampling)
expected.logprobs.sum().backward()
assert torch.equal(out.logprobs, expected.logprobs)
assert torch.equal(shard.grad, whole.grad.chunk(ranks, dim=-1)[rank])
print(f"Rank {rank} has {shard.shape[-1]:,} columns. Its logprobs and gradient equal the unsplit ones.")
dist.destroy_process_group()
