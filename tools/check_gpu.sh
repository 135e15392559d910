#!/usr/bin/env bash
# Trains two examples for a few steps on the CPU and in each way on GPUs, and compares the losses.
# Run it from the unpacked `./dev dist` tarball. It needs mpirun, and one GPU is enough.
#
#   tools/check_gpu.sh [STEPS]
set -euo pipefail
export LC_ALL=C

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
steps=${1:-20}
tolerance=0.001
bf16_tolerance=0.03
time_limit=300

if [[ ! -x $root/bin/troupe ]]; then
  echo "check_gpu: $root has no bin/troupe; run this from the tarball that ./dev dist makes" >&2
  exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Made-up data: numbers as text, and 256 images whose pixels are those numbers compressed.
seq 100000 >"$work/input.txt"
gzip -n <"$work/input.txt" >"$work/pixels"
tr -d '\n' <"$work/input.txt" | tr 0-9 '\000-\011' >"$work/labels"
for part in train t10k; do
  {
    printf '\0\0\10\3\0\0\1\0\0\0\0\34\0\0\0\34'
    head -c $((256 * 28 * 28)) "$work/pixels"
  } | gzip >"$work/$part-images-idx3-ubyte.gz"
  {
    printf '\0\0\10\1\0\0\1\0'
    head -c 256 "$work/labels"
  } | gzip >"$work/$part-labels-idx1-ubyte.gz"
done

# Hosts with a GPU are often containers that run as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# train NAME COMMAND...: leaves each step's loss on a line of $work/NAME.losses.
train() {
  local name=$1
  shift
  if ! timeout --kill-after=10 "$time_limit" "$@" --steps="$steps" --data_dir="$work" \
    --metrics="$work/$name.jsonl" >"$work/$name.log" 2>&1; then
    echo "FAIL $name: it failed, or ran for more than $time_limit s: $*"
    tail -n 20 "$work/$name.log"
    return 1
  fi
  sed -n 's/.*"loss": *\([^,}]*\).*/\1/p' "$work/$name.jsonl" >"$work/$name.losses"
}

# compare NAME REFERENCE TOLERANCE
compare() {
  paste "$work/$1.losses" "$work/$2.losses" |
    awk -v name="$1" -v reference="$2" -v tolerance="$3" -v steps="$steps" '
      NF != 2 || $1 !~ /^[0-9]/ || $2 !~ /^[0-9]/ { broken = 1 }
      { gap = $1 > $2 ? $1 - $2 : $2 - $1; if (gap > largest) largest = gap }
      END {
        if (broken || NR != steps) {
          printf "FAIL %s: expected %d finite losses from it and from %s\n", name, steps, reference
          exit 1
        }
        failed = largest > tolerance
        printf "%s %s: losses differ from %s by at most %g\n", failed ? "FAIL" : "ok  ", name,
          reference, largest
        exit failed
      }'
}

passed=0
failed=0

# check NAME REFERENCE TOLERANCE COMMAND...
check() {
  if train "$1" "${@:4}" && compare "$1" "$2" "$3"; then
    passed=$((passed + 1))
  else
    failed=$((failed + 1))
  fi
}

for job in gpt convolutional; do
  run=("$root/bin/troupe" run "$root/examples/$job.txtpb")
  train "$job-cpu" "${run[@]}" --device=cpu
  run+=(--device=cuda)
  check "$job-cuda" "$job-cpu" "$tolerance" "${run[@]}"
  check "$job-cuda-again" "$job-cuda" 0 "${run[@]}"
  check "$job-cuda-threads" "$job-cpu" "$tolerance" "${run[@]}" --ranks=2
  check "$job-cuda-mpirun" "$job-cpu" "$tolerance" mpirun -n 2 --oversubscribe "${run[@]}"
  check "$job-cuda-unfused" "$job-cuda" "$tolerance" "${run[@]}" --one_op_per_actor

  sed 's/^train {/& precision: BF16/' "$root/examples/$job.txtpb" >"$work/$job-bf16.txtpb"
  run=("$root/bin/troupe" run "$work/$job-bf16.txtpb" --device=cuda)
  check "$job-bf16" "$job-cpu" "$bf16_tolerance" "${run[@]}"
  check "$job-bf16-again" "$job-bf16" 0 "${run[@]}"
done

echo "$passed passed, $failed failed"
((failed == 0))
