"""The Triton kernels, compiled for real GPUs on a machine that has none, and their machine code."""

import functools
import importlib
import pkgutil
import re
from typing import NamedTuple

import pytest
import torch
import variants
from costs import assembly
from costs.compiled import TARGETS, compiling_for, in_new_process

from nemo_logprobs import Sampling, divergence, log_softmax, token_logprobs
from nemo_logprobs.distributed.shard import Shard
from nemo_logprobs.edits import Edits, History
from nemo_logprobs.kernels import load
from nemo_logprobs.kernels.state import Plan, Query, Settings
from nemo_logprobs.ops.processor_tables import Place, Prepared
from nemo_logprobs.search import by_gathering, by_rounds

WIDTH = 50_257  # No multiple of 16, so most rows start off a vector's boundary.
# Kernels that don't read logits by `load_raw`.
DIVERGENCE = {"normalise_rows", "sum_terms", "write_gradient"}
SPARSE = {"dot_rows", "sum_groups", "sum_segments"}
NO_TILES = {"finish", "merge", "edit_rows", "backward_rows"} | DIVERGENCE | SPARSE
WRITERS = {"backward", "log_softmax", "dense_gradient"}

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
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

# A line takes half a minute or more. Each commit gets two targets, with one dtype each.
MATRIX = [
    (target, dtype, ADJACENT)
    for target in variants.draw("targets", TARGETS, 2)
    for dtype in variants.draw(target, DTYPES, 1)
]
MATRIX += variants.draw(
    "transposed",
    [(target, torch.bfloat16, ["transposed"]) for target in TARGETS],
    variants.in_turn("transposed"),
)

pytestmark = pytest.mark.slow


def run_every_kernel(logits, turn):
    """Each turn has other options and settings."""
    on, options = turn % 2 == 1, {"check": False, "backend": "triton"}
    targets = torch.zeros(logits.shape[:-1], dtype=torch.int64)
    sampling = Sampling(temperature=torch.ones(()) if on else 0.5, top_k=turn, top_p=0.9, min_p_last=on)
    out = token_logprobs(logits, targets, sampling, entropy=on, unfiltered=on, token_rank=on, **options)
    floats = [each for each in vars(out).values() if each is not None and each.is_floating_point()]
    sum(each.sum() for each in [*floats, log_softmax(logits, sampling, **options)]).backward()

    bound = load("triton")(logits, Shard(turn, logits.shape[-1], None))
    query = Query(targets.flatten(), Settings(top_k=turn + 1), Plan(True, *[on] * 9))
    by_gathering(bound, query, bound.candidates(query))
    state = by_rounds(bound, query, bound.row_stats(query)).state
    bound.list_kept(state, bound.locate(state), torch.empty(turn, dtype=torch.int32))

    token_logprobs(logits, targets, entropy=on, unfiltered=on, **options)
    columns = torch.empty(len(query.targets), 1 + turn, dtype=torch.int32)
    bound.sample(query.targets, query.targets.float(), 0.5, float(on), columns, columns.float())
    matrix, index = logits.new_empty(3, 8 * (1 + turn)), torch.zeros(300, dtype=torch.int32)
    bound.segment_sums(matrix, index, bound.gather_dot(matrix, matrix, index, index), index)

    divergence(logits, logits.detach(), kind="jsd" if on else "forward_kl", **options).sum().backward()

    place = Place(0, logits.shape[-1], logits.dtype, logits.device, 1.0)
    history = History(query.targets, *[query.targets] * 3)
    processors = Prepared(Edits(repetition_penalty=2.0 + turn), place).for_rows(
        "triton", history, query.targets == 0
    )
    processors.backward(processors.edit(logits), logits, torch.empty_like(logits))


class Compiled(NamedTuple):
    dtype: torch.dtype
    transposed: bool
    codes: list[assembly.Code]
    defined: set[str]  # The names of all the package's kernels.
    compilations: list[int]  # For each layout in turn.
    fillers: set[int]  # The constants that PTX puts in the words of a masked vector load.
    vector_loads: dict[str, int]  # How many loads of 128 bits each kernel has.


