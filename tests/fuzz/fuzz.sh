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
mkdir -p "$out/corpus/$1" "$out/generated"

if [[ $1 == job_file || $1 == compiler ]]; then
  group=JobTargets header=third_party/precompiled/troupe_libraries.h
  for schema in job/*.proto; do
    generated=$out/generated/${schema%.proto}.pb.cc
    [[ $generated -nt $schema ]] || protoc --cpp_out="$out/generated" "$schema"
  done
  sources=(tests/fuzz/job_targets.cc actor/{dry_run,protocol}.cc base/{nearest,shape}.cc
    job/*.cc job/{graph,layout,lower,ops,passes}/*.cc job/report/{forecast,rank_classes,simulate}.cc
    job/search/{annotate,cuts,mesh,model_cost,tensor_split}.cc "$out"/generated/job/*.pb.cc)
else
  group=ParserTargets header=base/status.h
  sources=(tests/fuzz/parser_targets.cc base/shape.cc job/layout/layout.cc job/ops/einsum_equation.cc
    runtime/data/{atomic_file,elements,file_bytes,formats,npy,safetensors,stored_array,text}.cc)
fi

# Without optimisation, which would take longer than most runs. GCC built the libraries, and newer
# Clang mangles some of their names in another way.
flags="-std=c++20 -gline-tables-only -w -DNDEBUG -D_GLIBCXX_ASSERTIONS -fclang-abi-compat=17"
flags+=" --gcc-toolchain=$prefix --target=x86_64-conda-linux-gnu"
flags+=" --sysroot=$prefix/x86_64-conda-linux-gnu/sysroot -isystem $prefix/include -I. -I$out/generated"
flags+=" -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize=vptr,function"
flags+=" -fno-sanitize-recover=all -DTROUPE_FUZZ_GROUP=$group"
sources+=(tests/fuzz/libfuzzer_entry.cc)
objects=("${sources[@]/#/$out/$group/}")
make --silent --jobs="${JOBS:-$(nproc)}" --file=- <<END
$out/$group/fuzzer: ${objects[@]/%/.o}
	clang++-22 $flags \$^ -o \$@ -L$prefix/lib -Wl,-rpath,$prefix/lib,--as-needed -lprotobuf \
	  $prefix/lib/libabsl_*.so -lutf8_validity -lxxhash -lz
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
