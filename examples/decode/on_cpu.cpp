#include "decode/dispatch.hpp"

void decode::run_on_cpu(const job& work) {
  cpu_attention attention{work.cpu};
  choose_storage(work, attention);
}
