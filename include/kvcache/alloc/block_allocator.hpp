#pragma once

#include <concepts>
#include <cstddef>
#include <optional>

#include "kvcache/core/ids.hpp"

namespace kvcache {

/// Chooses which free block is used next. Built from the number of blocks, all of them free.
template <class Allocator>
concept block_allocator = std::constructible_from<Allocator, std::size_t> && std::movable<Allocator> &&
                          requires(Allocator allocator, const Allocator& reader, block_id block) {
                            // Empty when every block is taken.
                            { allocator.take() } noexcept -> std::same_as<std::optional<block_id>>;
                            { allocator.give_back(block) } noexcept;
                            { reader.available() } noexcept -> std::same_as<std::size_t>;
                          };

}  // namespace kvcache
