#include "llm/safetensors.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <set>
#include <system_error>

namespace llm {
namespace {

using nlohmann::json;

std::shared_ptr<void> map_file(const std::filesystem::path& path, std::size_t size) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* memory = file < 0 ? MAP_FAILED : ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int error = errno;
  if (file >= 0) ::close(file);
  if (memory == MAP_FAILED) throw std::system_error(error, std::generic_category(), "cannot read " + path.string());
  return {memory, [size](void* mapped) { ::munmap(mapped, size); }};
}

std::set<std::string> shard_names(const json& index) {
  std::set<std::string> names;
  for (const json& name : index.at("weight_map")) {
    if (!name.is_string() || !model_files::is_plain_name(name.get<std::string>()))
      throw std::runtime_error("weight_map has " + name.dump().substr(0, 200) + ", which is not a plain file name");
    names.insert(name.get<std::string>());
  }
  return names;
}

}  // namespace

safetensors::safetensors(const model_files& files) {
  const std::string index = "model.safetensors.index.json";
  if (files.find("model.safetensors") || !files.find(index)) {
    add_file(files.path("model.safetensors"));
  } else {
    for (const std::string& shard : files.read_json(index, shard_names)) add_file(files.path(shard));
  }
}

void safetensors::add_file(const std::filesystem::path& path) {
  const std::size_t size = std::filesystem::file_size(path);
  const auto damaged = [&](const std::string& cause) {
    return std::runtime_error(path.string() + " is truncated or not a safetensors file: " + cause + ", but it has " +
                              std::to_string(size) + " bytes");
  };

  std::uint64_t header_size = 0;
  if (size < sizeof header_size) throw damaged("it must start with an 8-byte length");
  const std::span file(static_cast<const std::byte*>(mappings_.emplace_back(map_file(path, size)).get()), size);
  files_.push_back(file);
  std::memcpy(&header_size, file.data(), sizeof header_size);
  if (header_size > size - sizeof header_size)
    throw damaged("its header claims " + std::to_string(header_size) + " bytes");
  const auto* text = reinterpret_cast<const char*>(file.data() + sizeof header_size);
  const auto data = file.subspan(sizeof header_size + header_size);

  try {
    const json header = json::parse(text, text + header_size);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::array<std::size_t, 2>>();
      if (begin > end || end > data.size())
        throw damaged(name + " ends at byte " + std::to_string(end + size - data.size()));
      tensors_[name] = {entry.at("dtype"), entry.at("shape"), data.subspan(begin, end - begin)};
    }
  } catch (const json::exception& error) {
    throw std::runtime_error(path.string() + " has a damaged header: " + error.what());
  }
}

matrix safetensors::get(const std::string& name, const std::vector<std::size_t>& shape) const {
  static const std::map<std::string, number_type> types{
      {"F32", number_type::f32}, {"F16", number_type::f16}, {"BF16", number_type::bf16}};
  if (!contains(name)) throw std::runtime_error("the model's weights lack " + name);
  const tensor& found = tensors_.at(name);
  if (!types.contains(found.type))
    throw std::runtime_error(name + " is " + found.type + ", but only F32, F16 and BF16 weights are supported");
  if (found.shape != shape) {
    throw std::runtime_error(name + " has the shape " + json(found.shape).dump() + ", but config.json implies " +
                             json(shape).dump());
  }
  const matrix weights{found.bytes.data(), types.at(found.type), shape.size() == 2 ? shape.front() : 1, shape.back()};
  const std::size_t element = weights.type == number_type::f32 ? 4 : 2;
  if (found.bytes.size() != weights.rows * weights.columns * element ||
      reinterpret_cast<std::uintptr_t>(weights.data) % element != 0) {
    throw std::runtime_error("the bytes of " + name + " do not match its shape, or are not aligned");
  }
  return weights;
}

matrix safetensors::get_matrix(const std::string& name, std::size_t rows, std::size_t columns) const {
  return get(name, {rows, columns});
}

std::vector<float> safetensors::get_vector(const std::string& name, std::size_t size) const {
  const matrix row = get(name, {size});
  std::vector<float> values(size);
  row.read_rows(0, values);
  return values;
}

}  // namespace llm
