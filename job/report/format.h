// A forecast as `troupe plan` prints it.
#pragma once

#include <string>

#include "job/report/forecast.h"

namespace troupe {

std::string FormatText(const Forecast& forecast);
std::string FormatJson(const Forecast& forecast);
// The actors and registers of each class of ranks, for Graphviz.
std::string FormatDot(const Forecast& forecast);

// As in "1.25 ms".
std::string FormatSeconds(double seconds);

}  // namespace troupe
