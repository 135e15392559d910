#!/usr/bin/env bash
# Usage: precompile_headers.sh plain|asan
# Installs third_party/precompiled/ into the environment, and precompiles it for the plain build or
# for AddressSanitizer's. GCC takes the first variant in HEADER.gch/ that suits its flags, and reads
# the header itself if none does, so a missing variant costs only time.
set -euo pipefail

sources=$(dirname "$0")/../third_party/precompiled
include=$TROUPE_ENVIRONMENT/include
exec 9>"$TROUPE_ENVIRONMENT/precompile.lock"
flock 9

stamp=$(cat "$0" "$sources"/*.h "$TROUPE_ENVIRONMENT/environment.yml" | sha256sum)
if [[ $stamp != "$(cat "$include/troupe_libraries.stamp" 2>/dev/null)" ]]; then
  rm -rf "$include"/troupe_*.gch
  cp "$sources"/*.h "$include"
  echo "$stamp" >"$include/troupe_libraries.stamp"
fi

precompile() {
  local header=$include/$1.h variant=$include/$1.h.gch/$2
  [[ ! -f $variant ]] || return 0
  mkdir -p "$header.gch"
  "$CXX" -std=c++20 -fPIC -DNDEBUG -D_FORTIFY_SOURCE=1 -fstack-protector -isystem "$include" -w \
    "${@:3}" -x c++-header "$header" -o "$header.$2"
  mv "$header.$2" "$variant"
}

if [[ $1 == asan ]]; then
  precompile troupe_libraries asan -O1 -munroll-only-small-loops -g1 -fsanitize=address &
  precompile troupe_test_libraries asan -Og -g1 -fsanitize=address
else
  precompile troupe_libraries plain -O2 &
  precompile troupe_test_libraries plain -Og
fi
wait $!
