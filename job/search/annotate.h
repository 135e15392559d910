// Writes a layout into a job, as the annotations that its author could have written. The compiler
// therefore has one way in, and what the author did write always stays.
#pragma once

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/report/hardware.h"
#include "job/search/mesh.h"

namespace troupe {

bool HasAnySbp(const proto::Job& job);

// False when the job has placements of its own, or SBP for a mesh with other axes.
bool AcceptsMesh(const proto::Job& job, const Mesh& mesh);

struct MeshOptions {
  int chunks = 1;  // On each pipeline stage.
  // Every other round of chunks goes backwards, so that with two the first stage also has the last.
  bool in_a_v = false;
  bool recomputes_experts = true;  // Or each layer would keep buffers for the worst routes.
};

// For a job that accepts the mesh.
absl::Status AnnotateWithMesh(JobFile& file, const Mesh& mesh, const Hardware& hardware,
                              const proto::Job* like = nullptr, const MeshOptions& options = {});

// Marks ops for recomputation, unless the job marks some itself; or clears every mark.
absl::Status AnnotateRecomputation(JobFile& file, bool recompute, const Hardware& hardware,
                                   bool only_cheap = false);

}  // namespace troupe
