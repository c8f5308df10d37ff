#!/usr/bin/env bash
# Run the tests. Arguments go to pytest, with paths from the repository's root: scripts/test.sh tests/unit -x
# With --vllm first, install vLLM V0 and V1 and run the tests that sample from them.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh test
unset PYTHONDONTWRITEBYTECODE  # or each process that the tests start would compile its imports again
if [[ ${1:-} == --vllm ]]; then
  tests/vllm/install.sh
  set -- tests/vllm "${@:2}"
fi
if (($#)); then
  exec .venv/bin/python -m pytest "$@"
fi
# Two workers, since most tests keep only one core busy.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/python -m pytest -n 2 --dist loadfile
