#include "comm/mpi_library.h"

#include <dlfcn.h>

namespace troupe {

absl::StatusOr<MpiLibrary> MpiLibrary::Load() {
  const auto failure = [] {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot load Open MPI: ", dlerror(),
        "; add the lib folder beside mpirun's bin to LD_LIBRARY_PATH, or run the ranks "
        "as threads with --ranks"));
  };
  // Every release since 3.0 has this name. Its own plug-ins need its symbols to be global.
  void* handle = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
  if (handle == nullptr) return failure();
  // A program that links MPI itself may have its own copy of a constant, which comes first.
  const auto find = [&]<typename T>(const char* name, T& address) {
    address = reinterpret_cast<T>(dlsym(RTLD_DEFAULT, name));
    return address != nullptr;
  };
  MpiLibrary mpi;
#define TROUPE_FIND(name) find("MPI_" #name, mpi.name) &&
  const bool complete =
      TROUPE_MPI_FUNCTIONS(TROUPE_FIND) find("ompi_mpi_comm_world", mpi.world) &&
      find("ompi_mpi_errors_return", mpi.errors_return) && find("ompi_mpi_op_sum", mpi.sum) &&
      find("ompi_mpi_byte", mpi.bytes) && find("ompi_mpi_float", mpi.floats) &&
      find("ompi_mpi_uint32_t", mpi.uint32s) && find("ompi_mpi_uint64_t", mpi.uint64s);
#undef TROUPE_FIND
  if (!complete) return failure();
  return mpi;
}

}  // namespace troupe
