// Reports for programs and for browsers.
#pragma once

#include <string>

#include "inspect/compare.h"
#include "inspect/document.h"
#include "inspect/report.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

std::string FormatJson(const Report& report);
std::string FormatJson(const Comparison& comparison, const Report& before, const Report& after);

// One HTML file that needs no other: the document, and the timeline with the report's critical
// path.
std::string FormatPage(const Document& document, const Timeline& timeline, const Report& report);

}  // namespace troupe::inspect
