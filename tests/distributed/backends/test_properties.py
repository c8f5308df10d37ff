"""Generated cases. Each batch has the same examples on every run."""

import dataclasses
import math

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.conformance import DTYPES, SHARDINGS, Case, check_case
from nemo_logprobs.conformance.shards import LAYOUTS, Shards
from nemo_logprobs.sampling import FLAGS, OFF

pytestmark = [pytest.mark.parametrize("batch", range(8)), pytest.mark.sample(1, total=4)]

ROWS = {
    "flat": lambda x: x,
    "peaked": lambda x: x + x.square(),
    "heavy ties": lambda x: x.round(),
    "two values": lambda x: x.sign(),
    "all equal": lambda x: x[:1].expand_as(x),
    "mostly masked": lambda x: x.where(x >= x.max() - 1, -math.inf),
    "masked blocks": lambda x: x.where(torch.arange(len(x)) >= len(x) * 2 // 3, -math.inf),
    "signed zeros": lambda x: x * 0,
    "around zero": lambda x: x.round() * 1e-3,
    "huge": lambda x: x * 1e38,
    "tiny": lambda x: x * 1e-41,
    "far from zero": lambda x: x + 3e4,
    "every magnitude": lambda x: x.sign() * 10 ** (12 * x.flip(0)),
    "a NaN": lambda x: x.where(x != x.min(), math.nan),
}


@st.composite
def cases(draw):
    """Each row has a kind, a target and settings of its own, so that one call covers several regimes."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    width = draw(st.sampled_from([257, 130, 64, 1021]) | st.integers(1, 200))
    kinds = draw(st.lists(st.sampled_from(list(ROWS)), min_size=2, max_size=4))
    rows = [ROWS[kind](torch.randn(width, generator=generator, dtype=torch.float64)) for kind in kinds]

    def target(row):
        likely = row.argsort(descending=True, stable=True)[:5].tolist()
        return draw(st.sampled_from([*likely, 0, width - 1, -100]) | st.integers(0, width - 1))

    def setting(values, off, dtype=torch.float64):
        per_row = st.lists(values | st.just(off), min_size=len(rows), max_size=len(rows))
        return draw(per_row.map(lambda x: torch.tensor(x, dtype=dtype)) | values | st.just(off))

    sampling = Sampling(
        temperature=setting(st.sampled_from([0.7, 0.01, 0.25, 1.9, 50.0, 0.0]), 1.0),
        top_k=setting(st.sampled_from([1, width - 1, width]) | st.integers(1, width), -1, torch.int64),
        top_p=setting(st.sampled_from([0.9, 1e-12, 1e-4, 1 - 1e-4, 1 - 1e-12]) | st.floats(0.01, 0.99), 1.0),
        min_p=setting(st.sampled_from([0.0, 1e-20, 0.03, 0.4, 1.0]), 0.0),
        **{flag: draw(st.booleans()) for flag in FLAGS},
    )
    targets, outside = torch.tensor([target(row) for row in rows]), draw(st.sampled_from(["include", "-inf"]))
    layout = draw(st.sampled_from(list(LAYOUTS)))
    return Case(", ".join(kinds), torch.stack(rows), targets, sampling, outside, layout=layout)


def dtypes(engine):
    """Triton hands float64 to the torch backend."""
    return st.sampled_from(DTYPES[:3] if engine["backend"] == "triton" else DTYPES)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )


def check(group, case, options):
    check_case(case, group=group, **options)


def test_results_match_the_reference(pool, size, engine, batch):
    @seed(10 * batch + size)
    @examples(20 if size == 1 else 8)
    @given(cases(), dtypes(engine), st.sampled_from(SHARDINGS), st.booleans())
    def holds(case, dtype, sharding, validate):
        pool.run(size, check, case, dict(engine, dtype=dtype, sharding=sharding, check=validate))

    holds()


def bits(case, rows, engine, group=None, sharding="even", **options):
    """The logprobs of some rows, as integers: equal NaNs compare equal, and zeros of two signs do not."""

    def pick(x):
        return x[rows].to(engine["device"]) if isinstance(x, torch.Tensor) else x

    shards = Shards(case.logits.shape[-1], group, sharding)
    sampling = dataclasses.replace(
        case.sampling, **{name: pick(getattr(case.sampling, name)) for name in OFF}
    )
    logits = pick(shards.take(case.logits))
    options |= {"outside": case.outside, "backend": engine["backend"], **shards.keywords()}
    logprobs = token_logprobs(logits, pick(case.targets), sampling, **options).logprobs
    return logprobs.double().where(~logprobs.isnan(), math.nan).view(torch.int64).tolist()


def bits_by_sharding(group, case, engine, shardings):
    return [bits(case, slice(None), engine)] + [bits(case, slice(None), engine, group, s) for s in shardings]


def test_logprobs_have_the_same_bits_on_every_rank_and_in_every_sharding(pool, size, engine, batch):
    @seed(10 * batch + size)
    @examples(4)
    @given(cases(), dtypes(engine))
    def holds(case, dtype):
        shardings = SHARDINGS if size > 1 else ["padded"]
        ranks = pool.run(size, bits_by_sharding, case.to(dtype), engine, shardings)
        whole = ranks[0][0]
        assert ranks == [[whole] * (1 + len(shardings))] * size

    holds()


def bits_by_batch(group, case, engine):
    rows = list(range(len(case.logits)))
    return {
        "together": bits(case, rows, engine, group),
        "alone": [bits(case, [row], engine, group)[0] for row in rows],
        "reversed and repeated": bits(case, rows[::-1] * 2, engine, group)[::-1][: len(rows)],
        "with every output": bits(case, rows, engine, group, entropy=True, unfiltered=True),
    }


def test_logprobs_have_the_same_bits_in_any_batch(pool, engine, batch):
    @seed(batch)
    @examples(4)
    @given(cases(), dtypes(engine))
    def holds(case, dtype):
        for batches in pool.run(min(2, pool.size), bits_by_batch, case.to(dtype), engine):
            assert batches == dict.fromkeys(batches, batches["together"])

    holds()
