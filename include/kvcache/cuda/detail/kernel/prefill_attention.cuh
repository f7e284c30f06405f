#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/cuda/detail/kernel/merge.cuh"
#include "kvcache/cuda/detail/kernel/step_buffers.cuh"
#include "kvcache/cuda/detail/kernel/warp_softmax.cuh"

namespace kvcache::detail::cuda {

struct prefill_tuning {
  int first_width;  ///< The widest planes that the kernel takes.
  int second_width;
  int query_warps;    ///< Warps that divide the queries among them.
  int channel_warps;  ///< Warps that share their queries, and divide the channels among them.
  int tiles;          ///< Tiles of 16 queries in each warp.
  int step_keys;
  int stages;
  int resident_blocks;
  bool takes_bias = true;  ///< Whether the kernel has registers to spare for a mask or ALiBi.
};

/// Attention for 16 to 128 queries, as in a prompt or among the heads of latent attention. The whole thread block
/// works on one step at a time.
template <class Layer, prefill_tuning Tuning>
class prefill_attention {
  using storage = typename Layer::storage;
  static constexpr bool is_latent = storage::is_latent;
  using value_format = std::conditional_t<is_latent, typename storage::first_format, typename storage::second_format>;

  static constexpr int warps = Tuning.query_warps * Tuning.channel_warps;
  static constexpr int tiles = Tuning.tiles;
  static constexpr int queries = 16 * tiles * Tuning.query_warps;
  static constexpr int subtiles = Tuning.step_keys / subtile_keys;
  static constexpr int key_width = Tuning.first_width + (is_latent ? Tuning.second_width : 0);
  static constexpr int own_values = (is_latent ? Tuning.first_width : Tuning.second_width) / Tuning.channel_warps;
  static constexpr int query_floats = partial_softmaxes::floats_for(own_values * Tuning.channel_warps);

  // A list is for one token, and only latent attention has heads enough to fill a tile with one.
  static constexpr features bias_level = Tuning.takes_bias ? features::bias : features::plain;
  static constexpr features level = is_latent ? features::lists : bias_level;

  using list_type = subtile_list<Tuning.step_keys, warps, level>;
  using logits_type = query_major<tiles, Tuning.step_keys>;
  using values_type = query_major<tiles, own_values>;
  using buffers_type = step_buffers<Layer, Tuning.first_width, Tuning.second_width, Tuning.step_keys, Tuning.stages,
                                    warps * warp_threads>;
  static_assert(Tuning.stages < list_type::batch);

  struct shared_state {
    shared_matrix<queries, key_width / 8> query_matrix;
    buffers_type buffers;
    list_type list;
    // Each warp's part of the products, where several share a query.
    vector<float, 4> products[Tuning.channel_warps == 1 ? 1 : warps * warp_threads * tiles * 2 * subtiles];
  };

 public:
  static constexpr int architecture = 80;
  static constexpr features takes = level;
  static constexpr int threads = warps * warp_threads;
  static constexpr int resident_blocks = Tuning.resident_blocks;
  static constexpr int step_keys = Tuning.step_keys;
  static constexpr int overhead_keys = 128;
  static constexpr int min_keys = 128 + 2 * queries;
  static constexpr std::size_t shared_bytes = greater(sizeof(shared_state), sizeof(float) * queries * query_floats);

  [[nodiscard]] static int tile_queries(const Layer& /*layer*/) noexcept { return queries; }
  [[nodiscard]] static bool can_scatter(const attention_job& job) noexcept {
    return scatters_keys<Layer> && job.arguments.bias.empty();
  }

  __device__ prefill_attention(const Layer& layer, const attention_job& job, const piece& part) noexcept
      : layer_(layer), job_(job), piece_(part), softmax_(job, part, first_query()) {}

