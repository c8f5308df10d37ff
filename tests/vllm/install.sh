#!/usr/bin/env bash
# Install vLLM's official wheels, V0 and V1, each in its own environment under .venv-vllm, to run on a CPU.
# Does nothing if that is done already. It takes pip and uv from .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

for kind in v0 v1; do
  env=.venv-vllm/$kind
  wanted=$({ pwd -P; cat tests/vllm/{install.sh,*-$kind.txt}; } | cksum)
  [[ $(cat "$env/.installed" 2>/dev/null) != "$wanted" ]] || continue
  echo "Installing vLLM $kind into $PWD/$env" >&2
  .venv/bin/python -m venv --clear --without-pip "$env"
  # pip, so that torch is the same build as in .venv.
  .venv/bin/python -m pip --python "$env" install --quiet --no-compile torch==2.13.0
  uv=(.venv/bin/uv pip install --quiet --python "$env")
  "${uv[@]}" --no-deps --requirement "tests/vllm/wheels-$kind.txt"
  "${uv[@]}" --requirement "tests/vllm/requirements-$kind.txt"
  echo "$wanted" >"$env/.installed"
done
