#include <stdexcept>

#include "decode/job.hpp"

void decode::require_cuda() {
  throw std::runtime_error(
      "--backend cuda found no CUDA device or no nvcc when this program was built: with both, run scripts/build "
      "again, or set KVCACHE_CUDA=ON to build for a GPU that is elsewhere");
}

void decode::run_on_cuda(const job& /*work*/) { require_cuda(); }