  __device__ void run() {
    constexpr int lead = buffers_type::lead;
    const position_range& steps = piece_.steps;
    list_type& list = shared().list;
    buffers_type& buffers = shared().buffers;

#pragma unroll 1
    for (int iteration = -lead; steps.begin + iteration < steps.end; ++iteration) {
      const subtile* step = list.of(iteration);
      if (iteration == 0 || (iteration > 0 && is_sinks(step->part) != is_sinks(list.of(iteration - 1)->part)))
        read_queries(step->part);
      if ((iteration + lead) % list_type::batch == 0) {
        list.look_up(layer_, job_, piece_, steps, 1, iteration + lead);
        if (iteration < 0) __syncthreads();
      }
      if (iteration >= 0) buffers.await(layer_, step, piece_.tile.kv_head, iteration);
      if (steps.begin + iteration + lead < steps.end)
        buffers.template fetch<takes>(layer_, job_, piece_, list.of(iteration + lead), iteration + lead);
      commit_copies();
      if (iteration >= 0 && step->seen != coverage::none &&
          (Tuning.channel_warps > 1 || first_query() < piece_.tile.queries))
        attend(buffers.ready(iteration), step, steps.begin + iteration);
    }
    write_results();
  }

 private:
  [[nodiscard]] __device__ static shared_state& shared() noexcept {
    return *static_cast<shared_state*>(shared_memory());
  }
  [[nodiscard]] __device__ static int first_query() noexcept {
    return Tuning.query_warps == 1 ? 0 : warp_index() / Tuning.channel_warps * 16 * tiles;
  }
  [[nodiscard]] __device__ static int channel_warp() noexcept { return warp_index() % Tuning.channel_warps; }

  /// Queries past the tile's last, and channels past the head's, are zeros.
  __device__ void read_queries(key_part part) const noexcept {
    constexpr int across = threads / queries < 4 ? 4 : threads / queries;
    const auto& tensor = job_.queries_for(part);
    __syncthreads();
#pragma unroll 1
    for (int query = thread_index() / across; query < queries; query += threads / across) {
      const query_place place = job_.place_of(piece_.tile, query);
      const half* row =
          static_cast<const half*>(tensor.data) + place.token * tensor.strides.token + place.head * tensor.strides.head;
      const auto read = [&]<class Format>(const plane_view<Format>& plane, int first_chunk, int chunks) {
#pragma unroll
        for (int first = 0; first < chunks; first += across) {
          const int chunk = first + thread_index() % across;
          vector<std::uint32_t, 4> words{};
          if (query < piece_.tile.queries && 8 * chunk < plane.width)
            words = bit_cast<decltype(words)>(load_vector<8>(row + 8 * chunk));
#pragma unroll
          for (std::uint32_t& word : words.at) word = as_operands<typename operands<Format>::type>(word, tensor.type);
          shared().query_matrix.at(query, first_chunk + chunk) = bit_cast<uint4>(words);
        }
        row += plane.width;
      };
      read(layer_.first, 0, Tuning.first_width / 8);
      if constexpr (is_latent) read(layer_.second, Tuning.first_width / 8, Tuning.second_width / 8);
    }
  }

  template <class Planes>
  __device__ void attend(Planes& planes, const subtile* step, int number) noexcept {
    logits_type logits;
    score(logits, planes.first, 0);
    if constexpr (is_latent) {
      logits_type rotary;
      score(rotary, planes.second, Tuning.first_width / 16);
      for_each(logits, [&](float& logit, int query, int key) { logit += rotary(query, key); });
    }
    if constexpr (Tuning.channel_warps > 1) add_up(logits);

    auto& values = planes.template get<!is_latent>();
    softmax_.weigh(logits, step, number, piece_.reports_mass && channel_warp() == 0,
                   [&](int key) { return values.scales[key]; });
#pragma unroll
    for (int index = 0; index < subtiles; ++index) accumulate(logits, values, index);
  }

