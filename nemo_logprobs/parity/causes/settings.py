"""Causes in what a side does to the logits: the sampling settings, and the model's own scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...compat.transformers.head import after_the_head
from ...config.engines import ENGINES
from ..evidence.side import PLAIN_LOOKS, SUBJECTS, Evidence, ModelEvidence
from ..experiments.variants import Variant
from ..inputs.plan import NEUTRAL
from .cause import Cause, Standing, Suspicion, joined, of_the_fit, staged, standing_of_the_fit
from .patterns import UNFIT

Detect = Callable[[Evidence], Suspicion | None]

_SCORE = "Make the trainer apply the sampler's {active}, as token_logprobs does."
_GENERATE_TOP_K = ENGINES["transformers"].defaults["top_k"]
_ORDERS = ("min_p_order", "top_p_first")
_REMARKS = {  # by a trait of the fit
    "twice": "That is the temperature applied twice.",
    "untempered": "That is, the temperature is not applied.",
    "default": "That is the checkpoint's default, from its generation_config.json.",
    "processed": "They describe the draws, though the engine is stated to leave that out.",
    "either_order": "In 16 bits, a misplaced min-p and a misplaced top-p both fit.",
    "coarser": "What is left over is the size of bfloat16's rounding.",
    "perhaps_raw": "They may lack the temperature as well: only the model can tell.",
    "colder": "The trainer's is the lower, as when it is applied twice.",
    "hotter": "The trainer's is the higher, as when it is left out.",
}


def _may_lack_the_scale(evidence: Evidence) -> Suspicion | None:
    """A missing scale is the same as another temperature, and a missing soft cap may be close to one."""
    return Suspicion(Standing.POSSIBLE) if evidence.fit.confirmed or evidence.worth_experiments else None


def _leave_out_the_scale(evidence: ModelEvidence) -> Suspicion | None:
    stated = after_the_head(evidence.rescorer.model.model)
    steps = [f"soft cap of {stated['softcap']:g}"] if "softcap" in stated else []
    steps += [f"scale of {stated['logit_scale']:.3g}"] if stated.get("logit_scale", 1) != 1 else []
    if not steps:
        return None
    action, subjects = f"without the model's {joined(steps)}", evidence.survey.worst[:SUBJECTS]
    return staged(evidence, action, lambda _: [Variant(unscaled=True)], subjects)


def _scores_the_draws(evidence: Evidence) -> Suspicion | None:
    """A trainer should, even if the engine reports less. The fault is then the sampler's."""
    rightly = evidence.side == "trainer" and evidence.plan.declared_gap and "processed" in evidence.fit.traits
    return Suspicion(Standing.EVIDENT) if rightly else None


def _fitted(kind: str, words: Callable[[Evidence], Mapping[str, str]] = lambda _: {}) -> Detect:
    def detect(evidence: Evidence) -> Suspicion | None:
        fit = evidence.fit
        if fit.kind != kind:
            return None
        remarks = tuple(remark for trait, remark in _REMARKS.items() if trait in fit.traits)
        if "either_order" in fit.traits:
            return of_the_fit(
                evidence, Standing.EVIDENT, words=words(evidence), remarks=remarks, candidates=_ORDERS
            )
        return of_the_fit(evidence, standing_of_the_fit(evidence), words=words(evidence), remarks=remarks)

    return detect


def _order(evidence: Evidence) -> dict[str, str]:
    fit, keys = evidence.fit, evidence.plan.keys
    inverted = bool(fit.traits & {"min_p_first", "top_p_last"})  # the stated order is not V1's
    early = inverted == (fit.kind == "min_p_order")
    if "either_order" in fit.traits:
        remedy = (
            f"Check where the {evidence.side} applies both {keys['min_p']} and {keys['top_p']}. To tell the "
            "two apart, record in float32."
        )
    elif fit.kind == "min_p_order" and evidence.side == "trainer":
        remedy = f"Apply {keys['min_p']} where the engine does: Sampling(min_p_last={inverted})."
    elif fit.kind == "min_p_order":
        remedy = (
            f"vLLM V0 and transformers apply {keys['min_p']} last, and V1 first. Give the right one as "
            "engine_kind."
        )
    elif evidence.side == "trainer":
        remedy = f"Measure {keys['top_p']} where the engine does: Sampling(top_p_first={inverted})."
    else:
        remedy = (
            f"SGLang measures {keys['top_p']} on the whole row, and vLLM on what the other filters "
            "leave. Give "
            "the right one as engine_kind."
        )
    return {"here": "before" if early else "after", "there": "after" if early else "before", "remedy": remedy}


