#include <iostream>

#include "job/ops/reference/reference.h"

int main() {
  const absl::StatusOr<std::string> page = troupe::OpReference();
  if (!page.ok()) {
    std::cerr << page.status().message() << '\n';
    return 1;
  }
  std::cout << *page;
  return 0;
}
