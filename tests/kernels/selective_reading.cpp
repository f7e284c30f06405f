#include <algorithm>
#include <cmath>
#include <set>

#include "support/device.hpp"

namespace test {
namespace {

constexpr int run_tokens = 16;
constexpr int value_size = 64;
using run_set = std::set<int>;

run_set runs_from(int first, int end, run_set others = {}) {
  for (int run = first; run < end; ++run) others.insert(run);
  return others;
}

/// One layer whose values are 1 in the channel of their run's number, so that an output tells which runs were read.
class probe {
 public:
  /// A channel of a key, by its position and KV head. With latent storage the channels are those of the rotary part.
  using key_rule = std::function<float(int position, int head, int channel)>;

  probe(const cache_spec& spec, const variant& way)
      : cache(make_cache(spec, way)), model_(spec.model), first_channel_(spec.storage.is_latent ? value_size : 0) {}

  /// Writes the tokens that are reserved, which are of one sequence.
  void write(const key_rule& key) {
    const kvcache::batch_row row = cache->prepare().rows.at(0);
    tokens_ = row.tokens;
    planes made;
    for (int position = row.length - row.tokens; position < row.length; ++position) {
      for (int head = 0; head < model_.kv_heads; ++head) {
        for (int channel = 0; channel < model_.head_size - first_channel_; ++channel)
          made.first.push_back(key(position, head, channel));
        for (int channel = 0; channel < value_size; ++channel)
          made.second.push_back(channel == position / run_tokens ? 1 : 0);
      }
    }
    if (first_channel_ != 0) std::swap(made.first, made.second);
    cache->write(0, made);
  }

  /// Brings a sequence to `length` tokens, and commits them. Their ids are their positions, plus `variety`.
  void feed(kvcache::sequence_id id, std::size_t from, int length, const key_rule& key, int variety = 0) {
    const tokens added = run_of(length - static_cast<int>(from), static_cast<int>(from) + variety);
    REQUIRE(cache->reserve(id, added.size()));
    write(key);
    cache->commit(id, added);
  }

  /// Query head h is 8 in channel h, and 0 in the others.
  [[nodiscard]] std::vector<float> seeking_queries() const {
    std::vector<float> queries;
    for (int query = 0; query < tokens_ * model_.query_heads; ++query) {
      for (int channel = 0; channel < model_.head_size; ++channel)
        queries.push_back(channel == first_channel_ + query % model_.query_heads ? 8 : 0);
    }
    return queries;
  }

  /// [token][KV head]. The soft cap, which selection ignores, gives every key that is read a weight that shows.
  [[nodiscard]] std::vector<run_set> runs_read(attend_request request = {}) const {
    if (request.queries.empty()) request.queries = seeking_queries();
    request.soft_cap = 0.25F;
    const std::vector<float> output = cache->attend(0, request).output;
    const int group_size = model_.query_heads / model_.kv_heads;
    std::vector<run_set> sets;
    auto weight = output.begin();
    for (int query = 0; query < tokens_ * model_.query_heads; ++query) {
      run_set runs;
      for (int run = 0; run < value_size; ++run) {
        if (*weight++ > 2e-4F) runs.insert(run);
      }
      if (query % group_size == 0) sets.push_back(runs);
      REQUIRE(runs == sets.back());
    }
    return sets;
  }

  std::unique_ptr<device_cache> cache;

