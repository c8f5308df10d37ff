#!/usr/bin/env bash
# Install the pinned packages of each named host into .venv-hosts/NAME, which goes in front of .venv on the
# path. Their dependencies are not resolved, as some need a GPU. Does nothing if that is done already.
#
# NAME-VARIANT goes in front of NAME in turn, with tests/hosts/NAME/requirements-VARIANT.txt. NAME-latest
# needs no such file: it is the host's latest release, installed anew each time.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

install() {
  echo "Installing $name into $PWD/$folder" >&2
  rm -rf "$folder"
  .venv/bin/uv pip install --quiet --python .venv --no-deps --target "$folder" "$@"
}

for name in "$@"; do
  folder=.venv-hosts/$name
  host=${name%%-*}
  if [[ $name == "$host-latest" ]]; then
    install --refresh-package "$host" "$host"
    continue
  fi
  requirements=tests/hosts/$host/requirements${name#"$host"}.txt
  wanted=$(cksum <"$requirements")
  [[ $(cat "$folder/.installed" 2>/dev/null) != "$wanted" ]] || continue
  install --requirement "$requirements"
  echo "$wanted" >"$folder/.installed"
done
