"""The constants of `state.py`, in the only form of global that a kernel may read.

Import them by name: Triton's cache notices a change to a global, but not to an attribute of a module.
"""

import triton.language as tl

from ... import sampling
from .. import state

IGNORE_INDEX = tl.constexpr(sampling.IGNORE_INDEX)
MIN_TEMPERATURE, MAX_TEMPERATURE = map(tl.constexpr, (sampling.MIN_TEMPERATURE, sampling.MAX_TEMPERATURE))
MASSLESS, ALL, NO_TARGET = map(tl.constexpr, (state.MASSLESS, state.ALL, state.NO_TARGET))
MAX_BINS, MAX_CANDIDATES = map(tl.constexpr, (state.MAX_BINS, state.MAX_CANDIDATES))
SCORED, IGNORED, BROKEN = map(tl.constexpr, (state.SCORED, state.IGNORED, state.BROKEN))
TOP, TARGET, BOUND, END = map(tl.constexpr, (state.TOP, state.TARGET, state.BOUND, state.END))
FIRST_ID, BOUND_TIES, CANDIDATES = map(tl.constexpr, (state.FIRST_ID, state.BOUND_TIES, state.CANDIDATES))
COUNT, MASS, MOMENT, TIES = map(tl.constexpr, (state.COUNT, state.MASS, state.MOMENT, state.TIES))
TIED_MASS, TIED_MOMENT = map(tl.constexpr, (state.TIED_MASS, state.TIED_MOMENT))
ALL_MASS, ALL_MOMENT, ABOVE_TARGET = map(tl.constexpr, (state.ALL_MASS, state.ALL_MOMENT, state.ABOVE_TARGET))
SEARCH_COLUMNS, STATE_COLUMNS = map(tl.constexpr, (state.SEARCH_COLUMNS, state.STATE_COLUMNS))