 private:
  kvcache::model_shape model_;
  int first_channel_;
  int tokens_ = 0;
};

/// Noise, but in each of a KV head's `facts` one key that one of the group's seeking queries matches.
probe::key_rule with_facts(const std::vector<run_set>& facts) {
  return [facts](int position, int head, int channel) {
    const int run = position / run_tokens;
    const int group_size = 4 / static_cast<int>(facts.size());
    const bool is_fact = facts.at(static_cast<std::size_t>(head)).contains(run) &&
                         position % run_tokens == run * 7 % run_tokens &&
                         channel == head * group_size + run % group_size;
    return is_fact ? 8
                   : static_cast<float>(mix(mix(static_cast<std::uint64_t>(position), head), channel) % 64) / 32 - 1;
  };
}

// At position 999 a quarter is 16 runs: the first, ten of the best, and runs 58 to 62, which have the last 64 tokens.
constexpr kvcache::selective_reading quarter{.share = 0.25F, .min_tokens = 100};
const std::vector<run_set> facts{{1, 2, 3, 12, 19, 30, 31, 44, 48, 57}, {4, 7, 15, 16, 17, 22, 29, 42, 55, 56}};

run_set with_ends(run_set best) {
  best.insert(0);
  return runs_from(58, 63, std::move(best));
}

TEST_CASE("a query group reads the first run, the latest and those with its facts, and a prompt reads all") {
  const storage_kind storage = GENERATE(from_range(every_storage()));
  const variant way = GENERATE(from_range(variants()));
  CAPTURE(way.name, storage.first, storage.second);
  const kvcache::model_shape model = small_layer(storage);
  const std::vector<run_set> buried(facts.begin(), facts.begin() + model.kv_heads);
  probe run({.model = model, .storage = storage, .reading = quarter}, way);
  const auto id = run.cache->admit(run_of(999), {.is_deferred = true}).value().id;
  run.feed(id, 0, 998, with_facts(buried));
  REQUIRE(run.cache->reserve(id, 2));
  run.write(with_facts(buried));

  std::vector<run_set> expected(buried.size(), runs_from(0, 63));
  for (const run_set& best : buried) expected.push_back(with_ends(best));
  REQUIRE(run.runs_read() == expected);

  attend_request listed{.queries = run.seeking_queries(),
                        .chosen = {.count = 63, .heads = model.kv_heads, .run_tokens = run_tokens}};
  for (const run_set& runs : expected) {
    listed.chosen.indices.insert(listed.chosen.indices.end(), runs.begin(), runs.end());
    listed.chosen.indices.insert(listed.chosen.indices.end(), 63 - runs.size(), -1);
  }
  const std::vector<float> chosen = run.cache->attend(0, listed).output;
  CHECK(error_of(run.cache->attend(0, {.queries = listed.queries}).output,
                 std::vector<double>(chosen.begin(), chosen.end())) < way.tolerance(storage));
}

TEST_CASE("summaries follow a fork, a truncation and a prefix hit") {
  probe run({.model = small_layer(), .storage = all_storage[GENERATE(1U, 5U)], .block_size = 64, .reading = quarter},
            variants().back());
  const auto finish = [&](kvcache::sequence_id id, std::size_t from, const std::vector<run_set>& buried) {
    run.feed(id, from, 999, with_facts(buried), 1000 * id.index);
    REQUIRE(run.cache->reserve(id, 1));
    run.write(with_facts(buried));
    CHECK(run.runs_read() == std::vector{with_ends(buried[0]), with_ends(buried[1])});
  };
  // These part from `facts` at run 31, inside a block that has facts before that.
  const std::vector<run_set> others{{1, 2, 3, 12, 19, 30, 33, 34, 50, 51}, {4, 7, 15, 16, 17, 22, 29, 31, 32, 40}};
  const auto parent = run.cache->admit(run_of(600), {.is_deferred = true}).value().id;
  run.feed(parent, 0, 498, with_facts(facts));
  const auto child = run.cache->fork(parent);
  finish(child, run.cache->truncate(child, 496), others);
  finish(parent, 498, facts);

  const kvcache::admission later = run.cache->admit(joined(run_of(496), {5000}), {.is_deferred = true}).value();
  REQUIRE(later.cached_tokens >= 448);
  finish(later.id, later.cached_tokens, others);
}

TEST_CASE("each draft of a tree reads selectively") {
  probe run({.model = small_layer(), .reading = quarter}, variants().back());
  const auto id = run.cache->admit(run_of(998), {.is_deferred = true}).value().id;
  run.feed(id, 0, 998, with_facts(facts));
  REQUIRE(run.cache->reserve_drafts(id, {-1, -1, 1}));
  run.write(with_facts(facts));
  const std::vector<run_set> read = run.runs_read();
  REQUIRE(read.size() == 6);
  for (std::size_t list = 0; list < read.size(); ++list) CHECK(read[list] == with_ends(facts[list % 2]));
}

TEST_CASE("of equal runs the latest are read, and never fewer than min_tokens") {
  const auto [length, min_tokens, expected] = GENERATE(table<int, int, run_set>({{1000, 100, runs_from(48, 63, {0})},
                                                                                 {1000, 500, runs_from(32, 63, {0})},
                                                                                 {200, 1, runs_from(8, 13, {0})},
                                                                                 {200, 200, runs_from(0, 13)},
                                                                                 {40, 1, runs_from(0, 3)}}));
  CAPTURE(length, min_tokens);
  probe run({.model = small_layer(), .reading = {0.25F, min_tokens}}, GENERATE(from_range(variants())));
  const auto same = [](int /*position*/, int /*head*/, int channel) { return static_cast<float>(channel % 2); };
  const auto id = run.cache->admit({}, {}).value().id;
  run.feed(id, 0, length - 1, same);
  REQUIRE(run.cache->reserve(id, 1));
  run.write(same);
  CHECK(run.runs_read() == std::vector(2, expected));
}

TEST_CASE("a hidden key that is NaN leaves the choice among the other runs as it was") {
  constexpr int hidden = 20 * run_tokens + 5;
  probe run({.model = small_layer(), .reading = quarter}, GENERATE(from_range(variants())));
  const auto key = [plain = with_facts(facts)](int position, int head, int channel) {
    return position == hidden ? NAN : plain(position, head, channel);
  };
  const auto id = run.cache->admit({}, {}).value().id;
  run.feed(id, 0, 999, key);
  REQUIRE(run.cache->reserve(id, 1));
  run.write(key);
  attend_request request{.mask = {.rule = [](mask_place at) { return at.key == hidden ? -INFINITY : 0.0F; }}};
  request.mask.fill({{.tokens = 1, .length = 1000}});
  CHECK(run.runs_read(request) == std::vector{with_ends(facts[0]), with_ends(facts[1])});
}

TEST_CASE("selection counts ALiBi's distances") {
  probe run({.model = small_layer(), .reading = quarter}, variants().back());
  // Without ALiBi, the earlier a run the better.
  const auto fading = [](int position, int /*head*/, int /*channel*/) { return -static_cast<float>(position) / 1024; };
  const auto id = run.cache->admit({}, {}).value().id;
  run.feed(id, 0, 999, fading);
  REQUIRE(run.cache->reserve(id, 1));
  run.write(fading);
  CHECK(run.runs_read() == std::vector(2, with_ends(runs_from(1, 11))));
  CHECK(run.runs_read({.alibi_slopes = std::vector(4, 0.003F)}) == std::vector(2, with_ends(runs_from(48, 58))));
}

/// For each of the first `runs`, the sum of its exact shares of some queries' attention to those runs.
std::vector<double> exact_shares(std::span<const float> queries, int size, int runs, int head,
                                 const probe::key_rule& key) {
  std::vector<double> totals(static_cast<std::size_t>(runs));
  for (; !queries.empty(); queries = queries.subspan(static_cast<std::size_t>(size))) {
    std::vector<double> masses(totals.size());
    for (int position = 0; position < runs * run_tokens; ++position) {
      double logit = 0;
      for (int channel = 0; channel < size; ++channel)
        logit += double{queries[static_cast<std::size_t>(channel)]} * key(position, head, channel);
      masses[static_cast<std::size_t>(position / run_tokens)] += std::exp(logit / std::sqrt(size));
    }
    const double sum = std::accumulate(masses.begin(), masses.end(), 0.0);
    for (std::size_t index = 0; index < totals.size(); ++index) totals[index] += masses[index] / sum;
  }
  return totals;
}

TEST_CASE("where each run has two different keys, the runs read are those of the most attention") {
  const auto [group_size, size] = GENERATE(table<int, int>({{1, 128}, {3, 20}, {6, 72}}));
  const variant way = GENERATE(from_range(variants()));
  CAPTURE(way.name, group_size, size);
  probe run(
      {.model =
           {.layers = 1, .query_heads = 2 * group_size, .kv_heads = 2, .head_size = size, .value_size = value_size},
       .reading = quarter},
      way);
  const auto key = [](int position, int head, int channel) {
    const int number = position / run_tokens;
    const int kind = position * 5 % run_tokens <= number % 9 ? 1 : 0;
    return static_cast<float>(
               mix(mix(2 * static_cast<std::uint64_t>(number) + static_cast<std::uint64_t>(kind), head), channel) %
               65) /
               16 -
           2;
  };
  const auto id = run.cache->admit({}, {}).value().id;
  run.feed(id, 0, 999, key);
  REQUIRE(run.cache->reserve(id, 1));
  run.write(key);

  const auto floats = static_cast<std::size_t>(group_size) * static_cast<std::size_t>(size);
  const std::vector<float> queries = as_stored(noise(2 * floats, 5), way.inputs);
  const std::vector<run_set> read = run.runs_read({.queries = queries});
  for (std::size_t head = 0; head < 2; ++head) {
    REQUIRE(read[head].size() == 16);
    const std::vector<double> shares =
        exact_shares(std::span(queries).subspan(head * floats, floats), size, 58, static_cast<int>(head), key);
    double least_read = HUGE_VAL;
    double most_skipped = 0;
    for (int number = 1; number < 58; ++number) {
      const double share = shares[static_cast<std::size_t>(number)];
      if (read[head].contains(number)) {
        least_read = std::min(least_read, share);
      } else {
        most_skipped = std::max(most_skipped, share);
      }
    }
    CHECK(least_read > 0.97 * most_skipped);  // a centroid has 8 bits
  }
}

}  // namespace
}  // namespace test
