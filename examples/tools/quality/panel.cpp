#include "quality/panel.hpp"

#include <algorithm>
#include <numeric>

namespace quality {

panel::panel(llm::llama& model, kvcache::cpu_context& cpu, std::span<const contender> contenders, std::size_t tokens)
    : model_(model) {
  for (const contender& chosen : contenders) {
    readers_.push_back(std::make_unique<reader>(model.config(), cpu, chosen, tokens));
    chunk_ = std::min(chunk_, chosen.chunk());
  }
  while (chunk_ > 16 && chunk_ * size() > 256) chunk_ /= 2;  // logits are large
}

void panel::read(token_span ids) {
  batch_.clear();
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> sink_positions;
  for (const auto& one : readers_) {
    const kvcache::step_plan& plan = one->prepare(ids.size());
    batch_.insert(batch_.end(), ids.begin(), ids.end());
    positions.insert(positions.end(), plan.positions.begin(), plan.positions.end());
    sink_positions.insert(sink_positions.end(), plan.sink_positions.begin(), plan.sink_positions.end());
  }
  model_.forward(batch_, positions, sink_positions, [&](int layer, const llm::attention_tensors& all) {
    for (std::size_t index = 0; index < size(); ++index) {
      const auto own = [&](auto tensor) {
        return tensor.subspan(index * tensor.size() / size(), tensor.size() / size());
      };
      readers_[index]->attend(
          layer, {own(all.queries), own(all.sink_queries), own(all.keys), own(all.values), own(all.output)});
    }
  });
  for (const auto& one : readers_) one->commit(ids);
}

void panel::read_all(token_span ids) {
  for (std::size_t first = 0; first < ids.size(); first += chunk_)
    read(ids.subspan(first, std::min(chunk_, ids.size() - first)));
}

std::span<const float> panel::logits() {
  std::vector<std::size_t> all(batch_.size());
  std::iota(all.begin(), all.end(), 0);
  return model_.logits(all);
}

}  // namespace quality
