"""Checks a backend against `reference.py` on the hardware at hand. Private, and needs only torch.

for case in CASES:
    check_case(case, backend="triton", device="cuda", dtype=torch.bfloat16, group=group)
"""

from .cases import CASES as CASES
from .cases import Case as Case
from .cases import large_cases as large_cases
from .compare import Mismatch as Mismatch
from .run import CALLS as CALLS
from .run import DTYPES as DTYPES
from .run import check_case as check_case
from .shards import SHARDINGS as SHARDINGS

__all__: list[str] = []
