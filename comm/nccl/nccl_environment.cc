#include "comm/nccl/nccl_environment.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "comm/host_collectives.h"
#include "comm/host_name.h"

namespace troupe {
namespace {

void SetUnlessPresent(const char* name, const char* value) { setenv(name, value, 0); }

}  // namespace

void ConfigureNccl() {
  SetUnlessPresent("NCCL_RUNTIME_CONNECT", "0");
  SetUnlessPresent("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
}

absl::Status LetNcclShareGpus(Transport& host, bool shares_gpu) {
  TROUPE_ASSIGN_OR_RETURN(const auto answers, AllGatherStrings(host, shares_gpu ? "yes" : "no"));
  if (std::ranges::count(answers, "yes") == 0) return absl::OkStatus();
  SetUnlessPresent("NCCL_HOSTID", absl::StrCat("troupe-rank-", host.rank()).c_str());
  SetUnlessPresent("NCCL_IB_DISABLE", "1");
  TROUPE_ASSIGN_OR_RETURN(const auto hosts, AllGatherStrings(host, HostName()));
  if (std::ranges::count(hosts, hosts.front()) == host.size()) {
    SetUnlessPresent("NCCL_SOCKET_IFNAME", "lo");
  }
  return absl::OkStatus();
}

}  // namespace troupe
