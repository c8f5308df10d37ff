#!/usr/bin/env bash
# Run the GPU tests, then the benchmark, in under 8 minutes. Nothing is installed or downloaded.
# Usage: scripts/gpu.sh [FOLDER]     The logs and JSON go to FOLDER (default: build/gpu).
# PYTHON names an interpreter that has torch and Triton (default: python3).
# Exits with 1 if a step fails or runs out of time, and with 2 if nothing can run.
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# In seconds. With the grace that each step gets to stop, they come to 475.
probe_limit=30 test_limit=250 bench_limit=120 sort_limit=55 grace=5

refuse() { echo "gpu.sh: $*" >&2; exit 2; }

[[ $# -le 1 && ${1:-} != -* ]] || refuse "the arguments are '$*'. Give at most one: a folder for the results."
python=$(command -v "${PYTHON:-python3}") || refuse "there is no '${PYTHON:-python3}'. Set PYTHON to an interpreter."
[[ $python == /* ]] || python=$PWD/$python
command -v timeout >/dev/null || refuse "there is no 'timeout' command. Install coreutils."

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
unset TRITON_INTERPRET

has() { "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"; }

for module in torch triton; do
  has $module || refuse "$python has no $module. Set PYTHON to an interpreter that has torch and Triton."
done
timeout -k $grace $probe_limit "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else 3)'
case $? in
  0) ;;
  3) refuse "torch in $python finds no GPU, and this script needs one. Without one, run scripts/test.sh." ;;
  124 | 137) refuse "torch did not find a GPU within $probe_limit s. Check the driver, and run this again." ;;
  *) refuse "torch does not load in $python. Repair it, or set PYTHON to another interpreter." ;;
esac

out=${1:-$root/build/gpu}
mkdir -p "$out" && out=$(cd "$out" && pwd) && [[ -w $out ]] || refuse "'${1:-$out}' is not a folder that can be written. Name another."
rm -f "$out"/{tests.log,doctor.log,bench.log,bench.json,sorts.log,sorts.json}  # An earlier run's must not pass for this one's.
cd "$root" || exit 2

summary=() status=0 running=
# timeout puts a step in a process group of its own, which Ctrl-C doesn't reach.
trap '[[ -z $running ]] || kill -INT "$running"; wait; exit 130' INT TERM

# step NAME SECONDS ARGUMENTS...: an interrupt at the limit lets pytest say what it has found so far.
step() {
  local name=$1 limit=$2 start=$SECONDS code outcome
  shift 2
  echo "== $name (at most $limit s)"
  timeout -s INT -k $grace "$limit" "$python" "$@" > >(tee -i "$out/$name.log") 2>&1 &
  running=$!
  wait "$running"
  code=$? running=
  if ((code == 0)); then
    outcome="passed in $((SECONDS - start)) s"
  elif ((SECONDS - start >= limit || code == 124)); then
    outcome="STOPPED at its limit of $limit s. Triton keeps what it compiled, so another run gets further"
  else
    outcome="FAILED with status $code"
  fi
  ((code == 0)) || status=1
  summary+=("$name: $outcome")
}

if has pytest && has hypothesis; then
  # The tests of configs and rollouts have no GPU part, and need extras.
  tests=(-m gpu -q --tb=short -p no:cacheprovider --ignore-glob='*/test_config*.py' --ignore-glob='*/test_rollouts*.py')
  # Each worker compiles kernels, and starts four ranks of its own.
  if has xdist && (($(nproc) >= 8)); then tests+=(-n 4); fi
  step tests $test_limit -m pytest "${tests[@]}"
else
  summary+=("tests: NOT RUN, since $python lacks pytest or hypothesis. The doctor ran instead")
  echo "${summary[0]}."
  step doctor $test_limit -m nemo_logprobs doctor --device cuda
fi

# The slow sorts have a step of their own, so that its limit can't cost the other figures.
bench=(-m nemo_logprobs bench --device cuda --rows 8192 --vocab-size 131072 --dtypes bfloat16)
step bench $bench_limit "${bench[@]}" --logits synthetic randn --settings top-p both top-k \
  --contenders ours clone compiled liger --json "$out/bench.json"
step sorts $sort_limit "${bench[@]}" --logits synthetic --settings top-p \
  --contenders ours clone all-to-all all-gather --json "$out/sorts.json"

echo "== summary (results in $out)"
printf '%s\n' "${summary[@]}"
exit $status
