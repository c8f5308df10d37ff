"""A finding in words: what a side's logprobs are, and what to do about it."""

from __future__ import annotations

from ..diagnosis.diagnose import Finding
from ..inputs.plan import NEUTRAL, CheckPlan

# These depend on the engine, and come from `CheckPlan.mode_remedies`.
_RAW, _UNFILTERED, _RESTATE = "{raw_logprobs}", "{unfiltered}", "{processed}"
_SCORE = "Make the trainer apply the sampler's {active}, as token_logprobs does."

_CAUSES = {
    # What the logprobs are, the remedy for a sampler, and the remedy for a trainer.
    "raw_logprobs": ("are raw: they leave out the temperature and the filters", _RAW, _SCORE),
    "unfiltered": ("have the temperature, but leave out the filters", _UNFILTERED, _SCORE),
    "min_p_order": (
        "have min-p {here} top-k and top-p, not {there} them",
        "vLLM V0 and transformers apply {min_p} last, and V1 first. Give the right one as engine_kind.",
        "Apply {min_p} where the engine does: Sampling(min_p_last={flag}).",
    ),
    "top_p_first": (
        "have top-p measured {here} top-k and min-p, not {there} them",
        "SGLang measures {top_p} on the whole row, and vLLM on what the other filters leave. Give the right "
        "one as engine_kind.",
        "Measure {top_p} where the engine does: Sampling(top_p_first={flag}).",
    ),
    "shifted": (
        "are one token {when}",
        "Store with each token the logprob of that token itself.",
        "Score token t with the logits at t - 1, and store the result at t.",
    ),
}

_FAULTS = {
    # By a cause, or by the experiment that found it: what the logprobs are, and the remedy.
    "weights": (
        "look like those of other weights",
        "Check that the {side} had this checkpoint and its adapters, in the stated dtype, with no "
        "quantisation or TF32. To try another checkpoint, pass --also-model.",
    ),
    "adapters": (
        "are the base model's, without the adapters",
        "Load the adapters in the {side}, or merge them into the weights that it is sent.",
    ),
    "checkpoint": (
        "are another checkpoint's",
        "Check that each update of the weights reaches the {side} before it runs. If these rollouts are from "
        "that checkpoint's step, pass it as --model.",
    ),
    "prompt": (
        "look like those after another prompt",
        "Compare the {side}'s ids with prompt_token_ids: the BOS, the chat template, padding and truncation.",
    ),
    "bos_added": (
        "follow a prompt with one more BOS token",
        "Give the {side} the prompt's ids, or encode its text with add_special_tokens=False.",
    ),
    "bos_dropped": (
        "follow a prompt that lacks its first token",
        "Give the {side} all of prompt_token_ids. If that token is a second BOS, remove it on both sides.",
    ),
    "padding": (
        "follow a prompt whose left padding is attended to",
        "Give the {side} the attention mask and position ids that skip the padding, or strip it.",
    ),
    "context": (
        "agree in some rollouts and are far off in others, as when one sees another's tokens",
        "Check how the {side} packs and pads sequences, its prefix cache, and whether those rollouts were "
        "scored with older weights.",
    ),
    "packed": (
        "see the rollouts that are packed before them",
        "Give the {side}'s attention each sequence's bounds (cu_seqlens), and restart position_ids at each.",
    ),
    "leak": (
        "see the rollouts that are packed before them, though the positions restart",
        "Give the {side}'s attention each sequence's bounds (cu_seqlens): position_ids are not enough.",
    ),
    "positions": (
        "have positions that do not restart in a pack",
        "Restart the {side}'s position_ids at each packed sequence.",
    ),
    "position": (
        "agree up to a point, and not after it",
        "Check what changes there for the {side}: a sliding window, RoPE scaling, a quantised cache, a chunk "
        "of the prefill, new weights, or a chat template that rewrites earlier turns.",
    ),
    "retokenized": (
        "slide out of step in mid-rollout, as when the text is encoded again into other tokens",
        "Keep the sampler's own token ids from end to end. Never decode them and encode the text again.",
    ),
    "routing": (
        "are far off at a few tokens, as when a router chooses other experts",
        "Replay the sampler's choice of experts in the trainer, and run both routers in float32.",
    ),
    "logit_scale": (
        "leave out the scale or the soft cap that the model applies to its logits",
        "Apply it after the {side}'s output head, before {temperature}. A fused head must be given it.",
    ),
    "zeroed": (
        "are exactly 0 at the ends of completions or turns",
        "Check the {side}'s mask for a shift of one. A token that was not sampled needs a loss_mask of 0.",
    ),
}

