#!/usr/bin/env bash
# Run the tests. Arguments go to pytest, with paths from the repository's root: scripts/test.sh tests/unit -x
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh test
if (($#)); then
  exec .venv/bin/python -m pytest "$@"
fi
# Two workers, since most tests keep only one core busy.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/python -m pytest -n 2 --dist loadfile
