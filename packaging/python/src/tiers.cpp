// Tiers and saved sequences.

#include <nanobind/stl/filesystem.h>

#include <kvcache/tiers.hpp>
#ifndef KVCACHE_WITHOUT_REMOTE
#include <kvcache/tier/remote_store.hpp>
#endif

#include "handles.hpp"
#include "record.hpp"
#include "requests.hpp"

namespace kvcache::python {
namespace {

using std::chrono::milliseconds;

/// Tiers drive their cache, so they share its lock.
class tiers_handle {
 public:
  tiers_handle(cache_handle& cache, const model_identity& identity, double timeout, double rest, double longest_load)
      : cache_(cache), owner_(nb::find(cache)) {
    const tiers_config config{identity, from_seconds<milliseconds>("timeout", timeout),
                              from_seconds<milliseconds>("rest", rest),
                              from_seconds<milliseconds>("longest_load", longest_load)};
    tiers_ = std::make_unique<tiers>(*cache.use(), config);
  }
  tiers_handle(const tiers_handle&) = delete;
  tiers_handle& operator=(const tiers_handle&) = delete;
  ~tiers_handle() {
    const auto held = cache_.use();
    tiers_.reset();
  }

  /// Returns `call(tiers)`, which runs without the GIL.
  auto run(const auto& call) {
    const auto held = cache_.use();
    const nb::gil_scoped_release released;
    return call(*tiers_);
  }

  [[nodiscard]] bool is_on_cuda() const noexcept { return cache_.place.cuda_index != device::host; }

