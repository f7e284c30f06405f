#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/cuda/detail/kernel/merge.cuh"
#include "kvcache/cuda/detail/kernel/shared_plane.cuh"
#include "kvcache/cuda/detail/kernel/warp_softmax.cuh"

namespace kvcache::detail::cuda {

struct decode_tuning {
  int width;  ///< The widest keys and values that the kernel takes.
  int warps;
  int step_keys;
  int stages;  ///< Steps in a warp's shared memory: one is computed while the others arrive.
  int resident_blocks;
};

/// Attention for up to 8 queries, which is bound by memory. Steps are dealt round-robin to the warps, which never wait
/// for each other. Codes stream through shared memory as they are stored, and become operands in registers.
template <class Layer, decode_tuning Tuning>
class decode_attention {
  using key_format = typename Layer::storage::first_format;
  using value_format = typename Layer::storage::second_format;
  using key_operand = operands<key_format>;
  using value_operand = operands<value_format>;

  static constexpr int width = Tuning.width;
  static constexpr int stages = Tuning.stages;
  static constexpr int queries = 8;
  static constexpr int subtiles = Tuning.step_keys / subtile_keys;
  static constexpr int slices = width / 16;  // a slice is the 16 channels of one tensor-core product
  static constexpr int query_floats = partial_softmaxes::floats_for(width);

  using list_type = subtile_list<Tuning.step_keys, 1, features::lists>;
  using logits_type = key_major<Tuning.step_keys>;
  using values_type = key_major<width>;
  static_assert(stages <= list_type::batch);

  struct stage {
    shared_plane<key_format, width, Tuning.step_keys> keys;
    shared_plane<value_format, width, Tuning.step_keys> values;
  };

  struct warp_state {
    union {
      stage ring[stages];
      float results[queries * query_floats];
    };
    list_type list;
  };

 public:
  static constexpr int architecture = 80;
  static constexpr features takes = features::lists;
  static constexpr int threads = Tuning.warps * warp_threads;
  static constexpr int resident_blocks = Tuning.resident_blocks;
  static constexpr int step_keys = Tuning.step_keys;
  static constexpr int overhead_keys = 2 * Tuning.warps * Tuning.step_keys;
  static constexpr int min_keys = 128;
  static constexpr std::size_t shared_bytes = Tuning.warps * sizeof(warp_state);

  [[nodiscard]] static int tile_queries(const Layer& /*layer*/) noexcept { return queries; }
  [[nodiscard]] static bool can_scatter(const attention_job& job) noexcept {
    return scatters_keys<Layer> && job.arguments.bias.empty();
  }

  __device__ decode_attention(const Layer& layer, const attention_job& job, const piece& part) noexcept
      : layer_(layer), job_(job), piece_(part), own_(state_of(warp_index())), softmax_(job, part, 0) {}

  __device__ void run() {
    position_range steps = piece_.steps;
    steps.begin += warp_index();
    const int iterations = ceil_div(greater(steps.end - steps.begin, 0), Tuning.warps);
    const int head = piece_.tile.kv_head;
    const bool reports_mass = piece_.reports_mass;

    bool has_sink_queries = false;
#pragma unroll 1
    for (int ahead = 0, free = 0; ahead < iterations + stages - 1; ++ahead) {
      if (ahead % list_type::batch == 0) own_.list.look_up(layer_, job_, piece_, steps, Tuning.warps, ahead);
      __syncwarp();
      if (ahead < iterations) fetch(own_.ring[free], own_.list.of(ahead), head);
      commit_copies();
      free = free + 1 == stages ? 0 : free + 1;

      const int iteration = ahead - (stages - 1);
      if (iteration < 0) continue;
      const subtile* step = own_.list.of(iteration);
      if (iteration == 0 || is_sinks(step->part) != has_sink_queries) read_queries(step->part);
      has_sink_queries = is_sinks(step->part);
      if (step->seen != coverage::none)
        attend(own_.ring[free], step, head, steps.begin + iteration * Tuning.warps, reports_mass);
    }
    write_results();
  }

 private:
  [[nodiscard]] __device__ static warp_state& state_of(int warp) noexcept {
    return static_cast<warp_state*>(shared_memory())[warp];
  }

  /// The first of the lane's two channels in the lower or `upper` half of a slice, counted from the start of its field.
  /// `load_matrices` permutes the channels of codes narrower than 16 bits, so the queries are read in that order too.
  [[nodiscard]] __device__ static int key_channel(int slice, int upper) noexcept {
    return key_operand::packing == 1 ? 16 * slice + 8 * upper + fragment_column()
                                     : slice / key_operand::fields * 16 + 2 * upper + 2 * fragment_column();
  }

