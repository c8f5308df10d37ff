"""The terms in which `trainers.py` describes a config.

Paths are dotted. Those of `keys` start at the sampling section or, after "/", at the root.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Key(NamedTuple):
    """A key that states one of our settings in the trainer's own terms."""

    name: str
    translate: Callable[[Any], Any]  # its value, even null, to ours. It may raise ValueError
    expected: str = "true or false"
    is_fallback: bool = False  # it counts only if no earlier key states the setting


@dataclass(frozen=True, kw_only=True)
class Route:
    """What a trainer does with one engine alone."""

    keys: Mapping[str, str | Key] = field(default_factory=dict)  # a later one overrides an earlier
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sends: tuple[str, ...] = ()  # beyond the trainer's `sends`
    served: bool = False  # it posts to vLLM's OpenAI routes, which fill what it omits from the checkpoint
    note: str = ""


@dataclass(frozen=True, eq=False)
class Trainer:
    """One layout of a config.

    Each of `signs` and `marks` is a test for keys: "a b.c !d" holds if there are a and b.c, and no d.
    """

    name: str
    sections: tuple[str, ...] = ()  # where a whole config holds its sampling section. The first found is read
    signs: tuple[str, ...] = ()  # what identifies a whole config, if the section's path doesn't
    marks: tuple[str, ...] = ()  # what identifies a config that has its settings at the top level
    prefix: str = ""  # of each setting's name, as in rollout_top_p
    keys: Mapping[str, str | Key] = field(default_factory=dict)  # further settings: a path, and our name
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sends: tuple[str, ...] | None = None  # all that it passes to every engine; None for whatever it is given
    routes: Mapping[str, Route] = field(default_factory=dict)  # by engine: "vllm", "sglang", "transformers"
    extras: str = ""  # a subsection that goes to the engine as it is
    extras_override: bool = True  # or else they only add to what the trainer sends
    assumes: str = ""  # the engine if no key names it, where the trainer might be using another
    for_assumed: tuple[str, ...] = ()  # subsections that are for that engine alone, and so name it
    unrelated: str = ""  # a pattern for the paths of sampling keys that are not the policy's rollouts'
    overrides: str = ""  # the same, for those that change some rollouts' settings. They are refused
    null_is_unset: bool = False  # null means the default, and does not turn a filter off
    unknown_keys: Literal["its own", "noted", "refused"] = "its own"
    fills: bool = False  # the checkpoint's generation_config.json fills what it omits
    endpoint: Literal["chat", "completions", "either"] | None = None  # for a request to an OpenAI route

    def route(self, engine: str) -> Route:
        """On transformers a trainer samples, with its own default for top-k, unless `routes` says more."""
        if engine == "transformers" and engine not in self.routes and self.sends is not None:
            defaults = {"do_sample": True, "top_k": self.defaults.get("top_k", 0)}
            return Route(sends=("do_sample",), defaults=defaults)
        return self.routes.get(engine, Route())

    @property
    def mode_key(self) -> str | None:
        """The path at which to set vLLM's logprobs_mode, if the trainer has one of its own."""
        keys = self.routes.get("vllm", Route()).keys
        return min((path for path in keys if path.endswith("logprobs_mode")), key=len, default=None)
