// oneDNN brings OpenMP into the process, and people set threads by its variables. No kernel uses
// its threads. <omp.h> is private to GCC, and clang-tidy cannot read it.
#pragma once

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int omp_get_max_threads();
int omp_get_num_places();
int omp_get_place_num_procs(int place);
void omp_get_place_proc_ids(int place, int* ids);
int omp_get_thread_limit();
void omp_set_num_threads(int threads);
}
// NOLINTEND(readability-identifier-naming)