  /// The lane's two operands of a slice, from a row of 16-bit numbers.
  [[nodiscard]] __device__ uint2 read_slice(const half* row, int slice) const noexcept {
    const int field_width = layer_.first.width / key_operand::fields;
    row += slice % key_operand::fields * field_width;
    if constexpr (key_operand::packing == 1) {
      const auto pair = [&](int channel) {
        return channel < field_width ? bit_cast<std::uint32_t>(load_vector<2>(row + channel)) : 0;
      };
      return {pair(key_channel(slice, 0)), pair(key_channel(slice, 1))};
    } else {
      return key_channel(slice, 0) < field_width ? bit_cast<uint2>(load_vector<4>(row + key_channel(slice, 0)))
                                                 : uint2{};
    }
  }

  /// Loads the queries into registers. Lanes past the tile's last query repeat that query, and are never written out.
  __device__ void read_queries(key_part part) noexcept {
    using operand = typename key_operand::type;
    const auto& tensor = job_.queries_for(part);
    const query_place place = job_.place_of(piece_.tile, lesser(fragment_row(), piece_.tile.queries - 1));
    const half* row =
        static_cast<const half*>(tensor.data) + place.token * tensor.strides.token + place.head * tensor.strides.head;
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) queries_[slice] = read_slice(row, slice);
    if (tensor.type == element_type_of<operand>) return;
#pragma unroll
    for (uint2& words : queries_)
      words = {as_operands<operand>(words.x, tensor.type), as_operands<operand>(words.y, tensor.type)};
  }

  /// Whether a step's subtile `index` needs new steps and centres. Staged keys have one set for each cache block.
  [[nodiscard]] __device__ bool starts_block(int index) const noexcept {
    return index == 0 || job_.has_lists() || (index * subtile_keys & (layer_.block_size - 1)) == 0;
  }

  __device__ void fetch(stage& target, const subtile* step, int head) const noexcept {
    if (step->seen == coverage::none) return;
    if constexpr (scatters_keys<Layer>) {
      if (piece_.is_scattered) return fetch_scattered(target, step, head);
    }
    if constexpr (subtiles > 1 && !lists_cells<decltype(Layer::table)>) {
      if (is_one_run(step, target))
        return fetch_subtiles<subtiles>(target, 0, step[0], place_of(layer_, piece_.tile, step[0]), head);
    }
    // Staged keys have large blocks and seldom reach this loop, so it is not unrolled for them.
    [[maybe_unused]] constexpr int unrolled = staged_format<key_format> ? 1 : subtiles;
#pragma unroll unrolled
    for (int index = 0; index < subtiles; ++index)
      fetch_subtiles<1>(target, index, step[index], place_of(layer_, piece_.tile, step[index]), head);
  }

  __device__ void fetch_scattered(stage& target, const subtile* step, int head) const noexcept {
#pragma unroll 1
    for (int index = 0; index < subtiles; ++index) {
      subtile keys = step[index];
      const scattered_keys place = scattered_place_of(layer_, job_, piece_, keys);
      fetch_subtiles<1>(target, index, keys, place, head);
    }
  }

  /// Whether a step lies in one block and lacks no key, as it usually does where blocks are large.
  [[nodiscard]] __device__ bool is_one_run(const subtile* step, const stage& target) const noexcept {
    return layer_.block_size >= step_keys && !job_.has_lists() && step->seen >= coverage::all &&
           target.keys.has_whole_chunks(layer_.first) && target.values.has_whole_chunks(layer_.second);
  }

  template <int Subtiles, class Place>
  __device__ void fetch_subtiles(stage& target, int index, subtile first, Place place, int head) const noexcept {
    target.keys.template fill_codes<warp_threads, Subtiles>(index, layer_.first, place, head, first.present);
    target.keys.template fill_scales<warp_threads, Subtiles>(index, layer_.first, place, head);
    target.values.template fill_codes<warp_threads, Subtiles>(index, layer_.second, place, head, first.present);
    target.values.template fill_scales<warp_threads, Subtiles>(index, layer_.second, place, head);
  }

  __device__ void attend(stage& codes, const subtile* step, int head, int number, bool reports_mass) noexcept {
    logits_type logits;
    const bool reads_staging = staged_format<key_format> && is_staged(step->part);
    if (reads_staging) score_staged(logits, step, head);
    await_copies<stages - 1>();
    __syncwarp();
    clear_absent_scales(codes, step);
    if (!reads_staging) score(logits, codes);
    for_each(logits, [&](float& logit, int /*query*/, int column) {
      logit *= codes.keys.scale(logits_type::column_of(column));
    });

    softmax_.weigh(logits, step, number, reports_mass, [&](int key) { return codes.values.scale(key); });
#pragma unroll
    for (int index = 0; index < subtiles; ++index) accumulate(logits.fragments[index], codes, index);
  }

  /// Zeroes the value scales of absent keys, since a stale scale would change how the other keys' weights are rounded.
  __device__ static void clear_absent_scales([[maybe_unused]] stage& codes,
                                             [[maybe_unused]] const subtile* step) noexcept {
    if constexpr (scaled_format<value_format>) {
      if (step->seen >= coverage::all) return;
      for (int key = lane_index(); key < step_keys; key += warp_threads) {
        if (!step[key / subtile_keys].has(key % subtile_keys)) codes.values.scales[key] = {};
      }
      __syncwarp();
    }
  }

