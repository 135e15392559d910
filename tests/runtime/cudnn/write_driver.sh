#!/usr/bin/env bash
# Usage: write_driver.sh NM STUB
# Prints the C source of a libcuda.so.1 with the symbols of the toolkit's STUB. cuDNN loads the
# kernels that it compiles through the driver, so the calls that do that succeed, with a handle that
# nothing reads. All others say that there is no device.
set -euo pipefail

"$1" --dynamic --defined-only --format=just-symbols "$2" | while read -r name; do
  case $name in
    cuGetError*) echo "int $name(int error, const char** text) { *text = \"no GPU\"; return 0; }" ;;
    cu*Load* | cuLibraryGet* | cuModuleGetFunction | cuKernelGetFunction)
      echo "int $name(void** handle) { *handle = handle; return 0; }"
      ;;
    cuFunc* | cuKernel* | cuLibrary* | cuModule*) echo "int $name(void) { return 0; }" ;;
    cu*) echo "int $name(void) { return 100; }" ;;
  esac
done
