"""Causes in how a side runs the model, each found by staging it on a few rollouts."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from ..evidence.side import Evidence, ModelEvidence
from ..experiments.rounding import spread_sample, uncertain_sizes
from ..experiments.routing import swap_experts
from ..experiments.staging import PROBE, PROMISING, descend, distance
from ..experiments.variants import Switch, Variant, adapters
from ..inputs.plan import Comparison
from ..scoring.traces import Trace
from .cause import Cause, Standing, Suspicion, best_of, both_sides, staged, unexplained_errors, with_remarks

MAX_PACKED, MAX_PADDING = 4, 256
"""The most rollouts that are tried as context, and the most padding that is searched for."""

_ORDINARY = 512  # ids, of rollouts that were not picked for their errors
_SCANNED = 64  # with learned positions, each amount of padding up to this is tried
_CACHE_BLOCK = 16  # vLLM caches a prefix in whole blocks, by default of this many tokens
_HIDDEN = 6  # in float32, so many places after that estimate are each tried
_NEARLY_GONE = 0.05  # the share of the error that the right length of a prefix may leave
_SWITCH_STEP = 2  # the first step of the search for an update's place, which the errors give to about that


def _routers_flip(evidence: Evidence) -> Suspicion | None:
    if not evidence.routers_flip:
        return None
    return Suspicion(Standing.EVIDENT, words={"advice": flips_advice(evidence)})


def _flips_repeat(evidence: Evidence) -> Suspicion | None:
    return Suspicion(Standing.EVIDENT) if evidence.flips_repeat else None


def flips_advice(evidence: Evidence) -> str:
    if evidence.has_model:
        return (
            "Rounding alone can do that, by flipping this model's routers, so more tokens would "
            "not settle it. "
            "Replay the sampler's experts in the trainer, or record in float32."
        )
    return (
        "In a dense model that is a fault: look at the worst tokens. In an MoE model rounding "
        "alone can do it, "
        "by flipping routers, so more tokens would not settle it. Check with the model."
    )


def _after_an_update(evidence: Evidence) -> Suspicion | None:
    """Tokens that follow an update are judged only if there are no others, and can only clear the sampler."""
    if not evidence.plan.judges_updated or evidence.series != "sampler":
        return None
    off = evidence.beyond_rounding or evidence.after_onset or evidence.at_edge
    return Suspicion(Standing.EVIDENT) if off else None


def _trainer_agrees_with_the_model(evidence: Evidence) -> bool:
    """For the sampler's evidence, in a file that has both sides."""
    trainer = evidence.other
    if evidence.side != "sampler" or trainer is evidence:
        return False
    return trainer.fit.kind == "none" and not (trainer.beyond_rounding or trainer.gross)


def _strip_the_padding(evidence: ModelEvidence) -> Suspicion | None:
    pads = evidence.stage.special_ids("pad_token_id", "eos_token_id")
    bos = evidence.stage.special_ids("bos_token_id")

    def variants(trace: Trace) -> list[Variant]:
        prompt = trace.one.ids[: trace.one.prompt_length]
        run = sum(1 for _ in itertools.takewhile(prompt[0].__eq__, prompt))
        if (
            prompt[0] in bos
        ):  # the last may be a true BOS, and the one before it a second, which is no padding
            return [Variant(dropped=run), Variant(dropped=run - 1)] if run > 2 else []
        return [Variant(dropped=run)] if prompt[0] in pads or run > 1 else []

    trainer_attends = _trainer_agrees_with_the_model(evidence)
    remark = "The trainer's follow the padded prompts, so it needs an attention mask that skips the padding."
    suspicion = staged(evidence, "without the padding", variants)
    return with_remarks(suspicion, (remark,) if trainer_attends else ())


def _turn_adapters_off(evidence: ModelEvidence) -> Suspicion | None:
    if not adapters(evidence.rescorer.model.model):
        return None
    suspicion = staged(evidence, "with the adapters off", lambda _: [Variant(adapters_off=True)])
    return with_remarks(suspicion, both_sides(evidence))


def _add_a_bos(evidence: ModelEvidence) -> Suspicion | None:
    def add(token: int) -> Suspicion | None:
        return staged(evidence, f"with a BOS token ({token}) added", lambda _: [Variant(prefix=(token,))])

    return with_remarks(best_of(map(add, evidence.stage.special_ids("bos_token_id"))), both_sides(evidence))


def _drop_the_first_token(evidence: ModelEvidence) -> Suspicion | None:
    return staged(evidence, "without the prompt's first token", lambda _: [Variant(dropped=1)])


