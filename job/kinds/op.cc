#include "job/kinds/op.h"

#include <cstdio>
#include <cstdlib>
#include <string>

namespace troupe {

void Op::AbortOnWrongAttributes(const std::type_info& wanted) const {
  std::fprintf(stderr, "troupe: bug: the attributes of '%s' are not a %s\n",
               std::string(name()).c_str(), wanted.name());
  std::abort();
}

}  // namespace troupe
