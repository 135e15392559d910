# Everything that builds, tests and lints Troupe. `./dev` installs it into .dev/environment.
name: troupe
channels:
  - conda-forge
dependencies:
  - bazel=7.7.1
  - gxx_linux-64=14
  - sysroot_linux-64=2.28  # The oldest glibc that the binaries run on.
  - libprotobuf=6.33
  - glog=0.7
  - gflags=2
  - gtest=1
  - benchmark=1
  - libboost-headers=1
  - libboost=1  # For Boost.Context, which only the emulated GPU links.
  - openmpi=5
  - onednn=3.*=omp*
  - libhwy=1
  - nlohmann_json=3
  - zlib=1
  - libjpeg-turbo=3
  - libpng=1.6
  - xxhash=0.8
  - mimalloc=3
  - patchelf=0
  - auditwheel=6
  - python=3.11
  - pytest=9
  - buildifier=8
  - clang-tools=22
  - clang-22=22  # For the compiler's own headers, which clang-tidy needs.
  - ruff=0.16
  - mypy=2
  - shellcheck=0.11
  - pip
  - pip:
      - nvidia-cudnn-frontend==1.18.0  # For its C++ headers.
