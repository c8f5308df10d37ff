#!/usr/bin/env bash
# Run the quick tests. Other arguments go to pytest, with paths from the repository's root.
# Usage: scripts/test.sh [--all | --slow | --vllm] [pytest arguments]
#   --all    the slow tests too
#   --slow   the slow tests alone
#   --vllm   install vLLM V0 and V1, and run the tests that sample from them
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh test
unset PYTHONDONTWRITEBYTECODE  # or each process that the tests start would compile its imports again
tier=quick
case ${1:-} in
  --all | --slow)
    tier=${1#--}
    shift
    ;;
  --vllm)
    tests/vllm/install.sh
    exec .venv/bin/python -m pytest tests/vllm "${@:2}"
    ;;
esac
if (($#)); then
  exec .venv/bin/python -m pytest --tier="$tier" "$@"
fi
# Two workers, since most tests keep only one core busy.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/python -m pytest --tier="$tier" -n 2 --dist loadfile
