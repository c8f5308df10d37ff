"""With TRITON_INTERPRET=1 the kernels run in Python, where a debugger can step through them."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import torch, triton
from nemo_logprobs.conformance import CASES, check_case

assert triton.knobs.runtime.interpret
(case,) = (case for case in CASES if case.name == "ties-k-cut-p-cut")
# Unchecked, so that the torch backend cannot stand in.
check_case(case, backend="triton", dtype=torch.bfloat16, check=False)
"""


@pytest.mark.slow
def test_a_case_passes_in_tritons_interpreter():
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
