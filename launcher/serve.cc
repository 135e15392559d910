// `troupe serve`, `submit`, `jobs` and `cancel`

#include "launcher/command.h"

namespace troupe {

std::vector<Command> ServeCommands() { return {}; }

}  // namespace troupe
