#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/cuda/kernel/shared_plane.cuh"
#include "kvcache/cuda/kernel/warp_softmax.cuh"

namespace kvcache::detail::cuda {

struct tuning {
  int width;      ///< The head size.
  int warps;      ///< Each has its own queries, and all share the keys.
  int tiles;      ///< Of 16 queries, in each warp.
  int step_keys;  ///< A multiple of 16.
  int stages;     ///< Steps in shared memory: one is computed while the others arrive.
};

/// Attention on tensor cores. Keys and values stream through shared memory as they are stored, and are
/// converted in registers. Sums are in float.
template <class Layer, tuning Tuning>
class tuned_attention {
  using key_format = typename Layer::storage::first_format;
  using value_format = typename Layer::storage::second_format;

  static constexpr int width = Tuning.width;
  static constexpr int tiles = Tuning.tiles;
  static constexpr int stages = Tuning.stages;
  static constexpr int queries = 16 * tiles * Tuning.warps;
  static constexpr int slices = width / 16;

  using softmax_type = warp_softmax<value_format, width, tiles>;

  template <class KeyFormat, int Keys>
  struct stage {
    static constexpr bool is_staged = !std::is_same_v<KeyFormat, key_format>;
    static constexpr int strips = Keys / strip_keys;
    using key_operand = operands<KeyFormat>;
    using logits_type = warp_matrix<tiles, 2 * strips>;

    shared_plane<KeyFormat, width, Keys> keys;
    shared_plane<value_format, width, Keys> values;
    std::int32_t positions[strips];  // of each strip's first key
  };

  struct alignas(16) fragment {
    std::uint32_t words[4];
  };

  struct result_row {
    float values[width + 6];  // rows start 8 memory banks apart
    float maximum;
    float sum;
  };

  struct shared_state {
    union {
      stage<key_format, Tuning.step_keys> ring[stages];
      stage<f16, strip_keys> staged_ring[stages];  // for the few keys that a staged format has in f16
      result_row results[Tuning.warps][8];
    };
    fragment query_fragments[tiles][slices][Tuning.warps * warp_threads];  // each thread's own
    position_range visible[queries];
  };
  static_assert(sizeof(shared_state) + sizeof(stretch) <= 99 << 10, "every GPU from sm_80 on has this much");

 public:
  using layer_type = Layer;
  static constexpr int threads = Tuning.warps * warp_threads;
  static constexpr int step_keys = Tuning.step_keys;

  [[nodiscard]] static int tile_queries(const Layer& /*layer*/) noexcept { return queries; }
  [[nodiscard]] static std::size_t shared_bytes(const Layer& /*layer*/) noexcept { return sizeof(shared_state); }

  __device__ tuned_attention(const Layer& layer, const attention_job& job, const piece& part) noexcept
      : layer_(layer), job_(job), piece_(part), shared_(*static_cast<shared_state*>(shared_memory())) {}

  __device__ void run() {
#pragma unroll 1
    for (int part = 0; part < 2; ++part) attend_keys(static_cast<key_part>(part), shared_.ring);
    if constexpr (staged_format<key_format>) {
#pragma unroll 1
      for (int part = 2; part < 4; ++part) attend_keys(static_cast<key_part>(part), shared_.staged_ring);
    }
    write_results();
  }

 private:
  /// No query sees this position, or the 15 after it.
  static constexpr std::int32_t nowhere = -strip_keys;

  /// The tile's number for one of this lane's rows.
  [[nodiscard]] __device__ static int query_of(int row) noexcept {
    return (Tuning.warps == 1 ? 0 : warp_index() * 16 * tiles) + 8 * row + quad_index();
  }

  template <class Stage>
  __device__ void attend_keys(key_part part, Stage* ring) {
    constexpr int keys_a_step = Stage::strips * strip_keys;
    const position_range keys = piece_.keys(job_, part);
    if (keys.empty()) return;
    const std::int32_t table_row = piece_.tile.row.table_row;
    int first = first_strip_key(keys);

    __syncthreads();
#pragma unroll 1
    for (int ahead = 0; ahead < stages - 1; ++ahead) fetch(ring[ahead], table_row, keys, first + ahead * keys_a_step);
    read_queries<typename Stage::key_operand>(part);

#pragma unroll 1
    for (int current = 0; first < keys.end; first += keys_a_step, current = (current + 1) % stages) {
      await_copies<stages - 2>();
      __syncthreads();
      fetch(ring[(current + stages - 1) % stages], table_row, keys, first + (stages - 1) * keys_a_step);

      const Stage& step = ring[current];
      typename Stage::logits_type logits;
      score(logits, step);
      scale(logits, step);
      mask(logits, step);
      if (piece_.tile.reports_mass) report_mass(logits, part, first);
      softmax_.add_step(logits, step.values);
    }
  }

