#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "support/device.hpp"

namespace test {

/// Drives a cache with a stand-in for a model, whose queries, keys and values are noise seeded by the
/// tokens so far, and checks attention against the unpaged reference.
class session {
 public:
  session(cache_spec spec, variant way);

  attend_request options;  ///< All but its queries and its mask's values are used in every step.

  std::vector<float> block_mass;  ///< That of the latest `step`.

  [[nodiscard]] device_cache& cache() { return *cache_; }

  /// Admits a prompt, and reserves all that is not cached.
  kvcache::admission admit(const tokens& prompt, const kvcache::request_options& request = {});
  /// Takes over a sequence that was restored.
  void adopt(kvcache::sequence_id id, const tokens& ids);
  void append(kvcache::sequence_id id, const tokens& more);
  /// Adds a tree of drafts, which the next `step` leaves for `accept` to commit.
  void append_tree(kvcache::sequence_id id, const std::vector<std::int32_t>& parents);
  void accept(kvcache::sequence_id id, const std::vector<std::int32_t>& path);
  kvcache::sequence_id fork(kvcache::sequence_id parent);
  std::size_t truncate(kvcache::sequence_id id, std::size_t length);
  [[nodiscard]] std::size_t length(kvcache::sequence_id id) const { return sequences_.at(id.index).ids.size(); }

  /// Writes, attends, checks and commits all that is reserved. Returns the last layer's output.
  std::vector<float> step();
  /// Only writes and commits.
  void fill();

  /// What `gather` should return.
  [[nodiscard]] planes stored(kvcache::sequence_id id, int layer, kvcache::position_range positions) const;

 private:
  struct history {
    tokens ids;
    std::vector<std::uint64_t> seeds;     // one for each prefix
    std::vector<std::int32_t> parents{};  // of the drafts that it ends in

    /// The cache positions of the tokens up to and including that at `position`, without other branches of the tree.
    [[nodiscard]] std::vector<int> path_to(int position) const;
  };

  struct layer_shape : kvcache::layer_spec {
    int owner;  // of its keys and values
    int first_width;
    int second_width;
  };

  [[nodiscard]] const layer_shape& shape_of(int layer) const { return layers_.at(static_cast<std::size_t>(layer)); }
  /// With staged keys, the blocks from position `first_staged` on are in f16.
  [[nodiscard]] planes stored(int row, int layer, kvcache::position_range positions, int first_staged) const;
  void extend(kvcache::sequence_id id, const tokens& more);
  [[nodiscard]] std::vector<float> made(int row, int position, int layer, int tensor, int count) const;
  [[nodiscard]] planes made_planes(int row, int position, int layer) const;
  [[nodiscard]] attend_request made_queries(const kvcache::step_plan& plan, int layer) const;
  void write(const kvcache::step_plan& plan, int layer);
  void check(const kvcache::batch_row& row, int layer, const attend_request& request, const attend_result& result,
             std::vector<double>& expected_mass) const;
  /// The keys that the query at `position` sees, before masks, and the position that each would have without a tree.
  [[nodiscard]] std::vector<std::pair<int, int>> keys_for(const kvcache::batch_row& row, int position, int layer) const;
  void commit(const kvcache::step_plan& plan);

  cache_spec spec_;
  variant way_;
  std::vector<layer_shape> layers_;
  std::unique_ptr<device_cache> cache_;
  std::map<int, history> sequences_;
};

}  // namespace test