REMARKS = {
    "both": "The two sides agree with each other, so the check may have the wrong model or prompt.",
    "between": "That shows against the other side, which is nearer to the model.",
    "twice": "That is the temperature applied twice.",
    "untempered": "That is, the temperature is not applied.",
    "default": "That is the checkpoint's default, from its generation_config.json.",
    "labels": "Each token is scored with a neighbouring position's logits.",
    "processed": "They describe the draws, though the engine is stated to leave that out.",
    "either_order": "In 16 bits, a misplaced min-p and a misplaced top-p both fit: check the order of both, "
    "or record in float32.",
    "coarser": "What is left over is the size of bfloat16's rounding.",
    "perhaps_raw": "They may lack the temperature as well: only the model can tell.",
    "colder": "The trainer's is the lower, as when it is applied twice.",
    "hotter": "The trainer's is the higher, as when it is left out.",
}

_SUSPICIONS = {
    "dtype": (
        "The errors have the size and the shape of 16-bit rounding.",
        "Check the dtype that the {side} really ran in, and whether autocast is on.",
    ),
    "small": (
        "The errors are small: those of slightly different weights, or of a coarser dtype.",
        "Check that both sides had the same checkpoint and adapters, and ran in float32 without TF32.",
    ),
    "some": (
        "Some rollouts are far off, and the rest agree.",
        "Look at those lines: were they packed, padded, truncated, or drawn with older weights?",
    ),
    "ends": (
        "They are off at the ends of turns, and agree elsewhere.",
        "Check that loss_mask is 0 for each token that was not sampled, such as a template's or an EOS.",
    ),
    "differs": (
        "They differ from the other side's by more than rounding gives, and are the further from the model.",
        "Record more rollouts, or some in float32, so that the cause can be told from rounding.",
    ),
    "weights": (
        "The errors look like those of other weights.",
        "Check that the {side} had the same checkpoint and adapters, unquantised, and saw the same prompt.",
    ),
    "tokenizer": (
        "The model finds the tokens themselves absurd, as it would another tokenizer's ids.",
        "Check the model's name, and record the engine's own ids rather than encoding its text again.",
    ),
    "isolated": (
        "Only a few tokens are off, and the rest agree.",
        "Look at the worst tokens: were they edited, encoded again, or forced by a stop or a tool?",
    ),
    "positive": (
        "Many are above 0, as no logprob is.",
        "Record logprobs: not logits, probabilities, or the cross-entropy, which is their negative.",
    ),
    "zeros": (
        "The wrong ones are exactly 0.",
        "Write null for a logprob that is missing, and keep a token outside the kept set out of the loss.",
    ),
    "likeliest": (
        "They are those of the likeliest token, not of the sampled one.",
        "Look the sampled token up by its id, rather than taking the first entry.",
    ),
    "offset": (
        "They are off in one direction, by more than rounding gives.",
        "Check for a constant or a length penalty added to them, and for a quantised engine.",
    ),
    "strays": (
        "They do not fit the file's kept sets, some of which lack their own tokens.",
        "Correct sampling_mask, or leave it out so that the sets are recomputed.",
    ),
    "masked": (
        "A sampled token is one that the stated edits forbid.",
        "Check that bad_words, allowed_token_ids and min_tokens reached the engine.",
    ),
    "colder_draws": (
        "The tokens are likelier than draws from the stated distribution would be.",
        "Check that {temperature} and the filters reached the engine, and that samples were not selected.",
    ),
    "hotter_draws": (
        "The tokens are rarer than draws from the stated distribution would be.",
        "Check that {temperature} reached the engine, and that this model wrote the tokens.",
    ),
    "impossible_draws": (
        "Many tokens are ones that the stated filters would drop.",
        "Check that the engine had these settings: {active}.",
    ),
}