  /// Starts to copy the step that begins at key number `first`, if there is one.
  template <class Stage>
  __device__ void fetch(Stage& step, std::int32_t table_row, position_range keys, int first) noexcept {
    const int block_shift = __ffs(layer_.block_size) - 1;
#pragma unroll 1
    for (int strip = 0; strip < Stage::strips && first < keys.end; ++strip) {
      const int key = first + strip * strip_keys;
      const key_run run = key < keys.end ? locate(layer_, job_, table_row, key >> block_shift,
                                                  key & (layer_.block_size - 1), Stage::is_staged)
                                         : key_run{};
      const bool is_held = run.place.is_held();
      const token_place place = is_held ? run.place : token_place{block_id{0}, 0, block_id{0}};
      const position_range present{keys.begin - key, is_held ? keys.end - key : 0};
      if constexpr (Stage::is_staged) {
        const token_place staged{place.staged, place.offset & (layer_.staging.part_tokens - 1)};
        step.keys.template fill<threads>(strip, layer_.staging.keys, staged, piece_.kv_head, present);
      } else {
        step.keys.template fill<threads>(strip, layer_.first, place, piece_.kv_head, present);
      }
      step.values.template fill<threads>(strip, layer_.second, place, piece_.kv_head, present);
      if (thread_index() == 0) step.positions[strip] = is_held ? run.position : nowhere;
    }
    commit_copies();
  }

  /// Rows past the tile's last query repeat it, and are never written out.
  template <class KeyOperand>
  __device__ void read_queries(key_part part) {
    const auto& tensor = is_sinks(part) ? job_.arguments.sink_queries : job_.arguments.queries;
#pragma unroll 1
    for (int row = 0; row < softmax_type::lane_rows; ++row) {
      const int query = lesser(query_of(row), piece_.tile.queries - 1);
      if (first_column() == 0) shared_.visible[query_of(row)] = job_.visible_to(piece_.tile, query, part);

      const query_place place = job_.place_of(piece_.tile, piece_.kv_head, query);
      tensor.visit(place.token, place.head, [&](const auto* values) {
#pragma unroll 4
        for (int i = 0; i < 2 * slices; ++i) {
          const auto value = [&](int column) {
            return static_cast<float>(
                values[KeyOperand::template channel<width>(i / 2, i % 2, first_column() + column)]);
          };
          shared_.query_fragments[row / 2][i / 2][thread_index()].words[i % 2 * 2 + row % 2] =
              pack<typename KeyOperand::type>(value(0), value(1));
        }
      });
    }
  }

  template <class Logits, class Stage>
  __device__ void score(Logits& logits, const Stage& step) noexcept {
    using key_operand = typename Stage::key_operand;
#pragma unroll
    for (int chunks = 0; chunks < slices / key_operand::packing; ++chunks) {
      fragment query[key_operand::packing][tiles];
#pragma unroll
      for (int i = 0; i < key_operand::packing * tiles; ++i) {
        query[i / tiles][i % tiles] =
            shared_.query_fragments[i % tiles][chunks * key_operand::packing + i / tiles][thread_index()];
      }
#pragma unroll
      for (int strip = 0; strip < Stage::strips; ++strip) {
        std::uint32_t words[4];
        step.keys.template load<false>(words, strip, chunks);
#pragma unroll
        for (int i = 0; i < 2 * key_operand::packing; ++i) {
          const std::uint32_t low = step.keys.key_pair(words[i % 2], strip, chunks * key_operand::packing + i / 2, 0);
          const std::uint32_t high =
              step.keys.key_pair(words[i % 2 + 2], strip, chunks * key_operand::packing + i / 2, 1);
#pragma unroll
          for (int tile = 0; tile < tiles; ++tile) {
            multiply_add<typename key_operand::type>(logits.fragments[tile][2 * strip + i % 2],
                                                     query[i / 2][tile].words, low, high);
          }
        }
      }
    }
  }

