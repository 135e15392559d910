// What the kernels that call oneDNN share. They use its C interface, which returns its errors where
// the C++ one throws them. oneDNN caches primitives by shape and thread count, so kernels of one
// shape share their generated code.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "oneapi/dnnl/dnnl.h"
#include "runtime/cpu/parallel.h"

namespace troupe::onednn {

absl::Status Check(dnnl_status_t status);

template <typename T>
using Handle = std::shared_ptr<T>;

// Calls create(&object, arguments...), and takes charge of the object.
template <typename T, typename Create, typename... Arguments>
absl::StatusOr<Handle<T>> Make(Create create, dnnl_status_t (*destroy)(T*),
                               Arguments... arguments) {
  T* object = nullptr;
  TROUPE_RETURN_IF_ERROR(Check(create(&object, arguments...)));
  return Handle<T>(object, destroy);
}

// While this lives, primitives are made for a team of `threads`. oneDNN fits a primitive to the
// team of the thread that creates it, not of the one that runs it.
class ScopedTeamSize {
 public:
  explicit ScopedTeamSize(int threads) { SetTeamSize(threads); }
  ScopedTeamSize(const ScopedTeamSize&) = delete;
  ScopedTeamSize& operator=(const ScopedTeamSize&) = delete;
  ~ScopedTeamSize() { SetTeamSize(previous_); }

 private:
  int previous_ = TeamSize();
};

using Layout = Handle<dnnl_memory_desc>;

absl::StatusOr<Layout> StridedLayout(const Shape& shape, const Shape& strides,
                                     DType dtype = DType::kF32);
// Leaves the choice to the primitive.
absl::StatusOr<Layout> AnyLayout(const Shape& shape);

// Strict float32, the same bits on every run, and scratch memory from the caller. With
// `accumulate`, a primitive adds to its result.
absl::StatusOr<Handle<dnnl_primitive_attr>> Settings(bool accumulate);

// An implementation that oneDNN chose, before any code is generated.
struct Description {
  Handle<dnnl_engine> engine;
  Handle<dnnl_primitive_desc> handle;

  // `argument` is a DNNL_ARG_ constant.
  const_dnnl_memory_desc_t LayoutOf(int argument) const;
  int64_t BytesOf(int argument) const;
  // Whether it is one of the plain loops that oneDNN falls back on.
  bool IsReference() const;
};

// A primitive, ready to run on any memory.
class Primitive {
 public:
  // `arguments` are the DNNL_ARG_ constants for the pointers that `Run` takes.
  static absl::StatusOr<Primitive> Prepare(const Description& description,
                                           std::initializer_list<int> arguments);

  absl::Status Run(std::initializer_list<void*> pointers) const;

 private:
  Handle<dnnl_engine> engine_;
  Handle<dnnl_stream> stream_;
  Handle<dnnl_primitive> primitive_;
  std::vector<Handle<dnnl_memory>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

// oneDNN's CPU engine.
absl::StatusOr<Handle<dnnl_engine>> NewEngine();

}  // namespace troupe::onednn
