"""The Triton kernels, compiled for real GPUs on a machine that has none, and their machine code."""

import functools
import importlib
import pkgutil
import re
from typing import NamedTuple

import pytest
import torch
import variants

from nemo_logprobs import Sampling, log_softmax, token_logprobs
from nemo_logprobs.bench import assembly
from nemo_logprobs.bench.compiled import compiling_for, in_new_process

FILTERS = {"top_k": 20, "top_p": 0.9}
WIDTH = 50_257  # No multiple of 16, so most rows start off a vector's boundary.
SCANS = {"index", "tally", "sums", "locate", "write", "sum_kept"}


def plain(logits, targets):
    out = token_logprobs(logits, targets, Sampling(**FILTERS), check=False, backend="triton")
    return [out.logprobs]


def other_options(logits, targets):
    """Each option the other way from `plain`."""
    sampling = Sampling(**FILTERS, min_p=0.1, min_p_last=True, keep_top_k_ties=False, keep_top_p_ties=True)
    out = token_logprobs(
        logits,
        targets,
        sampling,
        outside="-inf",
        entropy=True,
        unfiltered=True,
        check=False,
        backend="triton",
    )
    return [out.logprobs, out.entropy, out.unfiltered_logprobs, out.unfiltered_entropy]


def dense(logits, targets):
    return [log_softmax(logits, Sampling(min_p=0.1), check=False, backend="triton")]


LAYOUTS = {
    "ragged": lambda new: new(5, WIDTH),
    "1 row": lambda new: new(1, WIDTH),
    "16 rows": lambda new: new(16, WIDTH),
    "17 rows": lambda new: new(17, WIDTH),
    "[1, 16]": lambda new: new(1, 16, WIDTH),
    "[3, 7]": lambda new: new(3, 7, WIDTH),
    "logits[:, :-1]": lambda new: new(2, 9, WIDTH)[:, :-1],
    "round width": lambda new: new(5, 4096),
    "transposed": lambda new: new(WIDTH, 5).T,
}
ADJACENT = [name for name in LAYOUTS if name != "transposed"]

# Compiling takes ten to thirty seconds a line. Every target gets every kernel, and some target each variant.
ONE_OF_EACH_MAKER = [
    ("sm_90", torch.bfloat16, plain, ADJACENT),
    ("sm_90", torch.bfloat16, dense, [*ADJACENT, "transposed"]),
    ("gfx942", torch.float16, other_options, ADJACENT),
    ("gfx942", torch.float32, dense, ADJACENT),
]
THE_REST = [
    ("sm_80", torch.float16, plain, ADJACENT),
    ("sm_80", torch.float16, dense, ADJACENT),
    ("sm_90", torch.bfloat16, other_options, ADJACENT),
    ("sm_90", torch.float32, plain, [*ADJACENT, "transposed"]),
    ("sm_100", torch.float32, other_options, ADJACENT),
    ("sm_100", torch.bfloat16, dense, ADJACENT),
    ("gfx942", torch.bfloat16, plain, ADJACENT),
]
MATRIX = ONE_OF_EACH_MAKER + variants.draw("targets", THE_REST, 0)

pytestmark = pytest.mark.slow


class Call(NamedTuple):
    name: str
    dtype: torch.dtype
    layout: str
    codes: list[assembly.Code]
    compilations: int  # How many of its kernels no earlier call had.
    fillers: set[int]  # The constants that PTX puts in the words of a masked vector load.


def compile_calls(target):
    from triton.runtime import JITFunction

    calls, codes = [], {}
    with compiling_for(target) as launches:
        for _, dtype, operation, layouts in (line for line in MATRIX if line[0] == target):
            for layout in layouts:
                logits = LAYOUTS[layout](functools.partial(torch.empty, dtype=dtype)).requires_grad_()
                outputs = operation(logits, torch.zeros(logits.shape[:-1], dtype=torch.int64))
                torch.autograd.grad(outputs, logits, [torch.empty_like(output) for output in outputs])
                used = dict.fromkeys(launches)
                new = [kernel for kernel in used if kernel not in codes]
                codes |= {kernel: assembly.read(kernel) for kernel in new}
                ptx = "".join(kernel.asm.get("ptx", "") for kernel in new)
                words = re.findall(r"mov\.u32 %r\d+, (\w+);\s+@%p\d+ ld\.global\.v\d\.b32", ptx)
                name, fillers = f"{operation.__name__}, {dtype}, {layout}", {int(w, 0) for w in words}
                calls.append(Call(name, dtype, layout, [codes[k] for k in used], len(new), fillers))
                launches.clear()

    package = importlib.import_module("nemo_logprobs.kernels.triton")
    modules = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    functions = [f for module in modules for f in vars(importlib.import_module(module)).values()]
    # Only `launch.kernel` exempts parameters from specialisation.
    return calls, {f.__name__ for f in functions if isinstance(f, JITFunction) and f.do_not_specialize}


@pytest.fixture(scope="module", params=sorted({target for target, *_ in MATRIX}))
def compiled(request):
    return in_new_process(compile_calls, request.param, interpret=False)


@pytest.fixture
def calls(compiled):
    return compiled[0]


def test_every_kernel_compiles(compiled):
    calls, defined = compiled
    assert {code.kernel for call in calls for code in call.codes} == defined > SCANS


def test_no_kernel_spills(calls):
    assert not [(call.name, code.kernel) for call in calls for code in call.codes if code.spilled_bytes]


def test_logits_are_loaded_128_bits_at_a_time(calls):
    for call in calls:
        for code in (code for code in call.codes if code.kernel in SCANS):
            widths = {bits for loop in code.loops for bits in loop.load_bits}
            # Transposed logits show that the loads found are those of the logits, and not of the index.
            expected = 8 * call.dtype.itemsize if call.layout == "transposed" else 128
            assert widths == {expected}, (call.name, code.kernel)


def test_results_are_stored_128_bits_at_a_time(calls):
    for call in calls:
        for code in (code for code in call.codes if code.kernel == "write" and call.layout != "transposed"):
            assert any(set(loop.store_bits) == {128} for loop in code.loops), call.name


def test_a_new_shape_compiles_nothing(calls):
    assert all(call.compilations for call in calls if call.layout == ADJACENT[0])
    assert not [call.name for call in calls if call.layout in ADJACENT[1:] and call.compilations]


def test_masked_loads_fill_both_halves_of_a_word_alike(calls):
    """Triton extends the sign of a negative 16-bit constant over its neighbour. The interpreter doesn't."""
    for call in (call for call in calls if call.dtype.itemsize == 2):
        assert all(word & 0xFFFF == word >> 16 & 0xFFFF for word in call.fillers), call.name
