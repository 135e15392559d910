#include "runtime/cpu/onednn.h"

#include <string_view>

#include "oneapi/dnnl/dnnl_debug.h"

namespace troupe::onednn {

absl::Status Check(dnnl_status_t status) {
  if (status == dnnl_success) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("oneDNN failed: ", dnnl_status2str(status)));
}

absl::StatusOr<Layout> StridedLayout(const Shape& shape, const Shape& strides, DType dtype) {
  return Make(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy,
              static_cast<int>(shape.size()), shape.data(),
              dtype == DType::kBF16 ? dnnl_bf16 : dnnl_f32, strides.data());
}

absl::StatusOr<Layout> AnyLayout(const Shape& shape) {
  return Make(dnnl_memory_desc_create_with_tag, dnnl_memory_desc_destroy,
              static_cast<int>(shape.size()), shape.data(), dnnl_f32, dnnl_format_tag_any);
}

absl::StatusOr<Handle<dnnl_primitive_attr>> Settings(bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(auto settings,
                          Make(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_scratchpad_mode(settings.get(), dnnl_scratchpad_mode_user)));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_fpmath_mode(settings.get(), dnnl_fpmath_mode_strict)));
  TROUPE_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_deterministic(settings.get(), 1)));
  if (accumulate) {
    TROUPE_ASSIGN_OR_RETURN(const auto sum, Make(dnnl_post_ops_create, dnnl_post_ops_destroy));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_post_ops_append_sum(sum.get(), 1, 0, dnnl_data_type_undef)));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_post_ops(settings.get(), sum.get())));
  }
  return settings;
}

const_dnnl_memory_desc_t Description::LayoutOf(int argument) const {
  return dnnl_primitive_desc_query_md(handle.get(), dnnl_query_exec_arg_md, argument);
}

int64_t Description::BytesOf(int argument) const {
  return static_cast<int64_t>(dnnl_memory_desc_get_size(LayoutOf(argument)));
}

bool Description::IsReference() const {
  const char* name = "";
  dnnl_primitive_desc_query(handle.get(), dnnl_query_impl_info_str, 0, static_cast<void*>(&name));
  return std::string_view(name).starts_with("ref");
}

absl::StatusOr<Primitive> Primitive::Prepare(const Description& description,
                                             std::initializer_list<int> arguments) {
  Primitive primitive;
  primitive.engine_ = description.engine;
  dnnl_engine_t engine = description.engine.get();
  TROUPE_ASSIGN_OR_RETURN(primitive.stream_, Make(dnnl_stream_create, dnnl_stream_destroy, engine,
                                                  dnnl_stream_default_flags));
  TROUPE_ASSIGN_OR_RETURN(primitive.primitive_, Make(dnnl_primitive_create, dnnl_primitive_destroy,
                                                     description.handle.get()));
  for (const int argument : arguments) {
    TROUPE_ASSIGN_OR_RETURN(const auto memory,
                            Make(dnnl_memory_create, dnnl_memory_destroy,
                                 description.LayoutOf(argument), engine, nullptr));
    primitive.memories_.push_back(memory);
    primitive.arguments_.push_back({argument, memory.get()});
  }
  return primitive;
}

absl::Status Primitive::Run(std::initializer_list<void*> pointers) const {
  auto memory = memories_.begin();
  for (void* pointer : pointers) {
    TROUPE_RETURN_IF_ERROR(Check(dnnl_memory_set_data_handle(memory++->get(), pointer)));
  }
  return Check(dnnl_primitive_execute(primitive_.get(), stream_.get(),
                                      static_cast<int>(arguments_.size()), arguments_.data()));
}

absl::StatusOr<Handle<dnnl_engine>> NewEngine() {
  return Make(dnnl_engine_create, dnnl_engine_destroy, dnnl_cpu, size_t{0});
}

}  // namespace troupe::onednn