  __device__ void score(logits_type& logits, stage& codes) const noexcept {
    constexpr int packing = key_operand::packing;
#pragma unroll
    for (int chunks = 0; chunks < slices / packing; ++chunks) {
      [[maybe_unused]] range_pair ranges[packing][2];
#pragma unroll
      for (int index = 0; index < subtiles; ++index) {
        std::uint32_t words[4];
        codes.keys.codes.template load<matrix_order::down_first>(words, index * subtile_keys, chunks);
        if constexpr (staged_format<key_format>) {
          if (starts_block(index)) {
#pragma unroll
            for (int i = 0; i < packing; ++i)
              codes.keys.read_ranges(ranges[i], index,
                                     i % key_operand::fields * (width / 2) + key_channel(chunks * packing + i, 0));
          }
        }
#pragma unroll
        for (int i = 0; i < packing; ++i) {
          std::uint32_t keys[4];
#pragma unroll
          for (unsigned k = 0; k < 4; ++k) {
            if constexpr (packing == 1) {
              keys[k] = words[k];
            } else {
              keys[k] = key_operand::pair(words[i / key_operand::fields * 2 + k % 2], k / 2 * 2, k / 2 * 2 + 1,
                                          i % key_operand::fields);
            }
            if constexpr (staged_format<key_format>) keys[k] = ranges[i][k / 2].decode(keys[k]);
          }
          const uint2 query = queries_[chunks * packing + i];
          multiply_add<typename key_operand::type>(logits.fragments[index], keys, query.x, query.y);
        }
      }
    }
  }

  /// The few keys that are still in f16 go straight from global memory to registers.
  __device__ void score_staged(logits_type& logits, const subtile* step, int head) const noexcept {
    const key_staging& staging = layer_.staging;
#pragma unroll
    for (int index = 0; index < subtiles; ++index) {
      const half* row = staging.keys.row(step[index].staged, head,
                                         (step[index].position & (staging.part_tokens - 1)) + fragment_row());
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const uint2 early = read_slice(row, slice);
        const uint2 late = read_slice(row + 8 * staging.keys.strides.token, slice);
        multiply_add<half>(logits.fragments[index], {early.x, late.x, early.y, late.y}, queries_[slice].x,
                           queries_[slice].y);
      }
    }
  }

  __device__ void accumulate(const float (&weights)[4], stage& codes, int index) noexcept {
    using operand = typename value_operand::type;
    constexpr int packing = value_operand::packing;
    const std::uint32_t early = transpose(pack<operand>(weights[0], weights[1]));
    const std::uint32_t late = transpose(pack<operand>(weights[2], weights[3]));
#pragma unroll
    for (int chunks = 0; chunks < slices / packing; ++chunks) {
      std::uint32_t words[4];
      codes.values.codes.template load<matrix_order::across_first, true>(words, index * subtile_keys, chunks);
#pragma unroll
      for (int i = 0; i < packing; ++i) {
        std::uint32_t values[4];
#pragma unroll
        for (unsigned k = 0; k < 4; ++k) {
          if constexpr (packing == 1) {
            values[k] = words[k];
          } else {
            values[k] = value_operand::pair(words[k / 2 * 2 + i / value_operand::fields], k % 2, k % 2 + 2,
                                            i % value_operand::fields);
          }
        }
        multiply_add<operand>(softmax_.values().fragments[chunks * packing + i], values, early, late);
      }
    }
  }

  __device__ void write_results() {
    __syncwarp();
    const partial_softmaxes own{own_.results, query_floats};
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const vector<float, 2> head{{softmax_.maximum(query), softmax_.sum(query)}};
      if (values_type::is_first()) store_vector(own.maximum_and_sum(values_type::query_of(query)), head);
    }
    constexpr int fields = value_operand::fields;
    const int field_width = layer_.second.width / fields;
    for_each(softmax_.values(), [&](float value, int query, int column) {
      const int channel = value_operand::packing == 1 ? values_type::column_of(column)
                                                      : column / 2 / fields * 16 + column % 2 + 2 * fragment_row();
      float* field = own.values(values_type::query_of(query)) + column / 2 % fields * field_width;
      if (fields == 1 || channel < field_width) field[channel] = value * softmax_.output_scale();
    });
    constexpr int stride = sizeof(warp_state) / sizeof(float);
    merger<threads, 1, 8>(job_, piece_).finish_piece({state_of(0).results, query_floats}, Tuning.warps, stride);
  }

  const Layer& layer_;
  const attention_job& job_;
  const piece& piece_;
  warp_state& own_;
  uint2 queries_[slices]{};
  warp_softmax<logits_type, values_type, Tuning.step_keys, scaled_format<value_format>, takes> softmax_;
};

}  // namespace kvcache::detail::cuda
