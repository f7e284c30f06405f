#pragma once

#include <kvcache/cpu/cpu_context.hpp>
#include <span>

#include "decode/options.hpp"
#include "decode/report.hpp"
#include "decode/request.hpp"
#include "llm/llama.hpp"

namespace decode {

struct job {
  const options& chosen;
  llm::llama& model;
  kvcache::cpu_context& cpu;
  std::span<request> requests;
  report& output;
  std::string identity{};  ///< Of the model, if there are tiers.
};

/// Answers the requests, with the cache type that the options name.
void run_on_cpu(const job& work);
void run_on_cuda(const job& work);

/// Throws, with the cause, if `run_on_cuda` has no device.
void require_cuda();

}  // namespace decode