def _other_values(evidence: Evidence) -> dict[str, str]:
    """`have` says what the logprobs have, and `remedy` names the keys of the user's config."""
    fit, plan, side = evidence.fit, evidence.plan, evidence.side
    if not evidence.has_model:
        active = joined([plan.keys[name] for name in NEUTRAL if name in plan.active] or ["settings"])
        return {
            "have": f"seem to have another {fit.kind} than the sampler's",
            "remedy": _SCORE.format(active=active),
        }

    def listed(values: Mapping[str, float], as_keys: bool = False) -> str:
        parts = []
        for name, value in values.items():
            off = name != "temperature" and value == NEUTRAL[name]
            parts.append(
                f"{plan.keys[name] + ' =' if as_keys else name} {'off' if off else format(value, 'g')}"
            )
        return joined(parts)

    if "processed" in fit.traits:
        have = f"have {listed(fit.fitted)}" if fit.fitted else "include the edits"
        return {"have": have, "remedy": plan.mode_remedies["processed"]}
    if not fit.fitted:
        remedy = f"Check that the {side} applies logit_bias, allowed_token_ids, bad_words or min_tokens."
        return {"have": "leave out the stated edits", "remedy": remedy}

    declared = {name: fit.declared[name] for name in fit.fitted}
    wanted = listed(declared, as_keys=True)
    if "twice" in fit.traits:
        remedy = (
            f"Divide the logits by {plan.keys['temperature']} once: the model or the worker may "
            "do so already."
        )
    elif side == "trainer":
        remedy = f"Make the trainer score with {wanted}."
    elif "default" in fit.traits:
        remedy = f"Send {wanted} in each request, or start vLLM with --generation-config vllm."
    elif fit.fitted.get("top_k") == _GENERATE_TOP_K:
        remedy = (
            f"transformers' generate applies top_k={_GENERATE_TOP_K} unless it is given another, and top_k=0 "
            f"turns that off. Check that {wanted} reaches the engine."
        )
    else:
        remedy = f"Check that {wanted} reaches the engine, or else set {listed(fit.fitted, as_keys=True)}."
    return {"have": f"have {listed(fit.fitted)}, where the settings say {listed(declared)}", "remedy": remedy}


def _looks(look: str) -> Detect:
    """No settings fit, and the errors have this look."""

    def detect(evidence: Evidence) -> Suspicion | None:
        if evidence.fit.look != look:
            return None
        plain = isinstance(evidence, ModelEvidence) and evidence.is_plainly_unfit
        if plain or look in PLAIN_LOOKS:
            return of_the_fit(evidence, Standing.EVIDENT)
        its_own = look == "tokenizer" or (look == "dtype" and evidence.everywhere and not evidence.steps)
        if its_own and evidence.beyond_rounding and not evidence.after_onset:
            return of_the_fit(evidence, Standing.LIKELY)
        return of_the_fit(evidence, Standing.POSSIBLE)  # see `suggestions`

    return detect


def _foreign_sets(evidence: Evidence) -> Suspicion | None:
    wrong = evidence.plan.outside_own_set and evidence.has_model and evidence.gross
    return Suspicion(Standing.EVIDENT) if wrong and not evidence.fit.differs else None


def _below_the_grammar(evidence: Evidence) -> Suspicion | None:
    return of_the_fit(evidence, Standing.EVIDENT) if "no_grammar" in evidence.fit.traits else None


