#include "runtime/drivers/process.h"

#include "base/notice.h"

namespace troupe {

void Process::Notify(const std::string& notice) const {
  if (notices != nullptr) PrintNotice(*notices, notice);
}

}  // namespace troupe
