#pragma once

#include <string>

namespace troupe::cuda {

// Of the libraries that this process has loaded, which need not be those of the build. As in
// "CUDA 13.0, driver 13.0, cuBLASLt 13.1.0, cuDNN 9.19.0, NCCL 2.28.9".
std::string LibraryVersions();

}  // namespace troupe::cuda
