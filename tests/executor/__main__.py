"""Runs Python under the executor, along with any ranks that it starts. With tests/ on PYTHONPATH:

python -m executor [--run | --stub] [--reverse] -m nemo_logprobs doctor --device cpu --backend triton
python -m executor script.py
"""

import os
import sys

from . import MODES, enable

arguments, flags = sys.argv[1:], []
while arguments and arguments[0] in ("--reverse", *(f"--{mode}" for mode in MODES)):
    flags.append(arguments.pop(0).removeprefix("--"))
modes = [flag for flag in flags if flag in MODES]
if not arguments or len(modes) > 1:
    sys.exit(__doc__)
enable(*modes, reverse="reverse" in flags)
os.execv(sys.executable, [sys.executable, *arguments])
