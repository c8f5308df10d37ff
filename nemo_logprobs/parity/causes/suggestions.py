"""Causes that no experiment confirms, and that are suggested by where the errors lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..evidence.shapes import DERAILED, derails, largest_at_the_start
from ..evidence.side import Evidence, ModelEvidence
from ..experiments.rounding import in_place_of_theirs
from ..experiments.staging import distance
from ..experiments.variants import Variant, has_dropout
from ..scoring.traces import Trace
from .cause import Cause, Standing, Suspicion, both_sides, mean_error, of_the_fit, stands_out_in, where
from .patterns import RETOKENIZED, UNFIT
from .settings import ISOLATED, LIKE_WEIGHTS, OFFSET
from .staged import ROUTING, UPDATED_IN_FLIGHT

_FROM = {"position": "position {} (counting the prompt)", "index": "token_ids[{}]", "turn": "turn {}"}
_LENGTHS = ("window", "position", "chunk")  # in the names of a config's values that an onset may equal
_NEAR, _NEAR_SHARE = (
    3,
    1 / 8,
)  # an onset equals a length within so many tokens, or in 16 bits this share of it
_BEFORE_ONSET = 0.7  # the worst rollouts have less than this share of their later error before a true onset
_OTHER_TOKENS = 0.1  # nats: other tokens in the context move the logprobs that follow by more than this
_OTHER_PROMPT = 0.25  # and another prompt usually moves a completion's first ones by more than this
_DROPOUT_FACTOR = 1.6  # the errors of two draws of the masks are within this factor of each other


def _against_the_model(evidence: Evidence) -> bool:
    """Whether the side is known to be the one that is off, and has rollouts that show it."""
    return evidence.has_model and evidence.beyond_rounding and bool(evidence.survey.worst)


def _has_experts(evidence: Evidence) -> bool:
    return isinstance(evidence, ModelEvidence) and evidence.rescorer.has_experts


def _places(traces: Sequence[Trace]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted((trace.place for trace in traces), key=lambda place: place[1]))


def _steps_of_their_own(evidence: Evidence) -> Suspicion | None:
    off = evidence.beyond_rounding or evidence.after_onset or evidence.at_edge
    steps = evidence.steps if off and evidence.side == "sampler" else None
    if steps is None:
        return None
    basis = (
        f"Each rollout's error {'rises' if steps.after > steps.before else 'falls'} at a token of "
        "its own, from "
        f"about {steps.before:.2g} to {steps.after:.2g}: on {evidence.plan.where([steps.trace.place])}, at "
        f"token_ids[{steps.at}]. To confirm it, pass the other weights as --also-model."
    )
    # A router that flips moves the rest of its rollout too, and so does text that is encoded again.
    rivalled = steps.after > steps.before and (_has_experts(evidence) or steps.after > _OTHER_TOKENS)
    return Suspicion(
        Standing.FITS if rivalled else Standing.LIKELY, basis=basis, places=evidence.survey.lines()
    )


def _from_a_position(evidence: Evidence) -> Suspicion | None:
    onset, subjects = evidence.survey.onset, evidence.after_onset
    if not (onset and subjects):
        return None
    before, after = (mean_error(subjects, onset, inside) for inside in (False, True))
    if before > _BEFORE_ONSET * after:  # these rollouts went wrong earlier, each at a place of its own
        return None
    basis = (
        f"On {evidence.plan.where(_places(subjects)[:4])}, where it is worst, the mean error is {before:.2g} "
        f"before {_FROM[onset.coordinate].format(onset.start)} and {after:.2g} from there on."
    )
    if isinstance(evidence, ModelEvidence):
        # A token is predicted at the position before its own. In 16 bits the onset is only an estimate.
        start = min(int(trace.coordinates["position"][onset.mask(trace)][0]) for trace in subjects) - 1
        reach = _NEAR if evidence.noise.is_float32 else max(_NEAR_SHARE * start, _NEAR)
        lengths = _lengths(evidence.rescorer.config.to_dict())
        equal = dict.fromkeys(f"{name} is {x}" for name, x in lengths if abs(start - x) <= reach)
        basis += f" The model's {' and '.join(equal)}." if equal else ""
    return Suspicion(
        Standing.LIKELY, basis=basis, places=_places(subjects), onset={onset.coordinate: onset.start}
    )


def _lengths(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _lengths(value)
        elif type(value) is int and any(word in str(name) for word in _LENGTHS) and "layer" not in str(name):
            yield name, value


def _at_an_edge(evidence: Evidence) -> tuple[str, bool] | None:
    """What is seen at the edge, and whether another prompt could give it: float32 would show that moving
    every token a little."""
    edge, subjects = evidence.survey.edge, evidence.at_edge
    if not (edge and subjects) or (evidence.everywhere and edge.coordinate != "index"):
        return None
    end = "last" if edge.coordinate == "before_end" else "first"
    tokens = f"the {end} token" if edge.stop == 1 else f"the {end} {edge.stop} tokens"
    basis = (
        f"On {evidence.plan.where(_places(subjects)[:4])}, where it is worst, the mean error is "
        f"{mean_error(subjects, edge):.2g} at {tokens} of a "
        f"{'completion' if edge.coordinate == 'index' else 'turn'}."
    )
    return basis, edge.coordinate == "index" and not evidence.noise.is_float32


def _at_the_ends(evidence: Evidence) -> Suspicion | None:
    seen = _at_an_edge(evidence)
    if seen is None or seen[1]:
        return None
    return Suspicion(Standing.LIKELY, basis=seen[0], places=_places(evidence.at_edge))


def _derailed(evidence: Evidence) -> Suspicion | None:
    """The changed tokens may move the later logprobs too far for an alignment to show the slide."""
    survey = evidence.survey
    if not (_against_the_model(evidence) and survey.partial):
        return None
    far = evidence.noise.far(evidence.rounding)
    starts = [(trace, at) for trace in survey.worst if (at := derails(trace, far)) is not None]
    if 2 * len(starts) <= len(survey.worst):
        steps = evidence.steps
        rises = steps and steps.after > max(steps.before, _OTHER_TOKENS)
        return Suspicion(Standing.FITS, places=survey.lines()) if rises else None
    trace, at = starts[0]
    basis = (
        f"They agree at first and are then far off, {where(evidence)}: on "
        f"{evidence.plan.where([trace.place])}, "
        f"from token_ids[{at}]."
    )
    return Suspicion(Standing.LIKELY, basis=basis, places=survey.lines(), onset={"index": at})


def _sparse_with_experts(evidence: Evidence) -> Suspicion | None:
    if not (_against_the_model(evidence) and _has_experts(evidence)):
        return None
    if evidence.noise.is_float32 and not evidence.survey.exact_starts:  # nothing moves before a router flips
        return None
    few = evidence.few_wrong
    sparse = evidence.bulk_agrees and (few or not evidence.survey.scattered)
    if not (sparse or (few and not evidence.everywhere)):
        return None
    basis = f"The model has experts, and the large errors are at few tokens, {where(evidence)}."
    return Suspicion(Standing.FITS, basis=basis, places=evidence.survey.lines())


def _isolated(evidence: Evidence) -> Suspicion | None:
    if (
        not _against_the_model(evidence)
        or _has_experts(evidence)
        or evidence.everywhere
        or not evidence.few_wrong
    ):
        return None
    return Suspicion(
        Standing.LIKELY, basis=stands_out_in(evidence).strip() or None, places=evidence.survey.lines()
    )


def _varies(evidence: Evidence) -> str | None:
    """What shows that the side's logprobs depend on more than the rollout's own tokens."""
    if not evidence.beyond_rounding or evidence.survey.partial or not evidence.repeats.vary:
        return None
    repeats = evidence.repeats
    return (
        f"The same token after the same context differs by {repeats.gap:.2g} on average, in "
        f"{repeats.pairs:,} pairs."
    )


def _may_drop_out(evidence: Evidence) -> Suspicion | None:
    if evidence.side != "trainer" or not evidence.beyond_rounding or evidence.survey.partial:
        return None
    basis = _varies(evidence)
    if basis:
        return Suspicion(Standing.FITS, basis=basis)
    return None if evidence.repeats.agree or evidence.sides_agree else Suspicion(Standing.POSSIBLE)


def _turn_dropout_on(evidence: ModelEvidence) -> Suspicion | None:
    """The trainer's masks are not known, so only the size of its errors can be reproduced."""
    subjects = evidence.survey.worst
    if not (subjects and has_dropout(evidence.rescorer.model.model)):
        return None
    dropped = in_place_of_theirs(
        subjects, evidence.rescorer.rescore("trainer", subjects, Variant(dropout=True))
    )
    if (
        not dropped
        or not distance(dropped) / _DROPOUT_FACTOR < distance(subjects) < distance(dropped) * _DROPOUT_FACTOR
    ):
        return None
    basis = (
        f"The model has dropout. With it on, its logprobs move by {mean_error(dropped):.2g} on "
        f"{evidence.plan.where(_places(subjects)[:4])}, where the trainer's are off by "
        f"{mean_error(subjects):.2g}."
    )
    return Suspicion(Standing.LIKELY, basis=f"{basis} {_varies(evidence) or ''}".strip())


