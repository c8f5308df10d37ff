#!/usr/bin/env bash
# Run the quick tests. Other arguments go to pytest, with paths from the repository's root.
# Usage: scripts/test.sh [--all | --slow | --old-triton | --new-triton | --vllm | --host NAME] [pytest arguments]
#   --all          the slow tests too
#   --slow         the slow tests alone
#   --old-triton   install the oldest Triton that we support, and run some of the kernels' tests on it
#   --new-triton   the same for the newest, with fewer of them
#   --vllm         install vLLM V0 and V1, and run the tests that sample from them
#   --host NAME    install another project, one of those in tests/hosts, and run the tests that use it.
#                  NAME-VARIANT, such as trl-oldest, adds that variant's packages and runs the tests marked for it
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
  --old-triton | --new-triton)
    [[ $1 == --old-triton ]] && version=3.6.0 || version=3.9.0
    folder=$PWD/.venv-triton/$version
    if [[ ! -d $folder ]]; then
      echo "Installing Triton $version into $folder" >&2
      .venv/bin/python -m pip install --quiet --no-deps --upgrade --target "$folder.partial" "triton==$version"
      mv "$folder.partial" "$folder"
    fi
    export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
    .venv/bin/python -c "import triton; assert triton.__version__ == '$version', triton.__file__"
    if [[ $1 == --new-triton ]]; then
      exec .venv/bin/python -m pytest -m triton --tier=quick -k 'bfloat16 or head' tests/unit/backends/test_cases.py \
        tests/distributed/ops/test_head_sampling.py "${@:2}"
    fi
    .venv/bin/python -m pytest -m triton tests/unit/backends/test_cases.py -k 'bfloat16]' "${@:2}"
    exec .venv/bin/python -m pytest -m triton --tier=quick tests/unit/{ops/test_edits,policy/test_mixin}.py \
      tests/distributed/ops/test_{replay,head}.py "${@:2}"
    ;;
  --vllm)
    tests/vllm/install.sh
    exec .venv/bin/python -m pytest tests/vllm "${@:2}"
    ;;
  --host)
    name=${2:?Name one of the folders in tests/hosts}
    host=${name%%-*}
    tests/hosts/install.sh "$host"
    export PYTHONPATH=$PWD/.venv-hosts/$host:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}
    selection=("tests/hosts/$host")
    if [[ $name != "$host" ]]; then
      variant=${name#*-}
      tests/hosts/install.sh "$name"
      PYTHONPATH=$PWD/.venv-hosts/$name:$PYTHONPATH
      [[ $variant == latest ]] || selection+=(-m "$variant")
      [[ $variant != vllm ]] || tests/vllm/install.sh
    fi
    exec .venv/bin/python -m pytest "${selection[@]}" "${@:3}"
    ;;
esac
if (($#)); then
  exec .venv/bin/python -m pytest --tier="$tier" "$@"
fi
# Two workers, since most tests keep only one core busy.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/python -m pytest --tier="$tier" -n 2 --dist loadfile