def compile_kernels(target, dtype, layouts):
    from nemo_logprobs.kernels.triton.launch import Kernel

    compilations = []
    with compiling_for(target) as launches:
        for turn, layout in enumerate(layouts):
            before = len(set(launches))
            run_every_kernel(
                LAYOUTS[layout](functools.partial(torch.zeros, dtype=dtype)).requires_grad_(), turn
            )
            compilations.append(len(set(launches)) - before)
    ptx = "".join(kernel.asm.get("ptx", "") for kernel in set(launches))
    words = re.findall(r"mov\.u32 %r\d+, (\w+);\s+@%p\d+ ld\.global\.v\d\.b32", ptx)

    package = importlib.import_module("nemo_logprobs.kernels.triton")
    modules = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    objects = [each for module in modules for each in vars(importlib.import_module(module)).values()]
    defined = {each.jitted.__name__ for each in objects if isinstance(each, Kernel)}
    codes = [assembly.read(kernel) for kernel in set(launches)]
    texts = {kernel.name: kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in launches}
    wide = r"ld\.global\.v4\.b32|(?:global|buffer)_load_dwordx4"
    vector_loads = {name: len(re.findall(wide, text)) for name, text in texts.items()}
    fillers = {int(word, 0) for word in words}
    return Compiled(dtype, layouts == ["transposed"], codes, defined, compilations, fillers, vector_loads)


@pytest.fixture(scope="module", params=MATRIX, ids=lambda line: f"{line[0]}-{line[1]}-{line[2][0]}")
def compiled(request):
    return in_new_process(compile_kernels, *request.param, interpret=False)


def test_every_kernel_compiles(compiled):
    assert {code.kernel for code in compiled.codes} == compiled.defined > WRITERS | NO_TILES


def test_no_kernel_spills(compiled):
    assert not [
        (code.kernel, code.registers, code.spilled_bytes) for code in compiled.codes if code.spilled_bytes
    ]


def test_logits_are_loaded_128_bits_at_a_time(compiled):
    # Transposed logits show that the loads found are those of the logits, and not of their block maxima.
    expected = 8 * compiled.dtype.itemsize if compiled.transposed else 128
    for code in (code for code in compiled.codes if code.kernel not in NO_TILES):
        assert {bits for loop in code.loops for bits in loop.load_bits} == {expected}, code.kernel


def test_so_are_a_divergences_and_the_rows_of_a_sparse_product(compiled):
    assert all(compiled.vector_loads[name] >= 4 for name in DIVERGENCE | SPARSE)


def test_results_are_stored_128_bits_at_a_time(compiled):
    for code in (code for code in compiled.codes if code.kernel in WRITERS):
        assert compiled.transposed or any(set(loop.store_bits) == {128} for loop in code.loops), code.kernel


def test_new_shapes_and_options_compile_nothing(compiled):
    first, *later = compiled.compilations
    assert first == len(compiled.codes) and not any(later)


def test_masked_loads_fill_both_halves_of_a_word_alike(compiled):
    """Triton extends the sign of a negative 16-bit constant over its neighbour."""
    assert compiled.dtype.itemsize > 2 or all(
        word & 0xFFFF == word >> 16 & 0xFFFF for word in compiled.fillers
    )


def cache_keys(order):
    with compiling_for("sm_90") as launches:
        bound = load("triton")(torch.zeros(1, 64, dtype=torch.bfloat16), Shard(0, 64, None))
        query = Query(torch.zeros(1, dtype=torch.int64), Settings(top_k=2), Plan(*[True] * 10))
        for name in order:
            getattr(bound, name)(query)
    return {kernel.name: kernel.hash for kernel in launches}


def test_the_cache_on_disk_serves_kernels_whatever_the_order_of_their_first_use():
    names = ["row_stats", "candidates"]
    forwards, backwards = (
        in_new_process(cache_keys, order, interpret=False) for order in (names, names[::-1])
    )
    assert forwards == backwards and set(forwards) == set(names)
