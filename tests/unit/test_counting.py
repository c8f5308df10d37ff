"""The counter that other tests pin their launches and waits with."""

import pytest
import torch
from counting import counting


class Reads(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad.tolist()
        return grad * 2


IDS, ONES = torch.tensor([0, 2, 1]), torch.ones(3)

# The launches and the waits of each.
BLOCKS = {
    "views": (lambda x: (x[1:].view(2, 1).t().detach(), x.new_empty(3), x.to(x.device), x.float()), 0, 0),
    "arithmetic": (lambda x: (x + 1).sum(), 2, 0),
    "item": (lambda x: x[0].item(), 0, 1),
    "bool": (lambda x: bool(x.any()), 1, 1),
    "tolist": (lambda x: x.tolist(), 0, 1),
    "cpu": (lambda x: x.detach().cpu().sum().item(), 1, 1),
    "numpy": (lambda x: x.detach().to("cpu").numpy(), 1, 1),
    "nonzero": (lambda x: x.nonzero(), 1, 1),
    "mask": (lambda x: x[x > 0], 2, 1),
    "ids": (lambda x: x[IDS], 1, 0),
    "unique": (lambda x: IDS.unique(), 1, 1),
    "equal": (lambda x: torch.equal(x, x), 1, 1),
    "bincount": (lambda x: IDS.bincount(), 1, 1),
    "repeats": (lambda x: torch.repeat_interleave(IDS), 1, 1),
    "repeats of a known size": (lambda x: torch.repeat_interleave(IDS, output_size=3), 1, 0),
    "tensor": (lambda x: torch.tensor([1, 2], device=x.device), 1, 1),
    "new_tensor": (lambda x: x.new_tensor([1, 2]), 1, 1),
    "on the host": (lambda x: (torch.tensor([1, 2]) + 1).tolist(), 0, 0),
    "upload": (lambda x: torch.tensor([1, 2]).to(x.device) + 1, 2, 1),
    "upload without blocking": (lambda x: torch.tensor([1, 2]).to(x.device, non_blocking=True), 1, 0),
    "grad": (lambda x: torch.autograd.grad(Reads.apply(x), x, ONES), 1, 1),
    "backward": (lambda x: Reads.apply(x).backward(ONES), 1, 1),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_launches_and_waits(name):
    block, launches, waits = BLOCKS[name]
    x = torch.ones(3, requires_grad=True)
    with counting() as counts:
        block(x)
    assert (len(counts.launches), len(counts.waits)) == (launches, waits), counts
    assert all(" at test_counting.py:" in entry for entry in counts.launches + counts.waits)
