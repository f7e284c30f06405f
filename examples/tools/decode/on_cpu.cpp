#include "decode/dispatch.hpp"
#include "policies/cpu_attention.hpp"

void decode::run_on_cpu(const job& work) {
  policies::cpu_attention attention{work.cpu};
  run_chosen(work, attention);
}
