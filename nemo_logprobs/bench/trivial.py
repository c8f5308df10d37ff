"""The unit of host time: a trivial Triton kernel, launched in the ordinary way."""

import triton
import triton.language as tl
from torch import Tensor

LAUNCHES = 32


@triton.jit
def trivial(out: tl.tensor) -> None:
    tl.store(out, 0)


def launch_many(out: Tensor) -> None:
    for _ in range(LAUNCHES):
        trivial[(1,)](out)