def _pack(evidence: ModelEvidence, attends: bool, restarts: bool) -> Suspicion | None:
    """The earliest faulty rollouts are near the start of their packs, however long the packs are."""
    rescorer, plan = evidence.rescorer, evidence.plan
    # RoPE depends only on distances, so an offset merely rounds anew, which may undo a flip by luck.
    if not attends and rescorer.is_rotary and (rescorer.has_experts or not evidence.noise.is_float32):
        return None
    subjects = evidence.survey.earliest or evidence.subjects
    wanted = {trace.one.rollout for trace in subjects}
    recent: collections.deque[Comparison] = collections.deque(maxlen=MAX_PACKED)
    before: dict[int, list[list[int]]] = {}
    for one in itertools.takewhile(lambda one: one.rollout <= max(wanted), plan.comparisons()):
        if one.rollout in wanted:
            file = plan.file_of(one.rollout)
            before[one.rollout] = [x.ids for x in recent if plan.file_of(x.rollout) == file]
        recent.append(one)

    def after(others: list[list[int]]) -> Variant:
        ends = tuple(itertools.accumulate(map(len, others)))
        if not attends:
            return Variant(first_position=ends[-1])
        return Variant(prefix=tuple(itertools.chain(*others)), restarts=ends if restarts else ())

    def variants(trace: Trace) -> list[Variant]:
        others = before[trace.one.rollout]
        return [after(others[-count:]) for count in range(1, len(others) + 1)]

    action = "with positions that run on from the rollouts before them"
    if attends:
        action = "after the rollouts before them in the file, "
        action += "with positions restarted" if restarts else "as one sequence"
    return staged(evidence, action, variants, subjects)


def _attend_to_padding(evidence: ModelEvidence) -> Suspicion | None:
    """The batch is not known, so the amount is searched for: among the likely widths and on a geometric
    grid, then by a pattern search. With learned positions a near amount is as far off as any other, and as
    none. So if that is what the grid shows, each amount is tried."""
    widths = [evidence.plan.longest_prompt]  # to which prompts may have been padded

    def variants(token: int, trace: Trace) -> list[Variant]:
        def left(count: int) -> float:
            return evidence.stage.error_left(probe, Variant(prefix=(token,) * count))

        probe, own = trace.cut(PROBE), trace.one.prompt_length
        likely = [width - own for width in widths if 0 < width - own <= MAX_PADDING]
        best, unpadded = min((*likely, 1, 4, 16, 64), key=left), distance([probe])
        if not evidence.rescorer.is_rotary and unpadded / 4 < left(best) < 2 * unpadded:
            best = min((best, *range(1, _SCANNED + 1)), key=left)
        if left(best) < PROMISING * unpadded:
            best = descend(left, best, best, range(1, MAX_PADDING + 1))
            widths.append(own + best)
        return [Variant(prefix=(token,) * best)]

    return best_of(
        staged(evidence, f"with left padding ({token}) attended to", functools.partial(variants, token))
        for token in evidence.stage.special_ids("pad_token_id", "eos_token_id")
    )


def _run_other_checkpoints(evidence: ModelEvidence) -> Suspicion | None:
    """If the weights change in flight, the worst rollouts are nearly all the other checkpoint's, and 16 bits
    hide the rest. So a fault of the whole file is confirmed only if ordinary rollouts agree too."""

    def run(name: str) -> Suspicion | None:
        variant = Variant(checkpoint=name)
        suspicion = staged(evidence, f"by {name}", lambda _: [variant])
        if suspicion is None or evidence.side == "trainer" or evidence.noise.is_float32:
            return suspicion
        agrees = not evidence.steps
        if agrees and not evidence.survey.partial:
            again = evidence.rescorer.rescore(
                "sampler", spread_sample(evidence.traces, "sampler", _ORDINARY), variant
            )
            agrees = evidence.noise.accounts_for(uncertain_sizes(again or []), evidence.rounding)
        return suspicion if agrees else dataclasses.replace(suspicion, standing=Standing.LIKELY)

    return with_remarks(best_of(map(run, evidence.plan.also_models)), both_sides(evidence))


def _unexplained_in_the_sampler(evidence: Evidence) -> Suspicion | None:
    """Only an engine keeps a cache, or has its weights changed within a sequence."""
    return unexplained_errors(evidence) if evidence.side == "sampler" else None


