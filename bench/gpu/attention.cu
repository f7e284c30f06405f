// Times `attend` and `write` on the GPU, beside the card's bandwidth and FlashInfer. Prints a line of JSON for each
// case as it ends, and a table on standard error. With --smoke it runs every case at a tiny size.
// docs/performance.md gives the method.

#include <cstdio>
#include <kvcache/interop/export_table.cuh>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "emulator/emulator.hpp"
#include "flashinfer.cuh"
#include "workload.cuh"

namespace bench {
namespace {

using namespace kvcache;

struct timed_case {
  std::string kind;  // decode, ragged, selective, prefill, latent or write
  std::string format;
  batch_shape shape;
};

struct setting {
  cuda_context& gpu;
  const race& track;
  std::int64_t rotation_bytes;
};

template <class Storage>
constexpr bool is_exportable = !scaled_format<typename Storage::second_format>;

template <class Storage>
[[maybe_unused]] paged_batch exported(const workload<Storage>& work, cuda_context& gpu) {
  const auto layer = work.layer(0);
  const std::int64_t rows = work.batch().rows.size();
  using numbers = device_array<std::int32_t>;
  paged_batch batch{.stream = gpu.stream(),
                    .rows = static_cast<std::uint32_t>(rows),
                    .query_heads = static_cast<std::uint32_t>(layer.query_heads),
                    .kv_heads = static_cast<std::uint32_t>(layer.kv_heads),
                    .block_size = static_cast<std::uint32_t>(layer.block_size),
                    .is_fp8 = sizeof(*layer.first.codes) == 1,
                    .indptr = numbers(rows + 1),
                    .indices = numbers(layer.blocks),
                    .last_page_len = numbers(rows),
                    .qo_indptr = numbers(rows + 1),
                    .kv_len_arr = numbers(rows),
                    .first_strides = layer.first.strides,
                    .second_strides = layer.second.strides,
                    .planes = {}};
  export_table(gpu, work.cache(), 0,
               flashinfer_table{batch.indptr.span(), batch.indices.span(), batch.last_page_len.span(),
                                batch.qo_indptr.span(), batch.kv_len_arr.span()});
  for (int index = 0; index < work.layers(); ++index)
    batch.planes.emplace_back(work.layer(index).first.codes, work.layer(index).second.codes);
  return batch;
}

void report(const timed_case& one, const std::vector<contender>& contenders, const race_result& result, double bytes) {
  const model_shape& model = one.shape.model;
  double pairs = 0;
  for (const int length : one.shape.lengths) pairs += one.shape.tokens * (length - (one.shape.tokens - 1) / 2.0);
  pairs *= one.shape.reading.share;
  const int widths = model.head_size + (model.value_size != 0 ? model.value_size : model.head_size);
  const double teraflops = one.kind == "write" ? 0 : 2 * pairs * model.query_heads * widths / result.seconds[0] / 1e12;
  const double share = bytes / result.seconds[0] / result.bytes_a_second;
  const auto sequences = one.shape.lengths.size();
  const int context = std::ranges::max(one.shape.lengths);

  std::printf(R"({"kind": "%s", "format": "%s", "query_heads": %d, "sequences": %zu, "context": %d, "tokens": %d, )"
              R"("read_share": %.3f, "microseconds": %.2f, "card_gb_per_s": %.1f, )"
              R"("share_of_bandwidth": %.3f, "teraflops": %.1f)",
              one.kind.c_str(), one.format.c_str(), model.query_heads, sequences, context, one.shape.tokens,
              one.shape.reading.share, result.seconds[0] * 1e6, result.bytes_a_second / 1e9, share, teraflops);
  std::fprintf(stderr, "%-10s%-13s%4d heads%4zu x %4d of %-6d%8.1f us%6.1f%% of %.0f GB/s%5.0f TFLOP/s",
               one.kind.c_str(), one.format.c_str(), model.query_heads, sequences, one.shape.tokens, context,
               result.seconds[0] * 1e6, share * 100, result.bytes_a_second / 1e9, teraflops);
  if (one.shape.reading.is_on()) std::fprintf(stderr, "  at a read share of %g", one.shape.reading.share);
  if (one.kind == "selective") {
    std::printf(R"(, "full_read_microseconds": %.2f, "speed_against_full_read": %.3f})"
                "\n",
                result.seconds[1] * 1e6, result.speeds[1]);
    std::fprintf(stderr, "%6.2fx %s", result.speeds[1], contenders[1].name.c_str());
  } else if (contenders.size() == 1) {
    std::puts(R"(, "flashinfer_microseconds": null})");
  } else {
    const auto best = static_cast<std::size_t>(std::min_element(result.seconds.begin() + 1, result.seconds.end()) -
                                               result.seconds.begin());
    std::printf(R"(, "flashinfer_microseconds": %.2f, "flashinfer_kernel": "%s", "speed_against_flashinfer": %.3f})"
                "\n",
                result.seconds[best] * 1e6, contenders[best].name.c_str(), result.speeds[best]);
    std::fprintf(stderr, "%6.2fx %s", result.speeds[best], contenders[best].name.c_str());
  }
  std::fputs("\n", stderr);
  std::fflush(stdout);
}

template <class Storage>
void time_write(const timed_case& one, const setting& at) {
  const workload<Storage> work(at.gpu, one.shape, at.rotation_bytes);
  std::vector<contender> contenders{{"kvcache", [&](int layer) { work.write(layer); }}};
#ifdef KVCACHE_WITH_FLASHINFER
  std::optional<paged_batch> batch;
  if constexpr (std::is_same_v<Storage, kv<f16>>) {
    batch = exported(work, at.gpu);
    contenders.push_back(flashinfer_write(*batch, work.first_inputs().data(), work.second_inputs().data()));
  }
#endif
  const double bytes = static_cast<double>(work.batch().tokens()) * work.token_bytes() +
                       2 * static_cast<double>(work.second_inputs().size_bytes());
  report(one, contenders, at.track.run(contenders, work.layers()), bytes);
}

/// Every contender's output is first checked against that of our kernel for floats.
template <class Storage>
void time_attend(const timed_case& one, const setting& at) {
  const workload<Storage> work(at.gpu, one.shape, at.rotation_bytes);
  const std::int64_t heads = work.batch().tokens() * one.shape.model.query_heads;
  const std::int64_t count = heads * work.layer(0).key_size();
  const auto queries = noise<kvcache::half>(count, 2, at.gpu.stream());
  const device_array<kvcache::half> output(heads * work.layer(0).value_size());
  const device_array<float> exact(std::ssize(output.span()));
  attend(at.gpu, work.layer(0), work.batch(), noise<float>(count, 2, at.gpu.stream()).span(), exact.span());

  const std::vector<float> expected = exact.download();
  const auto check = [&](const contender& checked) {
    if (const double error = error_of(checked, output, expected); !(error < 2e-3))
      throw std::runtime_error(checked.name + " has a relative error of " + std::to_string(error));
  };

  std::vector<contender> contenders{
      {"kvcache", [&](int layer) { attend(at.gpu, work.layer(layer), work.batch(), queries.span(), output.span()); }}};
  // In a graph, and behind two writes, so that a kernel which started too early would show.
  const replay step(at.gpu.stream(), [&] {
    work.spoil(0);
    work.write(0);
    contenders[0].run(0);
  });
  check({"kvcache", [&](int /*layer*/) { static_cast<void>(step.seconds(1)); }});
  const double bytes = static_cast<double>(work.total(one.shape)) * work.read_bytes();

  if (one.shape.reading.is_on()) {
    contenders.push_back({"the full read", [&](int index) {
                            auto layer = work.layer(index);
                            layer.summaries = {};
                            attend(at.gpu, layer, work.batch(), queries.span(), output.span());
                          }});
    report(one, contenders, at.track.run(contenders, work.layers()), bytes);
    return;
  }

#ifdef KVCACHE_WITH_FLASHINFER
  std::optional<paged_batch> batch;
  if constexpr (is_exportable<Storage>) {
    batch = exported(work, at.gpu);
    try {
      for (const contender& peer :
           (Storage::is_latent ? flashinfer_latent : flashinfer_attention)(*batch, queries.data(), output.data())) {
        // Its other kernels need a cooperative launch, or share memory more loosely than the emulator allows.
        if (emulator::is_present() && !peer.name.ends_with("CUDA cores")) continue;
        check(peer);
        contenders.push_back(peer);
      }
    } catch (const std::exception& error) {
      std::fprintf(stderr, "warning: FlashInfer is left out of %s: %s\n", one.kind.c_str(), error.what());
      contenders.resize(1);
    }
  }
#endif
  report(one, contenders, at.track.run(contenders, work.layers()), bytes);
}

void run(const timed_case& one, const setting& at) {
  const auto with = [&]<class Format>(Format /*format*/) {
    (one.kind == "write" ? time_write<kv<Format>> : time_attend<kv<Format>>)(one, at);
  };
  if (one.kind == "latent") return time_attend<latent<f16>>(one, at);
  if (one.format == "f16") return with(f16());
  if (one.format == "int8") return with(int8());
  if (one.format == "int4") return with(kvcache::int4());
  one.format == "fp8-e4m3" ? with(fp8_e4m3()) : with(unscaled<fp8_e4m3>());
}

/// Sizes are divided by `shrink`.
std::vector<timed_case> all_cases(int shrink) {
  const model_shape grouped{.layers = 1, .query_heads = 32, .kv_heads = 8, .head_size = 128};
  const auto batch = [&](int sequences, int context, int tokens, const model_shape& model) {
    return batch_shape{model,
                       std::vector(static_cast<std::size_t>(detail::ceil_div(sequences, shrink)), context / shrink),
                       std::min(tokens, std::max(tokens / shrink, 32))};
  };
  batch_shape ragged = batch(64, 16384, 1, grouped);  // from 1/256 of the longest, evenly in the logarithm
  for (double place = 0; int& length : ragged.lengths)
    length = 1 + static_cast<int>((length - 1) * std::exp2(-place++ / 8));
  std::shuffle(ragged.lengths.begin(), ragged.lengths.end(), std::mt19937(1));

  std::vector<timed_case> cases;
  const auto add = [&](const char* kind, const batch_shape& shape) {
    for (const char* format : {"f16", "int8", "fp8-e4m3", "fp8-unscaled", "int4"})
      cases.push_back({kind, format, shape});
  };
  add("decode", batch(64, 4096, 1, grouped));
  add("decode", batch(1, 32768, 1, grouped));
  add("decode", batch(1, 1024, 1, grouped));
  add("ragged", ragged);
  add("prefill", batch(4, 4096, 4096, grouped));
  add("prefill", batch(1, 8192, 512, grouped));
  add("write", batch(4, 4096, 4096, grouped));
  add("write", batch(64, 1000, 1, grouped));
  const auto add_selective = [&](const char* kind, batch_shape shape, float share) {
    shape.reading = {.share = share, .min_tokens = 256 / shrink};
    for (const char* format : {"f16", "int4"}) cases.push_back({kind, format, shape});
  };
  const int long_context = std::max(32768, 512 * shrink);  // even when shrunk, it has runs to choose among
  for (const float share : {0.25F, 0.125F}) {
    add_selective("selective", batch(8, long_context, 1, grouped), share);
    add_selective("selective", batch(1, long_context, 1, grouped), share);
  }
  add_selective("write", batch(1, 4096, 4096, grouped), 0.25F);
  add_selective("write", batch(64, 4096, 1, grouped), 0.25F);  // every token ends a run, which is then summarized
  for (const int heads : {16, 128}) {
    const model_shape model{.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = 576, .value_size = 512};
    cases.push_back({"latent", "f16", batch(64, 4096, 1, model)});
    cases.push_back({"latent", "f16", batch(1, 32768, 1, model)});
  }
  return cases;
}

/// False if a case failed. The others still run.
bool run_all(std::string_view wanted) {
  const bool is_smoke = wanted == "--smoke";
  const std::int64_t rotation_bytes = is_smoke ? 1 << 16 : std::int64_t{2} << 30U;
  cuda_context gpu(cudaStreamPerThread);
  const race track(gpu.stream(), rotation_bytes, is_smoke ? 1 : 7, is_smoke ? 1 : 5);
  bool all_ran = true;
  for (const timed_case& one : all_cases(is_smoke ? 128 : 1)) {
    if (!is_smoke && !wanted.empty() && one.kind != wanted) continue;
    try {
      run(one, {gpu, track, rotation_bytes});
    } catch (const std::exception& error) {
      std::fprintf(stderr, "error: %s in %s: %s\n", one.kind.c_str(), one.format.c_str(), error.what());
      all_ran = false;
    }
  }
  return all_ran;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::string_view wanted = argc == 2 ? argv[1] : "";
  constexpr std::string_view known[] = {"", "--smoke", "decode", "ragged", "selective", "prefill", "latent", "write"};
  if (argc > 2 || std::ranges::find(known, wanted) == std::end(known)) {
    std::fputs("usage: bench_gpu [decode | ragged | selective | prefill | latent | write | --smoke]\n", stderr);
    return 2;
  }
  try {
    return bench::run_all(wanted) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
