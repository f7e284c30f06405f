#pragma once

#include <cstdint>

#include "kvcache/core/error.hpp"
#include "kvcache/cuda/runtime.cuh"
#include "kvcache/view/layer_view.hpp"
#include "kvcache/view/tensor.hpp"

struct __half;         // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)

namespace kvcache::detail {

// Tensors may hold CUDA's own 16-bit types.
template <>
inline constexpr element_type element_type_of<::__half> = element_type::f16;
template <>
inline constexpr element_type element_type_of<::__nv_bfloat16> = element_type::bf16;

namespace cuda {

/// Throws unless the current device can read `pointer`. Otherwise a kernel would fault, which destroys the whole CUDA
/// context without saying why.
inline void require_reachable(const void* pointer, const char* name) {
  if (pointer == nullptr) return;
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "could not query a pointer");
  require(attributes.type != cudaMemoryTypeUnregistered || device_attribute(cudaDevAttrPageableMemoryAccess) != 0, name,
          " is in host memory, which the GPU cannot reach");
  if (attributes.type != cudaMemoryTypeDevice) return;
  const int current = current_device();
  require(attributes.device == current, name, " is on device ", attributes.device, ", but device ", current,
          " is current");
}

/// Throws unless `device`, on which `owner` was made, is the current device.
inline void require_current(int device, const char* owner) {
  const int current = current_device();
  require(device == current, owner, " belongs to device ", device, ", but device ", current, " is current");
}

/// Throws unless the stream is on `device`. The query needs CUDA 12.8. It is skipped during a graph capture, which a
/// refused query would end.
inline void require_stream_on([[maybe_unused]] int device, [[maybe_unused]] cudaStream_t stream,
                              [[maybe_unused]] const char* owner) {
#if CUDART_VERSION >= 12080
  // The default streams are those of whichever device is current.
  if (stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread || is_capturing(stream)) return;
  const relaxed_capture another_thread_may_be_capturing;
  int found = 0;
  check(cudaStreamGetDevice(stream, &found), "the stream cannot be used");
  require(found == device, "the stream is on device ", found, ", but ", owner, " belongs to device ", device);
#endif
}

template <class Layer>
void check_layer(const Layer& layer) {
  validate(layer, memory_space::device);
  require_reachable(layer.first.codes, "the layer");
}

/// Errors that only a kernel can detect, since batches and tables are in device memory. The kernel skips the token or
/// the row, and records the fault for the host to report.
enum class fault : std::uint8_t {
  none,
  bad_slot,
  bad_state,
  missing_draft,
  bad_row,
  bad_mass,
  short_mask,
  bad_cell,
  missing_key,
  no_sink_queries,
  no_room,
  hole
};

[[nodiscard]] inline const char* describe(fault found) noexcept {
  switch (found) {
    case fault::bad_slot:
      return "write skipped a slot that is outside the layer's blocks";
    case fault::bad_state:
      return "a batch row's states are outside the batch's state_blocks, or the pool, and were not copied";
    case fault::missing_draft:
      return "a table row does not hold the drafts that move_drafts was to move: move them before the next prepare";
    case fault::bad_row:
      return "attend skipped a batch row that is outside the table or the tensors, has an impossible length, or whose "
             "tree is outside the batch's ancestors";
    case fault::bad_mass:
      return "attend skipped a batch row whose mass is outside its tokens or the batch's block_mass";
    case fault::short_mask:
      return "attend skipped a batch row that is longer than mask.keys";
    case fault::bad_cell:
      return "a table row has a cell that is not below the layer's blocks, which attend skipped";
    case fault::missing_key:
      return "a table row has no valid block for a position that attend or gather was to read";
    case fault::no_room:
      return "export_table left every row empty, since the table's arrays had no room for the batch";
    case fault::hole:
      return "export_table left every row empty, since no table can express the hole that retention has left in one";
    default:
      return "a sequence has outgrown its sinks and window, so attend needs sink_queries: the queries rotated to the "
             "batch's sink_positions";
  }
}

}  // namespace cuda
}  // namespace kvcache::detail
