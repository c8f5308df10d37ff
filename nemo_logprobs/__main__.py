"""`python -m nemo_logprobs`, which is also how torchrun starts the command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
