#include "quality/panel.hpp"

#include <algorithm>
#include <numeric>

namespace quality {

panel::panel(llm::llama& model, kvcache::cpu_context& cpu, std::span<const contender> contenders, std::size_t tokens)
    : model_(model) {
  for (const contender& chosen : contenders) {
    const auto leader = std::find_if(contenders.begin(), contenders.end(), [&](const contender& other) {
      return &other == &chosen ||
             (other.storage == chosen.storage && !other.eviction.streams() && !chosen.eviction.streams());
    });
    prompt_leaders_.push_back(static_cast<std::size_t>(leader - contenders.begin()));
    selves_.push_back(size());
    readers_.push_back(std::make_unique<reader>(model.config(), cpu, chosen, tokens));
    chunk_ = std::min(chunk_, chosen.chunk());
  }
  prompt_chunk_ = chunk_;
  while (chunk_ > 16 && chunk_ * size() > 256) chunk_ /= 2;  // logits are large
}

void panel::read(token_span ids) { read(ids, selves_); }

void panel::read(token_span ids, std::span<const std::size_t> leaders) {
  batch_.clear();
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> sink_positions;
  std::vector<std::size_t> first_tokens(size());  // of the leaders, in the batch
  for (std::size_t index = 0; index < size(); ++index) {
    const kvcache::step_plan& plan = readers_[index]->prepare(ids.size());
    if (leaders[index] != index) continue;
    first_tokens[index] = batch_.size();
    batch_.insert(batch_.end(), ids.begin(), ids.end());
    positions.insert(positions.end(), plan.positions.begin(), plan.positions.end());
    sink_positions.insert(sink_positions.end(), plan.sink_positions.begin(), plan.sink_positions.end());
  }
  model_.forward(batch_, positions, sink_positions, [&](int layer, const llm::attention_tensors& all) {
    for (std::size_t index = 0; index < size(); ++index) {
      const auto own = [&](auto tensor) {
        const std::size_t width = tensor.size() / batch_.size();
        return tensor.subspan(first_tokens[leaders[index]] * width, ids.size() * width);
      };
      const llm::attention_tensors tensors{own(all.queries), own(all.sink_queries), own(all.keys), own(all.values),
                                           own(all.output)};
      leaders[index] == index ? readers_[index]->attend(layer, tensors) : readers_[index]->write(layer, tensors);
    }
  });
  for (const auto& one : readers_) one->commit(ids);
}

void panel::read_prompt(token_span ids) {
  for (const auto& one : readers_) one->read_in_full(ids.size());
  for (std::size_t first = 0; first < ids.size(); first += prompt_chunk_)
    read(ids.subspan(first, std::min(prompt_chunk_, ids.size() - first)), prompt_leaders_);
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
