#include "files/text_file.hpp"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <stdexcept>

namespace files {
namespace {

std::string name_of(const std::string& path) { return path == "-" ? "standard input" : path; }

/// Unless `bytes` are the whole file, a character that is cut off at their end is dropped.
std::string to_utf8(std::string bytes, const std::string& path, bool is_whole) {
  const bool is_wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const std::unique_ptr<void, int (*)(iconv_t)> converter(::iconv_open("UTF-8", is_wide ? "UTF-16" : "UTF-8"),
                                                          ::iconv_close);
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  if (::iconv(converter.get(), &from, &unread, &to, &room) == SIZE_MAX && (is_whole || errno != EINVAL)) {
    throw std::runtime_error(name_of(path) + " is not UTF-8 or UTF-16 text, at byte " +
                             std::to_string(bytes.size() - unread) + ": save it as UTF-8");
  }
  text.resize(text.size() - room);
  if (text.find('\0') != std::string::npos)
    throw std::runtime_error(name_of(path) + " is not text, since it has a zero byte: save it as UTF-8");
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

std::string read_bytes(const std::string& path, std::size_t max_bytes) {
  std::ifstream opened;
  if (path != "-") opened.open(path, std::ios::binary);
  std::istream& file = path == "-" ? std::cin : opened;
  std::string bytes;
  for (std::string part(1 << 16, '\0'); bytes.size() < max_bytes && file;) {
    file.read(part.data(), static_cast<std::streamsize>(std::min(part.size(), max_bytes - bytes.size())));
    bytes.append(part, 0, static_cast<std::size_t>(file.gcount()));
  }
  if (file.bad() || (file.fail() && !file.eof()))
    throw std::runtime_error("cannot read " + name_of(path) + ": " + std::strerror(errno));
  return bytes;
}

std::string as_text(std::string bytes, const std::string& path, bool is_whole) {
  std::string text;
  char previous = 0;
  for (const char byte : to_utf8(std::move(bytes), path, is_whole)) {
    if (byte != '\n' || previous != '\r') text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  return text;
}

}  // namespace

std::string read_text(const std::string& path, std::size_t max_bytes) {
  return as_text(read_bytes(path, max_bytes), path, false);
}

std::string read_whole_text(const std::string& path, std::size_t max_mib) {
  const std::size_t max_bytes = max_mib << 20U;
  const auto refuse_over = [&](std::uintmax_t bytes) {
    if (bytes > max_bytes)
      throw std::runtime_error(name_of(path) + " is over the limit of " + std::to_string(max_mib) + " MiB");
  };
  std::error_code is_stream;
  if (const std::uintmax_t size = std::filesystem::file_size(path, is_stream); !is_stream) refuse_over(size);
  const std::string bytes = read_bytes(path, max_bytes + 1);
  refuse_over(bytes.size());
  return as_text(bytes, path, true);
}

}  // namespace files