  /// Calls `visit(logit, row, key)` for each of this lane's logits.
  template <class Logits, class Visit>
  __device__ static void for_each(Logits& logits, Visit visit) noexcept {
#pragma unroll
    for (int i = 0; i < Logits::lane_rows * Logits::lane_columns; ++i) {
      const int row = i / Logits::lane_columns;
      const int column = i % Logits::lane_columns;
      visit(logits(row, column), row, Logits::column_of(column));
    }
  }

  template <class Logits, class Stage>
  __device__ void scale(Logits& logits, const Stage& step) const noexcept {
    for_each(logits, [&](float& logit, int /*row*/, int key) { logit *= job_.arguments.scale * step.keys.scale(key); });
    const float cap = job_.arguments.soft_cap;
    if (cap == 0) return;
    const float rate = __fdividef(2 * log2_e, cap);
    for_each(logits, [&](float& logit, int /*row*/, int /*key*/) {
      logit = cap - __fdividef(2 * cap, fast_exp2(logit * rate) + 1);
    });
  }

  template <class Logits, class Stage>
  __device__ void mask(Logits& logits, const Stage& step) const noexcept {
    const position_range seen_by_all{shared_.visible[queries - 1].begin, shared_.visible[0].end};
    bool is_plain = true;
#pragma unroll
    for (const std::int32_t position : step.positions)
      is_plain = is_plain && seen_by_all.begin <= position && position + strip_keys <= seen_by_all.end;
    if (is_plain) return;
    for_each(logits, [&](float& logit, int row, int key) {
      const std::int32_t position = step.positions[key / strip_keys] + key % strip_keys;
      logit = shared_.visible[query_of(row)].contains(position) ? logit : masked_logit;
    });
  }

  /// A strip is a cell. A quad's lanes each keep the weights of one strip, and note them together.
  template <class Logits>
  __device__ void report_mass(Logits& logits, key_part part, int first_key) const noexcept {
    constexpr int strips = Logits::lane_columns / 4;
    static_assert(strips <= 4);
    const int own_strip = lane_index() % 4;
#pragma unroll
    for (int row = 0; row < Logits::lane_rows; ++row) {
      if (query_of(row) - quad_index() >= piece_.tile.queries) break;
      float maximum = initial_maximum;
#pragma unroll
      for (int key = 0; key < Logits::lane_columns; ++key) maximum = ::fmaxf(maximum, logits(row, key));
      maximum = reduce_quad(maximum, take_greater());
      float own_sum = 0;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        float sum = 0;
#pragma unroll
        for (int key = 4 * strip; key < 4 * strip + 4; ++key) sum += fast_exp2(logits(row, key) - maximum);
        sum = reduce_quad(sum, add());
        own_sum = strip == own_strip ? sum : own_sum;
      }
      if (query_of(row) >= piece_.tile.queries) continue;
      job_.cells.note(piece_.tile.row, job_.first_cell(piece_.tile, piece_.kv_head, query_of(row)), part,
                      first_key + own_strip * strip_keys, maximum, own_sum);
    }
  }

  /// Eight rows at a time pass through shared memory, so that each is written in order.
  __device__ void write_results() {
    result_row* rows = shared_.results[warp_index()];
#pragma unroll
    for (int row = 0; row < softmax_type::lane_rows; ++row) {
      __syncthreads();
      result_row& mine = rows[quad_index()];
      const float sum = softmax_.sum(row);
      if (first_column() == 0) mine.maximum = softmax_.maximum(row);
      if (first_column() == 0) mine.sum = sum;
#pragma unroll
      for (int column = 0; column < softmax_type::lane_columns; ++column)
        mine.values[softmax_type::channel_of(column)] = softmax_.value(row, column);
      __syncwarp();
      const int first = query_of(row) - quad_index();
#pragma unroll 1
      for (int i = 0; i < lesser(8, piece_.tile.queries - first); ++i)
        piece_.hand_in(job_, first + i, rows[i].maximum, rows[i].sum, rows[i].values);
    }
  }

  const Layer& layer_;
  const attention_job& job_;
  const piece& piece_;
  shared_state& shared_;
  softmax_type softmax_;
};

/// Empty when it is compiled for a GPU before sm_80, which the host then finds out.
template <class Attention>
__global__ void __launch_bounds__(Attention::threads, 1)
    attend_on_tensor_cores([[maybe_unused]] typename Attention::layer_type layer, [[maybe_unused]] attention_job job) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  attend_stretch<Attention>(layer, job);
#endif
}

}  // namespace kvcache::detail::cuda
