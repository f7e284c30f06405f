#include <cmath>

#include "quality/score.hpp"
#include "quality/study.hpp"

namespace quality {

results measure_divergence(const study& work) {
  std::vector<contender> all{{.storage = "f32"}};
  all.insert(all.end(), work.contenders.begin(), work.contenders.end());
  panel readers(work.model, work.cpu, all, work.tokens);
  const std::size_t vocabulary = work.model.config().vocabulary;

  const std::size_t unscored = all.back().read_share ? work.tokens - selective_tokens : 0;
  readers.read_prompt(work.text.first(unscored));

  std::vector<score> totals(all.size());
  for (std::size_t first = unscored; first < work.tokens; first += readers.chunk()) {
    const token_span ids = work.text.subspan(first, std::min(readers.chunk(), work.tokens - first));
    readers.read(ids);
    const std::span<const float> logits = readers.logits();
    std::vector<score> scores(readers.size() * ids.size());
    const std::size_t scored = std::min(ids.size(), work.tokens - first - 1);  // the last token predicts nothing
    work.cpu.parallel_for(static_cast<int>(scored), [&](int number) {
      const auto token = static_cast<std::size_t>(number);
      const prediction expected(logits.subspan(token * vocabulary, vocabulary));
      for (std::size_t at = ids.size() + token; at < scores.size(); at += ids.size())
        scores[at] =
            prediction(logits.subspan(at * vocabulary, vocabulary)).against(expected, work.text[first + token + 1]);
    });
    for (std::size_t at = 0; at < scores.size(); ++at) totals[at / ids.size()] += scores[at];
    show_progress(first, first + ids.size(), work.tokens);
  }

  const kvcache::model_shape& shape = work.model.config().attention;
  const double values = 2.0 * shape.layers * shape.kv_heads * shape.head_size * static_cast<double>(work.tokens);
  results lines;
  for (std::size_t index = 1; index < all.size(); ++index) {
    const score& total = totals[index];
    nlohmann::ordered_json& line = lines.emplace_back(describe(all[index], work.tokens));
    line["perplexity"] = std::exp(total.surprise / total.positions);
    line["kl"] = total.divergence / total.positions;
    line["top1_agreement"] = total.agreements / total.positions;
    line["bits_per_value"] = 8 * static_cast<double>(readers[index].held_bytes()) / values;
    if (all[index].read_share) line["read_mib"] = mebibytes(readers[index].read_bytes());
    line["peak_mib"] = mebibytes(readers[index].peak_bytes());
  }
  return lines;
}

}  // namespace quality