 private:
  cache_handle& cache_;
  nb::object owner_;
  std::unique_ptr<tiers> tiers_;
};

void add_host_store(tiers_handle& self, host_store_config config) {
#ifndef KVCACHE_WITHOUT_CUDA
  if (self.is_on_cuda() && config.bytes > 0) config.memory = pinned_memory(config.bytes);
#endif
  self.run([&](tiers& chain) { chain.add(host_store(std::move(config))); });
}

template <class Store, class Config>
void add_store(tiers_handle& self, const Config& config) {
  self.run([&](tiers& chain) { chain.add(Store(config)); });
}

void bind_stores(nb::module_& module, nb::class_<tiers_handle>& type) {
  record<host_store_config>(module, "HostStore", "Keeps blocks in host memory, which is pinned for a cache on CUDA.")
      .def(
          "__init__", [](host_store_config* self, std::size_t bytes) { new (self) host_store_config{.bytes = bytes}; },
          "bytes"_a)
      .field("bytes", &host_store_config::bytes);
  record<disk_store_config>(module, "DiskStore", "Keeps a file for each block.")
      .def(nb::init<std::filesystem::path, std::uint64_t>(), "folder"_a, "bytes"_a)
      .field("folder", &disk_store_config::folder)
      .field("bytes", &disk_store_config::bytes);
  type.def("add", add_host_store, "store"_a, "Add the fastest first, and all before the first transfer.")
      .def("add", add_store<disk_store, disk_store_config>, "store"_a);
#ifndef KVCACHE_WITHOUT_REMOTE
  nb::class_<remote_store_config>(module, "RemoteStore", "Keeps blocks in Valkey or Redis.")
      .def(
          "__init__",
          [](remote_store_config* self, const std::string& url, double timeout, const std::string& ca_file,
             const std::string& certificate_file, const std::string& key_file, const std::string& server_name) {
            new (self) remote_store_config{
                url, from_seconds<milliseconds>("timeout", timeout), ca_file, certificate_file, key_file, server_name};
          },
          "url"_a, nb::kw_only(), "timeout"_a = std::chrono::duration<double>(remote_store_config().timeout).count(),
          "ca_file"_a = "", "certificate_file"_a = "", "key_file"_a = "", "server_name"_a = "");
  type.def("add", add_store<remote_store, remote_store_config>, "store"_a);
#endif
}

void bind_chain(nb::module_& module) {
  record<tier_statistics>(module, "TierStatistics", "Totals for one store.")
      .field("name", &tier_statistics::name)
      .field("loaded_blocks", &tier_statistics::loaded_blocks)
      .field("stored_blocks", &tier_statistics::stored_blocks)
      .field("lost_blocks", &tier_statistics::lost_blocks)
      .field("errors", &tier_statistics::errors)
      .field("last_error", &tier_statistics::last_error);
  nb::class_<prefix_load>(module, "PrefixLoad", "A prefix on its way into the pool. Dropping this cancels it.")
      .def("is_done", &prefix_load::is_done)
      .def("loaded_tokens", &prefix_load::loaded_tokens);

  const tiers_config usual;
  const auto seconds = [](milliseconds time) { return std::chrono::duration<double>(time).count(); };
  nb::class_<tiers_handle> type(module, "Tiers", "Moves a cache's blocks to and from a chain of stores.");
  type.def(nb::init<cache_handle&, const model_identity&, double, double, double>(), "cache"_a, "identity"_a,
           nb::kw_only(), "timeout"_a = seconds(usual.timeout), "rest"_a = seconds(usual.rest),
           "longest_load"_a = seconds(usual.longest_load))
      .def(
          "poll", [](tiers_handle& self) { return self.run([](tiers& chain) { return chain.poll(); }); },
          "Moves transfers along, between steps. Returns whether any is unfinished.")
      .def(
          "wait", [](tiers_handle& self) { self.run([](tiers& chain) { chain.wait(); }); }, "Waits for all transfers.")
      .def("statistics", [](tiers_handle& self) { return self.run([](tiers& chain) { return chain.statistics(); }); });
  def_request<tiers_handle&, const tokens&>(
      type, "fetch", "Starts to load the full blocks of a prompt that the pool lacks.",
      [](tiers_handle& self, const tokens& prompt, const request_options& options) {
        return self.run([&](tiers& chain) { return chain.fetch(prompt, options); });
      },
      "prompt"_a);
  def_request<tiers_handle&, const tokens&>(
      type, "store", "Starts to copy the cached full blocks of these tokens to every store that lacks them.",
      [](tiers_handle& self, const tokens& ids, const request_options& options) {
        self.run([&](tiers& chain) { chain.store(ids, options); });
      },
      "tokens"_a);
  bind_stores(module, type);
}

/// Binds `call(cache, arguments..., owner)`, with the owner's fields as arguments. It runs without the GIL.
template <class... Arguments>
auto as_owner(auto call) {
  return [call](cache_handle& self, Arguments... arguments, const model_identity& identity, const text& salt,
                const text& adapter) {
    const sequence_owner owner{identity, view_of(salt), view_of(adapter)};
    const auto cache = self.use();
    const nb::gil_scoped_release released;
    return call(*cache, arguments..., owner);
  };
}

void bind_saved_sequences(nb::module_& module) {
  using path = std::filesystem::path;
  const auto def = [&](const char* name, const char* doc, auto call, const auto&... names) {
    module.def(name, call, "cache"_a, names..., "identity"_a, nb::kw_only(), "salt"_a = "", "adapter"_a = "", doc);
  };
  def(
      "save_sequence", "Copies all that a sequence holds, but for its token ids.",
      [](cache_handle& self, sequence_id id, const model_identity& identity, const text& salt, const text& adapter) {
        const auto save = as_owner<sequence_id>([](auto&... arguments) { return save_sequence(arguments...); });
        const std::vector<std::byte> saved = save(self, id, identity, salt, adapter);
        return nb::bytes(saved.data(), saved.size());
      },
      "id"_a);
  def("save_sequence", "The same, to a file.",
      as_owner<sequence_id, const path&>([](any_cache& cache, sequence_id id, const path& file,
                                            const sequence_owner& owner) { save_sequence(cache, id, owner, file); }),
      "id"_a, "path"_a);
  def(
      "restore_sequence", "Starts a sequence that goes on as the saved one would. None if there is no room.",
      [](cache_handle& self, const nb::bytes& saved, const model_identity& identity, const text& salt,
         const text& adapter) {
        using bytes = std::span<const std::byte>;
        const auto restore = as_owner<bytes>([](auto&... arguments) { return restore_sequence(arguments...); });
        return restore(self, std::as_bytes(std::span(saved.c_str(), saved.size())), identity, salt, adapter);
      },
      "saved"_a);
  def("restore_sequence", "The same, from a file.",
      as_owner<const path&>([](auto&... arguments) { return restore_sequence(arguments...); }), "path"_a);
}

}  // namespace

void bind_tiers(nb::module_& module) {
  const nb::exception<store_error> error(module, "StoreError", PyExc_RuntimeError);
  record<model_identity>(module, "ModelIdentity", "It must change with all that changes the keys, such as the weights.")
      .def(nb::init<std::string, int, int>(), "model"_a, "shard"_a = 0, "shards"_a = 1)
      .field("model", &model_identity::model)
      .field("shard", &model_identity::shard)
      .field("shards", &model_identity::shards);
  bind_chain(module);
  bind_saved_sequences(module);
}

}  // namespace kvcache::python