def _scattered(evidence: Evidence) -> Suspicion | None:
    survey = evidence.survey
    if not (_against_the_model(evidence) and survey.scattered) or evidence.few_wrong:
        return None
    basis = (
        f"The error is about {mean_error(survey.worst):.2g} in {survey.counted(evidence.plan)}, and those "
        "between them agree."
    )
    return Suspicion(Standing.FITS, basis=basis, places=survey.lines())


def _other_context(evidence: Evidence) -> Suspicion | None:
    if not evidence.survey.worst or mean_error(evidence.survey.worst) < _OTHER_TOKENS:
        return None
    varies = _varies(evidence)
    return _scattered(evidence) or (Suspicion(Standing.FITS, basis=varies) if varies else None)


def _stale_in_some(evidence: Evidence) -> Suspicion | None:
    suspicion = _scattered(evidence)
    return suspicion if suspicion and mean_error(evidence.survey.worst) < DERAILED else None


def _largest_at_the_start(evidence: Evidence) -> tuple[Suspicion, float] | None:
    """The suspicion, and the mean error at the start."""
    seen, worst = _at_an_edge(evidence), evidence.survey.worst
    if seen and seen[1]:
        suspicion = Suspicion(Standing.FITS, basis=seen[0], places=_places(evidence.at_edge))
        return suspicion, mean_error(evidence.at_edge, evidence.survey.edge)
    if not _against_the_model(evidence) or evidence.survey.scattered:
        return None
    start = largest_at_the_start(worst)
    if start is None:
        return None
    basis = f"The first tokens have {start.times:.2g} times the error of later ones, {where(evidence)}."
    return Suspicion(
        Standing.FITS, basis=basis, places=evidence.survey.lines(), remarks=both_sides(evidence)
    ), start.error


