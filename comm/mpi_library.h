// Open MPI, loaded when a launcher asks for it. A program that runs its ranks as threads then
// starts fast, and needs no MPI on its host.
#pragma once

#include <mpi.h>

#include "base/status.h"

// The functions that Troupe calls, without their prefix.
// clang-format off
#define TROUPE_MPI_FUNCTIONS(X)                                                                \
  X(Abort) X(Allgatherv) X(Allreduce) X(Comm_create_group) X(Comm_dup) X(Comm_free)            \
  X(Comm_group) X(Comm_rank) X(Comm_set_errhandler) X(Comm_size) X(Error_string) X(Finalize)   \
  X(Get_library_version) X(Group_free) X(Group_incl) X(Init_thread) X(Initialized) X(Irecv)    \
  X(Isend) X(Waitall)
// clang-format on

namespace troupe {

struct MpiLibrary {
  // It stays loaded until the process ends.
  static absl::StatusOr<MpiLibrary> Load();

#define TROUPE_MEMBER(name) decltype(&MPI_##name) name = nullptr;  // NOLINT
  TROUPE_MPI_FUNCTIONS(TROUPE_MEMBER)
#undef TROUPE_MEMBER

  // Open MPI's constants, such as MPI_COMM_WORLD, are addresses in the library.
  MPI_Comm world = nullptr;
  MPI_Errhandler errors_return = nullptr;
  MPI_Op sum = nullptr;
  MPI_Datatype bytes = nullptr;
  MPI_Datatype floats = nullptr;
  MPI_Datatype uint32s = nullptr;
  MPI_Datatype uint64s = nullptr;
};

}  // namespace troupe
