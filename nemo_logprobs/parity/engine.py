"""What a rollout's logprobs mean, according to `load_sampling`."""

from __future__ import annotations

from ..policy import SamplingConfig, load_sampling
from ..policy.engines import V0_IS_GONE, V1_IS_DEFAULT
from ..policy.values import parse
from ..rollouts.record import Rollout


def read_engine(rollout: Rollout) -> tuple[SamplingConfig, list[str]]:
    """The rollout's settings, and what the user should know about them. The environment has no say.

    Raises:
        ValueError: Why the rollout cannot be compared.
    """
    kind, version, mode = rollout.engine_kind, rollout.engine_version, rollout.logprobs_mode
    if mode in ("raw_logits", "processed_logits"):
        raise ValueError(f"{mode} are not logprobs")

    def load(kind: str, version: str | None, mode: str | None) -> SamplingConfig:
        return load_sampling(
            {"sampling_params": rollout.sampling_params, "eos_token_id": rollout.eos_token_id},
            engine_kind=kind,
            engine_version=version,
            logprobs_mode=mode,
            dtype=rollout.dtype,
            model=rollout.model,
        )

    note = None
    if version is not None:
        release = parse("engine_version", version, "engine_version").value
        implied = "v0" if release < V1_IS_DEFAULT else "v1" if release >= V0_IS_GONE else None
        kind = kind or implied
        if (kind, implied) == ("v0", "v1"):  # as when --engine-kind puts a question to a V1 recording
            version, note = (
                None,
                f"vLLM {version} has no V0, but the rollouts are compared as V0's, as asked.",
            )
    if kind is not None:
        config = load(kind, version, mode)
        if kind == "v1" and mode is None and _matters(config):
            note = f"No logprobs_mode is stated, so V1's default is assumed: {config.logprobs_mode}."
    else:
        config = load("v1", version if mode else None, mode or "processed_logprobs")
        if mode and config.logprobs_mode != mode:  # V1 did not have that mode yet
            config = load("v0", version, mode)
        elif _matters(config) and (mode is None or config.reported.min_p):
            note = (
                "The engine is not stated, so logprobs are taken to be processed, with min-p first. "
                "If they are not, pass --engine-kind or --logprobs-mode."
            )
    return config, [*([note] if note else []), *config.notes]


def _matters(config: SamplingConfig) -> bool:
    """Whether raw and processed logprobs differ."""
    drawn = config.drawn
    return bool(config.edits or drawn.temperature not in (0, 1) or drawn.top_k or drawn.top_p or drawn.min_p)
