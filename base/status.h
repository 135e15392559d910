// Early returns for absl::Status, which every fallible function in Troupe returns.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define TROUPE_RETURN_IF_ERROR(...)                                        \
  do {                                                                     \
    if (absl::Status troupe_status = (__VA_ARGS__); !troupe_status.ok()) { \
      return troupe_status;                                                \
    }                                                                      \
  } while (false)

#define TROUPE_JOIN_EXPANDED(a, b) a##b
#define TROUPE_JOIN(a, b) TROUPE_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TROUPE_ASSIGN_OR_RETURN(target, ...)                  \
  auto TROUPE_JOIN(troupe_result_, __LINE__) = (__VA_ARGS__); \
  if (!TROUPE_JOIN(troupe_result_, __LINE__).ok()) {          \
    return TROUPE_JOIN(troupe_result_, __LINE__).status();    \
  }                                                           \
  target = *std::move(TROUPE_JOIN(troupe_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace troupe {

// The error for a job, file or argument that the user must change.
template <typename... Parts>
absl::Status Refusal(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts the place of an error in front of its reason.
inline absl::Status Annotate(const absl::Status& status, absl::string_view where) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(where, ": ", status.message())};
}

}  // namespace troupe
