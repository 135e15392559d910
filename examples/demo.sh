#!/usr/bin/env bash
# Trains gpt.txtpb on two ranks and samples from it. `./dev demo` runs this with troupe and mpirun
# on the PATH.
#
#   demo.sh [TEXT_FILE]    The default text is Troupe's own source code.
set -euo pipefail
export LC_ALL=C

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
  echo "demo: $1" >&2
  exit 2
}

print_sources() {
  cd "$root"
  find actor base comm job launcher runtime \( -name '*.h' -o -name '*.cc' \) -print0 |
    sort -z | xargs -0 cat
}

# Counts as troupe does: by code point, leaving out a byte-order mark.
count_distinct_characters() {
  iconv -f UTF-8 -t UTF-32LE "$1" | od -An -v -w4 -tx4 |
    awk '!(NR == 1 && $1 == "0000feff") && !seen[$1]++ { count++ } END { print count + 0 }'
}

[[ $# -le 1 ]] || fail "usage: ./dev demo [TEXT_FILE]"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

if [[ $# -eq 1 ]]; then
  [[ -r $1 && ! -d $1 ]] || fail "$1 is not a file that can be read"
  gzip --decompress --stdout --force <"$1" >"$folder/input.txt" # Plain text passes through.
else
  (print_sources) >"$folder/input.txt"
fi
name=${1:-"Troupe's source code"}
characters=$(count_distinct_characters "$folder/input.txt") || fail "$name is not UTF-8 text"
[[ $characters -gt 0 ]] || fail "$name is empty"
sed -E "/name: \"characters\"/ s/shape: \[[0-9]+/shape: [$characters/" \
  "$root/examples/gpt.txtpb" >"$folder/gpt.txtpb"
bytes=$(wc -c <"$folder/input.txt")
echo "Training a GPT on $name: $bytes bytes, $characters distinct characters."

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# One host needs only shared memory, and probing for networks is slow.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^tcp
# By default mpirun binds each of two ranks to one core. Unbound, each takes half of the cores.
on_two_ranks() { mpirun -n 2 --oversubscribe --bind-to none troupe "$@"; }
on_two_ranks run "$folder/gpt.txtpb" --save="$folder/weights.safetensors"
printf '\nA sample from the trained model:\n'
on_two_ranks generate "$folder/gpt.txtpb" --load="$folder/weights.safetensors" --top_k=20
