"""The table of causes. Each entry holds a cause's test, its experiment and its words."""

from . import patterns, settings, staged, suggestions, totals
from .cause import Cause

CAUSES: tuple[Cause, ...] = (
    *patterns.CAUSES,  # plain from the numbers
    *settings.CAUSES,  # other sampling settings fit
    *staged.CAUSES,  # scoring again under the fault reproduces the logprobs
    *suggestions.CAUSES,  # the errors only have the fault's shape
    *totals.CAUSES,  # seen over all the rows, and in no sample of them
)
"""In order of precedence. The first that is evident or confirmed ends the search."""

FITTED = (patterns.SHIFTED, *settings.FITS, *settings.MISFITS)
"""The entries that put a fit of the sampling settings into words."""
