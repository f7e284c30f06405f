// Generated traces, for the kinds of traffic that a reclaim order must not be bad at.

#include <algorithm>
#include <cmath>
#include <random>

#include "replay/trace.hpp"

namespace replay {
namespace {

constexpr double minute = 60'000;
constexpr int id_tokens = trace_units{}.tokens_per_id;

class generator {
  using prefix = std::vector<std::int32_t>;

 public:
  explicit generator(std::uint32_t seed) : random_(seed) {}

  /// People return after minutes, the more surely the longer they have stayed.
  void chat(double start, double length) {
    const prefix system = fresh(1);
    for (int count = 0; count < static_cast<int>(length / 700); ++count) {
      prefix talk = system;
      double time = start + length * uniform();
      for (int turn = 0; turn < 30 && (turn == 0 || uniform() < 0.9 - 0.5 / turn); ++turn) {
        extend(talk, spread(1, turn == 0 ? 24 : 6));
        add(time, talk, spread(20, 1500));
        time += spread(15'000, 900'000);
      }
    }
  }

  /// Long runs of tool calls, seconds apart, that end for good.
  void agents(double start, double length) {
    const std::vector<prefix> tools{fresh(8), fresh(12), fresh(20)};
    for (int count = 0; count < static_cast<int>(length / 7000); ++count) {
      prefix run = tools[random_() % tools.size()];
      double time = start + length * uniform();
      for (int step = spread(4, 60); step > 0; --step, time += spread(2000, 200'000)) {
        extend(run, spread(1, 8));
        add(time, run, spread(20, 400));
      }
    }
  }

  /// Single questions about documents, a few of which are far more popular.
  void documents(double start, double length) {
    std::vector<prefix> library(2000);
    for (prefix& document : library) document = fresh(spread(6, 60));
    for (int count = 0; count < static_cast<int>(length / 400); ++count) {
      prefix question = library[static_cast<std::size_t>(spread(1, 2000) - 1)];
      extend(question, spread(1, 3) - 1);
      add(start + length * uniform(), question, spread(50, 600));
    }
  }

  /// A batch job that reads one corpus in order again and again, among prompts that never return.
  void scan(double start, double length) {
    std::vector<prefix> corpus(300);
    for (prefix& document : corpus) document = fresh(spread(10, 40));
    for (std::size_t count = 0; static_cast<double>(count) < length / 800; ++count) {
      const double time = start + 800 * static_cast<double>(count);
      add(time, corpus[count % corpus.size()], spread(10, 100));
      if (count % 2 == 0) add(time + 400, fresh(spread(10, 40)), spread(10, 100));
    }
  }

  /// 1,000 requests at once, of up to 4,096 tokens each with their answers.
  void burst() {
    for (int count = 0; count < 1000; ++count) {
      const int input = spread(64, 3072);
      requests_.push_back({0, input, spread(32, 1024), fresh(input / id_tokens)});
    }
  }

  trace finish() { return by_arrival(requests_); }

 private:
  // The standard's distributions differ between libraries.
  double uniform() { return static_cast<double>(random_()) / 0x1p32; }
  /// Even in its logarithm.
  int spread(int least, int most) { return static_cast<int>(least * std::pow((most + 1.0) / least, uniform())); }

  void extend(prefix& ids, int count) {
    while (count-- > 0) ids.push_back(next_id_++);
  }
  prefix fresh(int count) {
    prefix ids;
    extend(ids, count);
    return ids;
  }
  void add(double time, const prefix& ids, int answer) {
    requests_.push_back({time, static_cast<int>(ids.size()) * id_tokens + spread(1, id_tokens - 1), answer, ids});
  }

  std::mt19937 random_;
  std::int32_t next_id_ = 0;
  trace requests_;
};

}  // namespace

trace generate(const std::string& workload, std::uint32_t seed) {
  generator made(seed);
  if (workload == "chat") made.chat(0, 60 * minute);
  if (workload == "agents") made.agents(0, 60 * minute);
  if (workload == "documents") made.documents(0, 60 * minute);
  if (workload == "scan") made.scan(0, 60 * minute);
  if (workload == "h200") made.burst();
  if (workload == "shifting") {
    made.scan(0, 20 * minute);
    made.agents(20 * minute, 20 * minute);
    made.documents(40 * minute, 20 * minute);
    made.chat(60 * minute, 20 * minute);
  }
  return made.finish();
}

}  // namespace replay
