// `troupe trace`

#include "launcher/command.h"

namespace troupe {

Command TraceCommand() {
  return {"trace", "", {}, [](const Command&, std::span<const std::string>) { return 1; }};
}

}  // namespace troupe
