"""Rollouts such as an engine gives, for Hypothesis."""

import math

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from nemo_logprobs.rollouts import Logprob, Rollout

SEEDED = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
IDS = st.integers(0, 5) | st.integers(0, 2**20)
LOGPROBS = st.sampled_from([None, 0.0, -1.5]) | st.floats(-100, 0, width=32)
TEXTS = st.sampled_from(["", "\ufffd", "a\n"]) | st.text(max_size=3)
FIELDS = ("token_ids", "logprobs", "ranks", "decoded_tokens", "top_logprobs")


@st.composite
def steps(draw, ranks, texts):
    """For each position, its token's entry and the listed ones, which include it."""
    result = []
    for table in draw(
        st.lists(st.dictionaries(IDS, LOGPROBS, min_size=1, max_size=3), min_size=1, max_size=3)
    ):
        numbers = [value for value in table.values() if value is not None]
        listed = []
        for id_, value in sorted(table.items(), key=lambda item: math.inf if item[1] is None else -item[1]):
            rank = 1 + sum(other > value for other in numbers) if ranks and value is not None else None
            listed.append(Logprob(id_, value, rank, draw(TEXTS) if texts else None))
        result.append((*draw(st.sampled_from(listed)), listed))
    return result


def fields(rows, prefix=""):
    columns = {name: list(column) for name, column in zip(FIELDS, zip(*rows, strict=True), strict=True)}
    return {
        prefix + k: v for k, v in columns.items() if k == "logprobs" or any(item is not None for item in v)
    }


@st.composite
def samples(draw, ranks=True, texts=True, kept=True):
    """One or two samples of a prompt."""
    rows = [(draw(IDS), None, None, None, []), *draw(steps(ranks, texts))]
    prompt = fields(rows, "prompt_")
    if draw(st.booleans()) or not any(prompt["prompt_logprobs"]):
        prompt = {"prompt_token_ids": prompt["prompt_token_ids"]}
    rollouts = []
    for _ in range(draw(st.integers(1, 2))):
        completion = fields(draw(steps(ranks, texts)))
        if kept and draw(st.booleans()):
            completion["sampling_mask"] = [draw(st.lists(IDS, max_size=2)) for _ in completion["token_ids"]]
        ending = {"text": draw(TEXTS) or None, "finish_reason": draw(st.sampled_from(["stop", "length"]))}
        rollouts.append(Rollout(**prompt, **completion, **ending))
    return rollouts
