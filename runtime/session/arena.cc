#include "runtime/session/arena.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/byte_size.h"
#include "comm/host_collectives.h"
#include "job/report/memory_advice.h"

namespace troupe {
namespace {

// `needs` has the bytes that each rank is about to allocate.
absl::Status CheckFit(const Rank& rank, const proto::Plan& plan,
                      const std::vector<std::string>& needs) {
  int64_t together = 0;
  for (const int sharer : rank.sharers) {
    if (int64_t bytes = 0; absl::SimpleAtoi(needs[sharer], &bytes)) {
      together += std::min(bytes, INT64_MAX - together);
    }
  }
  TROUPE_ASSIGN_OR_RETURN(const int64_t available, rank.device->AvailableBytes());
  if (together <= available) return absl::OkStatus();
  return Refusal("the plan does not fit: rank ", rank.index(),
                 rank.sharers.size() > 1 ? " and the ranks that share its memory need " : " needs ",
                 FormatBytes(together), ", and ", FormatBytes(available), " is available. ",
                 MemoryAdvice(plan.memory()));
}

}  // namespace

absl::StatusOr<bool> Arena::Check(const Request& request, const proto::Plan& plan) const {
  Transport& host = *rank_.host;
  const int64_t growth = std::max<int64_t>(0, request.scratch_bytes - scratch_bytes_);
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> needs,
                          AllGatherStrings(host, absl::StrCat(request.state_bytes + growth)));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, CheckFit(rank_, plan, needs)));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> moves,
                          AllGatherStrings(host, growth > 0 ? "moves" : ""));
  return !std::ranges::all_of(moves, &std::string::empty);
}

absl::StatusOr<std::shared_ptr<std::byte>> Arena::Grant(const Request& request) {
  Buffer state;
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank_.host, Allocate(request, state)));
  return std::shared_ptr<std::byte>(std::move(state));
}

absl::Status Arena::Allocate(const Request& request, Buffer& state) {
  if (request.scratch_bytes > scratch_bytes_) {
    FreeScratch();  // First, so that the old and the new need not fit together.
    TROUPE_ASSIGN_OR_RETURN(scratch_, rank_.device->Allocate(request.scratch_bytes));
    scratch_bytes_ = request.scratch_bytes;
  }
  if (request.state_bytes > 0) {
    TROUPE_ASSIGN_OR_RETURN(state, rank_.device->Allocate(request.state_bytes));
  }
  return absl::OkStatus();
}

void Arena::FreeScratch() {
  scratch_ = nullptr;
  scratch_bytes_ = 0;
}

}  // namespace troupe
