#!/usr/bin/env bash
# Run each host's tests on its latest release, in place of the pinned one. Its other packages stay pinned.
# Usage: scripts/latest_hosts.sh [trl] [verl] [sglang]
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

(($#)) || set -- trl verl sglang
status=0
results=()
for host in "$@"; do
  result=passed
  if ! scripts/test.sh --host "$host-latest"; then
    result=FAILED
    status=1
  fi
  release=$(basename ".venv-hosts/$host-latest/$host"-*.dist-info .dist-info)
  results+=("$release: $result")
done
printf '%s\n' "${results[@]}"
exit $status