NO_GRAMMAR = Cause(
    "filter",
    _below_the_grammar,
    summary="The {side}'s logprobs leave out the grammar that the tokens were drawn under.",
    remedy="Have the {side} score over the sampler's kept sets, as kept= does.",
)
RAW = Cause(
    "raw_logprobs",
    _fitted("raw_logprobs"),
    summary="The {side}'s logprobs are raw: they leave out the temperature and the filters.",
    remedy="{raw_logprobs}",  # it depends on the engine: see `mode_remedies`
    trainer_remedy=_SCORE,
)
UNFILTERED = Cause(
    "unfiltered",
    _fitted("unfiltered"),
    summary="The {side}'s logprobs have the temperature, but leave out the filters.",
    remedy="{unfiltered}",
    trainer_remedy=_SCORE,
)
FITS = (
    RAW,
    UNFILTERED,
    Cause("temperature", _fitted("temperature", _other_values), "The {side}'s logprobs {have}.", "{remedy}"),
    Cause("filter", _fitted("filter", _other_values), "The {side}'s logprobs {have}.", "{remedy}"),
    Cause(
        "min_p_order",
        _fitted("min_p_order", _order),
        summary="The {side}'s logprobs have min-p {here} top-k and top-p, not {there} them.",
        remedy="{remedy}",
    ),
    Cause(
        "top_p_first",
        _fitted("top_p_first", _order),
        summary="The {side}'s logprobs have top-p measured {here} top-k and min-p, not {there} them.",
        remedy="{remedy}",
    ),
    Cause("penalty", _fitted("penalty", _other_values), "The {side}'s logprobs {have}.", "{remedy}"),
)

OFFSET = Cause(
    "unexplained",
    _looks("offset"),
    summary=UNFIT + "They are off in one direction, by more than rounding gives.",
    remedy="Check for a constant or a length penalty added to them, and for a quantised engine.",
)
ISOLATED = Cause(
    "unexplained",
    _looks("isolated"),
    summary=UNFIT + "Only a few tokens are off, and the rest agree.",
    remedy="Look at the worst tokens: were they edited, encoded again, or forced by a stop or a tool?",
)
LIKE_WEIGHTS = Cause(
    "unexplained",
    _looks("weights"),
    summary=UNFIT + "The errors look like those of other weights.",
    remedy="Check that the {side} had the same checkpoint and adapters, unquantised and without dropout, and "
    "saw the same prompt.",
)
MISFITS = (
    Cause(
        "unexplained",
        _looks("zeros"),
        summary=UNFIT + "The wrong ones are exactly 0.",
        remedy="Write null for a logprob that is missing, and keep a token outside the kept set out "
        "of the loss.",
    ),
    Cause(
        "unexplained",
        _looks("likeliest"),
        summary=UNFIT + "They are those of the likeliest token, not of the sampled one.",
        remedy="Look the sampled token up by its id, rather than taking the first entry.",
    ),
    OFFSET,
    Cause(
        "unexplained",
        _looks("dtype"),
        summary=UNFIT + "The errors have the size and the shape of 16-bit rounding.",
        remedy="Check the dtype that the {side} really ran in, and whether autocast is on.",
    ),
    Cause(
        "unexplained",
        _looks("tokenizer"),
        summary=UNFIT + "The model finds the tokens themselves absurd, as it would another tokenizer's ids.",
        remedy="Check the model's name, and record the engine's own ids rather than encoding its text again.",
    ),
    ISOLATED,
    LIKE_WEIGHTS,
)

CAUSES = (
    Cause("none", _scores_the_draws, summary="The trainer scores the distribution that was drawn from."),
    Cause(
        "logit_scale",
        _may_lack_the_scale,
        experiment=_leave_out_the_scale,
        summary="The {side}'s logprobs leave out the scale or the soft cap that the model applies "
        "to its logits.",
        remedy="Apply it after the {side}'s output head, before {temperature}. A fused head must "
        "be given it.",
    ),
    NO_GRAMMAR,
    *FITS,
    *MISFITS,
    Cause(
        "unexplained",
        _foreign_sets,
        summary=UNFIT + "They do not fit the file's kept sets, some of which lack their own tokens.",
        remedy="Correct sampling_mask, or leave it out so that the sets are recomputed.",
    ),
)
