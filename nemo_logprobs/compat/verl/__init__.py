"""For verl's `actor_rollout_ref.model.external_lib`. Importing it adapts verl. See docs/trainers.md."""

from .workers import install as _install

__all__: list[str] = []

_install()
