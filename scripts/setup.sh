#!/usr/bin/env bash
# Make .venv, with this checkout and one extra installed. Does nothing if that is done already.
# Usage: scripts/setup.sh [parity|test]     PYTHON names the interpreter for a new .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extra=${1:-test}
case $extra in
  parity) pins=() ;;
  test) pins=(triton==3.7.1 megatron-core==0.16.1 ruff==0.17.8 mypy==2.5.0 import-linter==2.18) ;;
  *) echo "setup.sh: the extra is '$extra'. It must be parity or test." >&2; exit 2 ;;
esac

# The stamp is written last, so an interrupted install is taken up again. "test" includes "parity".
wanted=$({ pwd -P; cat pyproject.toml scripts/setup.sh; } | cksum)
for installed in "$extra" test; do
  if [[ -x .venv/bin/python && $(cat ".venv/.setup-$installed" 2>/dev/null) == "$wanted" ]]; then
    exit 0
  fi
done

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "setup.sh: '$python' is not Python 3.10 or later. Set PYTHON to one that is." >&2
    exit 2
  fi
  "$python" -m venv .venv
fi
echo "Installing torch and the $extra extra into $PWD/.venv" >&2
.venv/bin/python -m pip install --quiet torch==2.13.0 >&2
.venv/bin/python -m pip install --quiet torch==2.13.0 ${pins[@]+"${pins[@]}"} --editable ".[$extra]" >&2
echo "$wanted" >".venv/.setup-$extra"
