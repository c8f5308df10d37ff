#!/usr/bin/env bash
# Run the tests. Arguments go to pytest, with paths from the repository's root: scripts/test.sh tests/unit -x
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh test
exec .venv/bin/python -m pytest "$@"
