#pragma once

#include <ostream>
#include <string_view>

#include "base/utf8.h"

namespace troupe {

// Does nothing for an empty notice. It writes once, so that other threads' lines cannot cut in.
inline void PrintNotice(std::ostream& out, std::string_view notice) {
  if (!notice.empty()) out << "troupe: note: " + PrintableLines(notice) + "\n" << std::flush;
}

}  // namespace troupe
