#!/usr/bin/env bash
# Install the pinned packages of each named host into .venv-hosts/NAME, which goes in front of .venv on the
# path. Their dependencies are not resolved, as some need a GPU. Does nothing if that is done already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

for host in "$@"; do
  folder=.venv-hosts/$host
  requirements=tests/hosts/$host/requirements.txt
  wanted=$(cksum <"$requirements")
  [[ $(cat "$folder/.installed" 2>/dev/null) != "$wanted" ]] || continue
  echo "Installing $host into $PWD/$folder" >&2
  rm -rf "$folder"
  .venv/bin/uv pip install --quiet --python .venv --no-deps --target "$folder" --requirement "$requirements"
  echo "$wanted" >"$folder/.installed"
done
