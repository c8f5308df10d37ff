"""Tells the user once, and not at every step, that a model takes a costlier path."""

import warnings
import weakref

from torch import nn

_NOTIFIED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def warn_once(module: nn.Module, message: str, stacklevel: int) -> None:
    """A module gets one warning in its life. `stacklevel` is what the caller would give `warnings.warn`."""
    if module not in _NOTIFIED:
        _NOTIFIED.add(module)
        warnings.warn(message, stacklevel=stacklevel + 1)