  /// Adds queries · keys to `logits`, reading the queries from slice `first_slice` on. A *slice* is the 16 channels of
  /// one tensor-core product.
  template <class Format, int Width>
  __device__ static void score(logits_type& logits, operand_plane<Format, Width, Tuning.step_keys>& keys,
                               int first_slice) noexcept {
    constexpr int own_slices = Width / 16 / Tuning.channel_warps;
#pragma unroll
    for (int i = 0; i < own_slices; ++i) {
      const int slice = channel_warp() * own_slices + i;
      std::uint32_t query[tiles][4];
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile) {
        shared().query_matrix.template load<matrix_order::down_first>(query[tile], first_query() + 16 * tile,
                                                                      first_slice + slice);
      }
#pragma unroll
      for (int index = 0; index < subtiles; ++index) {
        std::uint32_t words[4];
        keys.numbers.codes.template load<matrix_order::across_first>(words, index * subtile_keys, slice);
#pragma unroll
        for (int k = 0; k < 2 * tiles; ++k) {
          multiply_add<typename operands<Format>::type>(logits.fragments[k / 2][2 * index + k % 2], query[k / 2],
                                                        words[k % 2 * 2], words[k % 2 * 2 + 1]);
        }
      }
    }
    if constexpr (scaled_format<Format>)
      for_each(logits,
               [&](float& logit, int /*query*/, int key) { logit *= keys.scales[logits_type::column_of(key)]; });
  }

  /// Sums the partial logits of the warps that share the queries. All add in the same order, and so get the same bits.
  __device__ static void add_up(logits_type& logits) noexcept {
    constexpr int fragments = tiles * 2 * subtiles;
    auto* parts = shared().products + (warp_index() - channel_warp()) * fragments * warp_threads + lane_index();
    const auto fragment = [&](int i) -> auto& { return logits.fragments[i / (2 * subtiles)][i % (2 * subtiles)]; };
#pragma unroll
    for (int i = 0; i < fragments; ++i) {
      parts[(channel_warp() * fragments + i) * warp_threads] = {
          {fragment(i)[0], fragment(i)[1], fragment(i)[2], fragment(i)[3]}};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Tuning.channel_warps * fragments; ++i) {
      const vector<float, 4> part = parts[i * warp_threads];
#pragma unroll
      for (int k = 0; k < 4; ++k)
        fragment(i % fragments)[k] = i < fragments ? part.at[k] : fragment(i % fragments)[k] + part.at[k];
    }
  }

  template <class Plane>
  __device__ void accumulate(const logits_type& weights, Plane& values, int index) noexcept {
    using operand = typename operands<value_format>::type;
    std::uint32_t packed[tiles][4];
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) {
      const float (&four)[4] = weights.fragments[i / 4][2 * index + i / 2 % 2];
      packed[i / 4][i % 4] = pack<operand>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int slice = 0; slice < own_values / 16; ++slice) {
      std::uint32_t words[4];
      values.numbers.codes.template load<matrix_order::down_first, true>(words, index * subtile_keys,
                                                                         channel_warp() * (own_values / 16) + slice);
#pragma unroll
      for (int k = 0; k < 2 * tiles; ++k) {
        multiply_add<operand>(softmax_.values().fragments[k / 2][2 * slice + k % 2], packed[k / 2], words[k % 2 * 2],
                              words[k % 2 * 2 + 1]);
      }
    }
  }

  __device__ void write_results() noexcept {
    const partial_softmaxes results{static_cast<float*>(shared_memory()), query_floats};
    __syncthreads();
#pragma unroll
    for (int own = 0; own < values_type::lane_queries; ++own) {
      const int query = first_query() + values_type::query_of(own);
      const vector<float, 2> head{{softmax_.maximum(own), softmax_.sum(own)}};
      if (channel_warp() == 0 && values_type::is_first()) store_vector(results.maximum_and_sum(query), head);
      float* values = results.values(query) + channel_warp() * own_values + fragment_column();
#pragma unroll
      for (int column = 0; column < values_type::lane_columns; column += 2) {
        store_vector(values + 4 * column,
                     vector<float, 2>{{softmax_.values()(own, column) * softmax_.output_scale(),
                                       softmax_.values()(own, column + 1) * softmax_.output_scale()}});
      }
    }
    merger<threads, 8, 2>(job_, piece_).finish_piece(results);
  }

  const Layer& layer_;
  const attention_job& job_;
  const piece& piece_;
  warp_softmax<logits_type, values_type, Tuning.step_keys, scaled_format<value_format>, takes,
               (operands<value_format>::packing > 1)>
      softmax_;
};

}  // namespace kvcache::detail::cuda