def _other_prompt(evidence: Evidence) -> Suspicion | None:
    found = _largest_at_the_start(evidence)
    may_be_stale = evidence.side == "sampler" and not evidence.sides_agree
    return found[0] if found and not (may_be_stale and found[1] < _OTHER_PROMPT) else None


def _stale_at_the_start(evidence: Evidence) -> Suspicion | None:
    found = (
        _largest_at_the_start(evidence) if evidence.side == "sampler" and not evidence.sides_agree else None
    )
    return found[0] if found and found[1] < DERAILED else None


def _in_one_direction(evidence: Evidence) -> Suspicion | None:
    errors = evidence.stats.all.errors[evidence.side]
    one_way = _against_the_model(evidence) and errors.mean**2 > 2 * errors.variance
    return Suspicion(Standing.LAST_RESORT, places=evidence.survey.lines()) if one_way else None


def _other_weights(evidence: Evidence) -> Suspicion | None:
    survey = evidence.survey
    if not (evidence.has_model and evidence.beyond_rounding):
        return None
    size = (
        mean_error(survey.worst) if survey.partial else evidence.stats.all.errors[evidence.side].mean_absolute
    )
    beyond = "lacks the shape of 16-bit rounding" if evidence.noise.is_float32 else "is beyond rounding"
    basis = f"An error of about {size:.2g} lies {where(evidence)}, and {beyond}."
    if _has_experts(evidence) and not evidence.noise.is_float32:
        basis += " In 16 bits, many tokens sent to other experts would look much the same."
    return Suspicion(Standing.LAST_RESORT, basis=basis, places=survey.lines(), remarks=both_sides(evidence))


def _some_without_a_model(evidence: Evidence) -> Suspicion | None:
    survey, fit = evidence.survey, evidence.fit
    if evidence.has_model or not (evidence.beyond_rounding and survey.partial):
        return None
    if fit.kind != "none" and not (fit.look == "weights" and survey.scattered):
        return None
    return Suspicion(Standing.LAST_RESORT, basis=stands_out_in(evidence).strip(), places=survey.lines())