def _fill_the_cache_with_other_weights(evidence: ModelEvidence) -> Suspicion | None:
    """The cached prefix is probably the whole prompt or what the prompts share, or those in whole blocks.
    If none of those takes the first rollout's error away, each short length is tried."""
    prompts = [trace.one.ids[: trace.one.prompt_length] for trace in evidence.survey.worst]
    shared = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))

    found: list[int] = []

    def variants(name: str, trace: Trace) -> list[Variant]:
        def cached(length: int) -> Variant:
            return Variant(checkpoint=name, switch=Switch(length, other_first=True, keeps_cache=True))

        def left(length: int) -> float:
            return evidence.stage.error_left(trace.cut(PROBE), cached(length))

        allowed = range(1, trace.one.prompt_length)  # the prompt's last token is always read anew
        likely = [x - x % block for x in (shared, len(allowed), *found) for block in (1, _CACHE_BLOCK)]
        best = min((x for x in likely if x in allowed), key=left, default=None)
        if best is None:
            return []
        if trace is evidence.subjects[0] and left(best) > _NEARLY_GONE * distance([trace.cut(PROBE)]):
            best = min((best, *allowed[: 2 * _CACHE_BLOCK]), key=left)
        found.append(descend(left, best, max(best // 2, 1), allowed))
        return [cached(found[-1])]

    return best_of(
        staged(evidence, f"with the prompt's start cached by {name}", functools.partial(variants, name))
        for name in evidence.plan.also_models
    )


def _update_in_flight(evidence: ModelEvidence) -> Suspicion | None:
    """Up to its update a rollout agrees with one set of weights, which shows the order and about the place.
    After it, the engine may have kept its KV cache or made it anew."""
    stage, wrong = evidence.stage, evidence.noise.wrong(evidence.rounding)

    def variants(name: str, keeps_cache: bool, trace: Trace) -> list[Variant]:
        theirs = evidence.rescorer.rescore("sampler", [trace], Variant(checkpoint=name))
        if theirs is None:
            return []
        # A token speaks for the weights that it agrees with, if it disagrees with the others.
        ours_off, others_off = (x.sizes.clamp(max=2 * wrong) for x in (trace, theirs[0]))
        lead = (ours_off - others_off).cumsum(0)
        other_first = bool(lead.max() - lead[-1] / 2 > lead[-1] / 2 - lead.min())
        first_off = others_off if other_first else ours_off
        agreed = ((ours_off - others_off).abs().where(first_off < wrong, -first_off)).cumsum(0)
        estimate = trace.one.compared[int(agreed.argmax())]

        def switched(position: int) -> Variant:
            return Variant(checkpoint=name, switch=Switch(position, other_first, keeps_cache))

        allowed = range(trace.one.prompt_length, len(trace.one.ids) - 1)
        if not allowed:
            return []

        def left(position: int) -> float:
            return stage.error_left(trace, switched(position))

        start = min(estimate, allowed[-1])
        if evidence.noise.is_float32:  # the place must be exact, and near-certain tokens before it hide it
            start = min((x for x in range(start - _SWITCH_STEP, start + _HIDDEN) if x in allowed), key=left)
        return [switched(descend(left, start, _SWITCH_STEP, allowed))]

    def trials() -> Iterator[Suspicion | None]:
        subjects = evidence.survey.worst_whole[: len(evidence.subjects)]
        for name, keeps_cache in itertools.product(evidence.plan.also_models, (True, False)):
            action = f"with a change between {name} and the model at a token of each rollout's own, and the "
            action += f"KV cache {'kept' if keeps_cache else 'made anew'}"
            yield staged(evidence, action, functools.partial(variants, name, keeps_cache), subjects)

    return best_of(trials())


def _may_route_otherwise(evidence: Evidence) -> Suspicion | None:
    """Any other fault flips some routers too. So in 16 bits, the bulk of the tokens must agree."""
    alone = evidence.bulk_agrees and (evidence.heavy_tailed or evidence.gross) and not evidence.after_onset
    return unexplained_errors(evidence) if evidence.noise.is_float32 or alone else None


def _swap_experts(evidence: ModelEvidence) -> Suspicion | None:
    if not evidence.rescorer.has_experts:
        return None
    swaps = swap_experts(evidence.rescorer, evidence.side, evidence.survey.worst, evidence.rounding)
    if not swaps.confirmed:
        return None
    example = swaps.mended[0]
    basis = (
        f"Swapping one marginal expert reproduces {len(swaps.mended)} of the {swaps.tried} wrong tokens that "
        f"were tried, such as token_ids[{example.coordinates['index'][-1]}] on "
        f"{evidence.plan.where([example.place])}."
    )
    places = evidence.survey.lines() or tuple(dict.fromkeys(trace.place for trace in swaps.mended))
    return Suspicion(Standing.CONFIRMED, basis=basis, places=places)


FLIPS = Cause("none", _routers_flip, summary="A few tokens are far off, and the rest agree. {advice}")
UPDATED_IN_FLIGHT = Cause(
    "weights",
    _unexplained_in_the_sampler,
    experiment=_update_in_flight,
    summary="The sampler's weights change part-way through its requests.",
    remedy="If updates in flight are meant, record token_versions, so that the check allows for them. "
    "Otherwise let the requests finish, or abort them, before each update.",
)
ROUTING = Cause(
    "routing",
    _may_route_otherwise,
    experiment=_swap_experts,
    summary="The {side}'s logprobs are far off at a few tokens, as when a router chooses other experts.",
    remedy="Replay the sampler's choice of experts in the trainer, and run both routers in float32.",
    tell_apart="compare the experts that the two sides choose at the worst tokens.",
)
CAUSES = (
    Cause("none", _flips_repeat, summary=""),
    FLIPS,
    Cause(
        "none",
        _after_an_update,
        summary="Every request began under other weights than the trainer's. The tokens after the update are "
        "off too, as they are if the engine keeps its KV cache. Check some requests that began after it.",
    ),
    Cause(
        "padding",
        unexplained_errors,
        experiment=_strip_the_padding,
        summary="The file holds padding: its prompts begin with pad tokens, which the {side} "
        "rightly skipped.",
        remedy="Strip the padding from prompt_token_ids. dump_batch does so if it is given attention_mask.",
    ),
    Cause(
        "weights",
        unexplained_errors,
        experiment=_turn_adapters_off,
        summary="The {side}'s logprobs are the base model's, without the adapters.",
        remedy="Load the adapters in the {side}, or merge them into the weights that it is sent.",
        trainer_remedy="Turn the trainer's adapters on for this pass: a reference pass may have "
        "left them off.",
    ),
    Cause(
        "prompt",
        unexplained_errors,
        experiment=_add_a_bos,
        summary="The {side}'s logprobs follow a prompt with one more BOS token.",
        remedy="Give the {side} the prompt's ids, or encode its text with add_special_tokens=False.",
    ),
    Cause(
        "prompt",
        unexplained_errors,
        experiment=_drop_the_first_token,
        summary="The {side}'s logprobs follow a prompt that lacks its first token.",
        remedy="Give the {side} all of prompt_token_ids. If that token is a second BOS, remove it "
        "on both sides.",
    ),
    Cause(
        "context",
        unexplained_errors,
        experiment=functools.partial(_pack, attends=True, restarts=False),
        summary="The {side}'s logprobs see the rollouts that are packed before them.",
        remedy="Give the {side}'s attention each sequence's bounds (cu_seqlens), and restart "
        "position_ids at each.",
    ),
    Cause(
        "context",
        unexplained_errors,
        experiment=functools.partial(_pack, attends=True, restarts=True),
        summary="The {side}'s logprobs see the rollouts that are packed before them, though the "
        "positions restart.",
        remedy="Give the {side}'s attention each sequence's bounds (cu_seqlens): position_ids "
        "are not enough.",
    ),
    Cause(
        "context",
        unexplained_errors,
        experiment=functools.partial(_pack, attends=False, restarts=False),
        summary="The {side}'s logprobs have positions that do not restart in a pack.",
        remedy="Restart the {side}'s position_ids at each packed sequence.",
    ),
    Cause(
        "prompt",
        unexplained_errors,
        experiment=_attend_to_padding,
        summary="The {side}'s logprobs follow a prompt whose left padding is attended to.",
        remedy="Give the {side} the attention mask and position ids that skip the padding, or strip it.",
    ),
    Cause(
        "weights",
        unexplained_errors,
        experiment=_run_other_checkpoints,
        summary="The {side}'s logprobs are another checkpoint's.",
        remedy="Check that each update of the weights reaches the {side} before it runs. If these "
        "rollouts are "
        "from that checkpoint's step, pass it as --model.",
    ),
    Cause(
        "weights",
        _unexplained_in_the_sampler,
        experiment=_fill_the_cache_with_other_weights,
        summary="The sampler's logprobs follow a prefix that other weights left in its cache.",
        remedy="Reset the prefix cache after each update of the weights: reset_prefix_cache() in vLLM, and "
        "flush_cache in SGLang.",
    ),
    UPDATED_IN_FLIGHT,
    ROUTING,
)
