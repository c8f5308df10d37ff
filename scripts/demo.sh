#!/usr/bin/env bash
# Check our logprobs against a recording of vLLM V0, with the vocabulary sharded over two ranks.
# Arguments go to `nemo-logprobs parity`, as in: scripts/demo.sh --tp 3 --json report.json
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

"$root/scripts/setup.sh" parity
exec "$root/.venv/bin/python" -m nemo_logprobs parity "$root/nemo_logprobs/data/v0_float32.jsonl" --tp 2 "$@"
