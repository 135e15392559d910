#!/usr/bin/env bash
# Usage: ./dev exec tests/fuzz/fuzz.sh TARGET [LIBFUZZER_FLAG...]
# Runs a target of targets.h under libFuzzer, AddressSanitizer and UBSan. Bazel's toolchain is GCC,
# so this builds the target's sources itself, with the environment's Clang. The corpus and any
# findings stay in .dev/fuzz/.
set -euo pipefail
cd "$(dirname "$0")/../.."

export TROUPE_FUZZ_TARGET=${1:?name a target, such as npy or compiler}
out=.dev/fuzz
prefix=$TROUPE_ENVIRONMENT
mkdir -p "$out/corpus/$1"

if [[ $1 == job_file || $1 == compiler ]]; then
  group=JobTargets library=//tests/fuzz:job_targets header=third_party/precompiled/troupe_libraries.h
else
  group=ParserTargets library=//tests/fuzz:parser_targets header=base/status.h
fi

# Bazel knows the sources, and makes those that are generated.
libraries=$(bazel query "kind(cc_library,deps($library))")
xargs bazel build --output_groups=compilation_prerequisites_INTERNAL_ <<<"$libraries"
files=$(bazel cquery --output=files "filter('[.]cc$',labels(srcs,kind(cc_library,deps($library))))")
mapfile -t sources <<<"${files//bazel-out/.dev/bazel-out}"

# Without optimisation, which would take longer than most runs. GCC built the libraries, and newer
# Clang mangles some of their names in another way.
flags="-std=c++20 -gline-tables-only -w -DNDEBUG -D_GLIBCXX_ASSERTIONS -fclang-abi-compat=17"
flags+=" --gcc-toolchain=$prefix --target=x86_64-conda-linux-gnu"
flags+=" --sysroot=$prefix/x86_64-conda-linux-gnu/sysroot -isystem $prefix/include -I. -I.dev/bazel-bin"
flags+=" -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize=vptr,function"
flags+=" -fno-sanitize-recover=all -DTROUPE_FUZZ_GROUP=$group"
sources+=(tests/fuzz/libfuzzer_entry.cc)
objects=("${sources[@]/#/$out/$group/}")
make --silent --jobs="${JOBS:-$(nproc)}" --file=- <<END
$out/$group/fuzzer: ${objects[@]/%/.o}
	clang++-22 $flags \$^ -o \$@ -L$prefix/lib -Wl,-rpath,$prefix/lib,--as-needed -lprotobuf \
	  $prefix/lib/libabsl_*.so -lutf8_validity -lxxhash -lz -ljpeg -lpng16 -lgomp
$out/$group/header.pch: $header
	mkdir -p \$(@D)
	clang++-22 $flags -fpch-instantiate-templates -x c++-header \$< -o \$@
$out/$group/%.o: % $out/$group/header.pch
	mkdir -p \$(@D)
	clang++-22 $flags -include-pch $out/$group/header.pch -MMD -MP -c \$< -o \$@
-include ${objects[@]/%/.d}
END

# Protobuf's library is not instrumented, so it leaves its containers' marks stale.
ASAN_OPTIONS=detect_container_overflow=0 UBSAN_OPTIONS=print_stacktrace=1 \
  exec "$out/$group/fuzzer" "$out/corpus/$1" -artifact_prefix="$out/$1-" -max_total_time=30 \
  -timeout=10 "${@:2}"