def _without_a_model(look: str) -> Callable[[Evidence], Suspicion | None]:
    def detect(evidence: Evidence) -> Suspicion | None:
        found = not evidence.has_model and evidence.fit.look == look
        return of_the_fit(evidence, Standing.LAST_RESORT) if found else None

    return detect


_TRY_THE_WEIGHTS = "pass the checkpoint before the last update as --also-model."
CAUSES = (
    UPDATED_IN_FLIGHT._replace(detect=_steps_of_their_own, experiment=None, tell_apart=_TRY_THE_WEIGHTS),
    Cause(
        "position",
        _from_a_position,
        summary="The {side}'s logprobs agree up to a point, and not after it.",
        remedy="Check what changes there for the {side}: a sliding window, RoPE scaling, a "
        "quantised cache, a "
        "chunk of the prefill, new weights, or a chat template that rewrites earlier turns.",
    ),
    Cause(
        "unexplained",
        _at_the_ends,
        summary=UNFIT + "They are off at the ends of turns, and agree elsewhere.",
        remedy="Check that loss_mask is 0 for each token that was not sampled, such as a "
        "template's or an EOS.",
    ),
    RETOKENIZED._replace(
        detect=_derailed, tell_apart="decode the worst rollout, encode it, and compare the ids."
    ),
    ROUTING._replace(detect=_sparse_with_experts, experiment=None),
    ISOLATED._replace(detect=_isolated),
    Cause(
        "dropout",
        _may_drop_out,
        experiment=_turn_dropout_on,
        summary="The trainer's logprobs are noisy, and dropout is the likely cause.",
        remedy="Turn dropout off in the trainer, LoRA's too: call eval(), or set every rate to 0. If it "
        "already gives the same logprobs when it scores a batch twice, suspect its weights instead, and pass "
        "--also-model.",
        tell_apart="score one batch twice in the trainer, and see whether the logprobs repeat.",
    ),
    Cause(
        "context",
        _other_context,
        summary="The {side}'s logprobs depend on more than their own rollout, as when one sees "
        "another's tokens.",
        remedy="Check how the {side} packs, pads and truncates sequences.",
        tell_apart="have the {side} score the worst rollout alone, with no packing or padding.",
    ),
    Cause(
        "weights",
        _stale_in_some,
        summary="The {side}'s logprobs look like those of other weights, in some rollouts.",
        remedy="Check that every replica of the {side} gets each update. If some rollouts are meant "
        "to be older, "
        "record token_versions. To try another checkpoint, pass --also-model.",
        tell_apart=_TRY_THE_WEIGHTS,
    ),
    Cause(
        "prompt",
        _other_prompt,
        summary="The {side}'s logprobs look like those after another prompt.",
        remedy="Compare the {side}'s ids with prompt_token_ids: the BOS, the chat template, padding "
        "and truncation.",
        tell_apart="compare the ids that the {side} was given with prompt_token_ids.",
    ),
    Cause(
        "weights",
        _stale_at_the_start,
        summary="The sampler's logprobs look like those of other weights, most of all at first.",
        remedy="Reset the prefix cache after each update, and check whether updates land during requests. To "
        "confirm either, pass the older weights as --also-model.",
        tell_apart=_TRY_THE_WEIGHTS,
    ),
    OFFSET._replace(detect=_in_one_direction),
    Cause(
        "weights",
        _other_weights,
        summary="The {side}'s logprobs look like those of other weights.",
        remedy="Check that the sampler had this checkpoint and its adapters, in the stated dtype, with no "
        "quantisation or TF32, and that its prefix cache is reset after each update. To try another "
        "checkpoint, "
        "pass --also-model. If it is meant to lag, record token_versions and trainer_version.",
        trainer_remedy="Check that the trainer had this checkpoint and its adapters, in the stated "
        "dtype, with no "
        "dropout, quantisation or TF32. To try another checkpoint, pass --also-model.",
    ),
    Cause(
        "unexplained",
        _some_without_a_model,
        summary=UNFIT + "Some rollouts are far off, and the rest agree.",
        remedy="Look at those lines: were they packed, padded, truncated, or drawn with older weights?",
    ),
    LIKE_WEIGHTS._replace(detect=_without_a_model("weights")),
    Cause(
        "unexplained",
        _without_a_model("small"),
        summary=UNFIT + "The errors are small: those of slightly different weights, or of a coarser dtype.",
        remedy="Check that both sides had the same checkpoint and adapters, and ran in float32 without TF32.",
    ),
)