def advise(plan: CheckPlan, side: str, finding: Finding) -> tuple[str, str | None]:
    """The summary and the remedy."""
    cause, remarks, keys = finding.cause, finding.remarks, plan.keys | plan.mode_remedies | {"side": side}
    keys["active"] = _joined([keys[name] for name in NEUTRAL if name in plan.active] or ["settings"])
    if cause == "none":
        return "No fault was found.", None
    if cause == "unexplained":
        summary, remedy = next(_SUSPICIONS[name] for name in remarks if name in _SUSPICIONS)
        if not remarks[-1].endswith("_draws"):
            summary = f"No sampling setting explains the {side}'s logprobs. {summary}"
    elif cause in _FAULTS:
        what, remedy = _FAULTS[next((name for name in remarks if name in _FAULTS), cause)]
        summary = f"The {side}'s logprobs {what}."
    elif "recomputes" in remarks:
        summary = f"The {side}'s logprobs have the stated filters, but the file's kept sets have others."
        remedy = "Check that the engine had the stated {active}, or score with its sets, as kept= does."
    elif cause in _CAUSES:
        first = "min_p_first" in remarks or (cause == "top_p_first" and "top_p_last" not in remarks)
        keys |= {"here": "before" if first else "after", "there": "after" if first else "before"}
        keys |= {"flag": str("min_p_first" in remarks or "top_p_last" in remarks)}
        keys |= {"when": "late" if finding.fitted.get("shift", 0) > 0 else "early"}
        what, *remedies = _CAUSES[cause]
        summary, remedy = f"The {side}'s logprobs {what}.".format(**keys), remedies[side == "trainer"]
    else:
        summary, remedy = _other_settings(side, finding)
    summary = " ".join([summary, *(REMARKS[name] for name in remarks if name in REMARKS)])
    if "no_model" in remarks:
        remedy += " To be sure which side is at fault, and to fit the numbers, check with the model."
    return summary, remedy.format(**keys)


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _other_settings(side: str, finding: Finding) -> tuple[str, str]:
    """The remedy has placeholders such as {top_p}, which `advise` fills with the user's config keys."""
    if "no_model" in finding.remarks:
        return f"The trainer's logprobs seem to have another {finding.cause} than the sampler's.", _SCORE
    if not finding.fitted and "processed" in finding.remarks:
        return f"The {side}'s logprobs include the edits.", _RESTATE
    if not finding.fitted:
        edits = "logit_bias, allowed_token_ids, bad_words or min_tokens"
        return f"The {side}'s logprobs leave out the stated edits.", f"Check that the {side} applies {edits}."

    def listed(values: dict, key: str = "{}") -> str:
        off = {name for name, x in values.items() if name != "temperature" and x == NEUTRAL[name]}
        return _joined([f"{key.format(n)} {'off' if n in off else f'{x:g}'}" for n, x in values.items()])

    declared = {name: finding.declared[name] for name in finding.fitted}
    summary = f"The {side}'s logprobs have {listed(dict(finding.fitted))}"
    if "processed" in finding.remarks:
        return f"{summary}.", _RESTATE
    summary, wanted = f"{summary}, where the settings say {listed(declared)}.", listed(declared, "{{{}}} =")
    if "twice" in finding.remarks:
        return summary, "Divide the logits by {temperature} once: the model or the worker may do so already."
    if side == "trainer":
        return summary, f"Make the trainer score with {wanted}."
    actual = listed(dict(finding.fitted), "{{{}}} =")
    if "default" in finding.remarks:
        return summary, f"Send {wanted} in each request, or start vLLM with --generation-config vllm."
    return summary, f"Check that {wanted} reaches the engine, or else set {actual}."
