#!/usr/bin/env bash
# Check and measure the Triton backend on one GPU, the most telling steps first. Nothing is installed or downloaded.
# Usage: scripts/gpu.sh [--rehearse] [FOLDER]     The logs and JSON go to FOLDER (default: build/gpu).
# --rehearse needs no GPU: it takes the same steps at tiny sizes, with the compiled kernels run on the CPU.
# PYTHON names an interpreter that has torch and Triton (default: python3).
# LIMIT is the time for the whole script, in seconds (default: 570).
# Exits with 1 if a step fails or a required one runs out of time, and with 2 if nothing can run.
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
limit=${LIMIT:-570} grace=5

refuse() { echo "gpu.sh: $*" >&2; exit 2; }

device=cuda
[[ ${1:-} == --rehearse ]] && device=cpu && shift
[[ $# -le 1 && ${1:-} != -* ]] || refuse "the arguments are '$*'. Give at most --rehearse, then a folder for the results."
[[ $limit =~ ^[1-9][0-9]*$ ]] || refuse "LIMIT is '$limit'. It must be a whole number of seconds."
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
if [[ $device == cuda ]]; then
  timeout -k $grace 60 "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else 3)'
  case $? in
    0) ;;
    3) refuse "torch in $python finds no GPU, and this script needs one. Without one, pass --rehearse." ;;
    124 | 137) refuse "torch did not find a GPU within 60 s. Check the driver, and run this again." ;;
    *) refuse "torch does not load in $python. Repair it, or set PYTHON to another interpreter." ;;
  esac
  run=("$python") dtypes=(bfloat16 float16 float32) tier=all
  size=(--rows 8192 --vocab-size 131072)
  head=(--head 16384 --rows 8192 16384 --vocab-size 131072 --hidden-size 4096 --repeats 5)
else
  export PYTHONPATH=$PYTHONPATH:$root/tests
  run=("$python" -m executor --run) dtypes=(bfloat16) tier=quick
  size=(--rows 2 --vocab-size 1024 --repeats 1 --allocators default)
  head=(--head 4 --rows 2 --vocab-size 1024 --hidden-size 16 --repeats 1 --allocators default)
fi

out=${1:-$root/build/gpu}
mkdir -p "$out" && out=$(cd "$out" && pwd) && [[ -w $out ]] || refuse "'${1:-$out}' is not a folder that can be written. Name another."
# An earlier run's must not pass for this one's.
rm -f "$out"/{summary.txt,{self-check,bench,head,tests,doctor}.log,{bench,graphs,head,sorts}.json}
cd "$root" || exit 2

status=0 running= required=true
# timeout puts a step in a process group of its own, which Ctrl-C doesn't reach.
trap '[[ -z $running ]] || kill -INT "$running"; wait; exit 130' INT TERM

note() { echo "$*" | tee -a "$out/summary.txt"; }

# step NAME LOG PERCENT ARGUMENTS...: it gets at most PERCENT of the limit, and never more than is left.
# An interrupt at that time lets pytest say what it has found so far.
step() {
  local name=$1 log=$out/$2.log seconds=$((limit * $3 / 100)) start=$SECONDS code
  local left=$((limit - grace - SECONDS))
  shift 3
  ((seconds <= left)) || seconds=$left
  if ((seconds < 1)); then
    note "$name: NOT RUN, for lack of time"
    $required && status=1
    return
  fi
  echo "== $name (at most $seconds s)" | tee -a "$log"
  timeout -s INT -k $grace "$seconds" "${run[@]}" "$@" > >(tee -ia "$log") 2>&1 &
  running=$!
  wait "$running"
  code=$? running=
  if ((code == 0)); then
    note "$name: passed in $((SECONDS - start)) s"
  elif ((SECONDS - start < seconds && code != 124)); then
    note "$name: FAILED with status $code" && status=1
  elif sed -n "/^== $name (/,\$p" "$log" | grep -Eq '^(FAILED|ERROR) |^[.sFE]*[FE][.sFE]*( +\[.*\])?$'; then
    note "$name: FAILED, and then stopped after $seconds s" && status=1
  else
    note "$name: STOPPED after $seconds s. Triton keeps what it compiled, so another run gets further"
    $required && status=1
  fi
}

step self-check self-check 30 scripts/self_check.py $device "${dtypes[@]}"

# Apart, so that a failed capture or a slow sort can't cost the other figures.
bench=(-m nemo_logprobs bench --device $device --backend triton --tp 1 --dtypes bfloat16 "${size[@]}")
ours=("${bench[@]}" --logits synthetic --settings top-p top-k both no-filter --shard-of 1 8)
step bench bench 25 "${ours[@]}" --contenders ours ours-unchecked ours-mixin clone --json "$out/bench.json"
step graphs bench 15 "${ours[@]}" --contenders ours-unchecked ours-graph --json "$out/graphs.json"
step head-check head 15 scripts/head_check.py $device
step head head 15 -m nemo_logprobs bench --device $device "${head[@]}" --json "$out/head.json"

tests=(-m pytest -q --tb=short -p no:cacheprovider --tier $tier)
# These have no GPU part, and need extras. If another file can't be imported, the rest still run.
tests+=(--ignore-glob='*/test_'{config,rollouts,remembered}'*.py' --continue-on-collection-errors)
if has xdist && (($(nproc) >= 8)); then tests+=(-n 4); fi
if has pytest && has hypothesis; then
  step capture-and-waits tests 15 "${tests[@]}" tests/unit/backends/test_cuda.py --tier all
  step cases tests 25 "${tests[@]}" tests/unit/backends/test_cases.py -m triton
else
  tests=()
  note "tests: NOT RUN, since $python lacks pytest or hypothesis. The doctor runs instead"
  step doctor doctor 40 -m nemo_logprobs doctor --device $device --backend triton
fi

required=false
step sorts bench 20 "${bench[@]}" --logits synthetic randn --settings top-p --json "$out/sorts.json" \
  --contenders ours ours-mixin ours-penalties clone compiled liger all-to-all all-gather
if ((${#tests[@]})) && [[ $device == cuda ]]; then # Without a GPU, scripts/test.sh runs these.
  tests+=(--ignore=tests/unit/backends/test_{cuda,cases}.py)
  step quick-tests tests 100 "${tests[@]}" -m gpu --tier quick
  step slow-tests tests 100 "${tests[@]}" -m gpu --tier slow
fi

echo "== summary (results in $out)"
cat "$out/summary.txt"
exit $status
