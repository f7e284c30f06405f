// Devices and errors. Both devices are small A100s that cannot reach each other's memory.

#include <algorithm>
#include <string_view>
#include <utility>

#include "emulator/machine/global_memory.hpp"
#include "emulator/runtime/stream.hpp"

using namespace emulator;

counts emulator::counted() {
  const std::scoped_lock hold(runtime_lock);
  return asked;
}

work emulator::executed() {
  const std::scoped_lock hold(runtime_lock);
  return finished;
}

device_settings& emulator::settings() {
  static device_settings current;
  return current;
}

namespace {

void require_device(int device) { require(0 <= device && device < devices, cudaErrorInvalidDevice); }

cudaDeviceProp properties() {
  cudaDeviceProp made{};
  const std::string_view name = "kvcache's emulator";
  std::copy(name.begin(), name.end(), made.name);
  made.major = 8;
  made.warpSize = 32;
  made.multiProcessorCount = settings().multiprocessors;
  made.maxThreadsPerBlock = 1024;
  made.maxThreadsPerMultiProcessor = 2048;
  made.maxBlocksPerMultiProcessor = 32;
  made.maxGridSize[0] = 0x7FFF'FFFF;
  made.maxGridSize[1] = made.maxGridSize[2] = 0xFFFF;
  made.regsPerBlock = made.regsPerMultiprocessor = 1 << 16;
  made.totalGlobalMem = global_memory::device_bytes;
  made.l2CacheSize = 1 << 16;
  made.sharedMemPerBlock = 48 << 10;
  made.reservedSharedMemPerBlock = 1 << 10;
  made.sharedMemPerBlockOptin = static_cast<std::size_t>(settings().shared_bytes_per_block);
  made.sharedMemPerMultiprocessor = made.sharedMemPerBlockOptin + made.reservedSharedMemPerBlock;
  made.unifiedAddressing = 1;
  return made;
}

int attribute_of(const cudaDeviceProp& device, cudaDeviceAttr attribute) {
  const std::pair<cudaDeviceAttr, std::size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
      {cudaDevAttrWarpSize, device.warpSize},
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerBlock, device.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, device.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, device.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, device.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, device.maxGridSize[2]},
      {cudaDevAttrMaxRegistersPerBlock, device.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, device.regsPerMultiprocessor},
      {cudaDevAttrL2CacheSize, device.l2CacheSize},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrReservedSharedMemoryPerBlock, device.reservedSharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
      {cudaDevAttrHostNumaId, SIZE_MAX},  // −1, as without NUMA
      {cudaDevAttrUnifiedAddressing, device.unifiedAddressing},
      {cudaDevAttrPageableMemoryAccess, device.pageableMemoryAccess}};
  for (const auto& [name, value] : known) {
    if (name == attribute) return static_cast<int>(value);
  }
  fail("unknown device attribute ", static_cast<int>(attribute));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = devices; });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = caller.device; });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    require_device(device);
    caller.device = device;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  return call([&] {
    require_device(device);
    *found = properties();
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call([&] {
    require_device(device);
    *value = attribute_of(properties(), attribute);
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call([] {
    for (const auto& one : stream::all()) {
      if (one->device == caller.device && one->capturing) one->capturing->invalidate();
    }
    ++asked.waits;
    drain(caller.device);
  });
}

cudaError_t cudaGetLastError() { return std::exchange(caller.last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return caller.last_error; }

const char* cudaGetErrorString(cudaError_t error) { return error == cudaSuccess ? "no error" : "an emulated error"; }

const char* cudaGetErrorName(cudaError_t error) {
  static constexpr std::pair<cudaError_t, const char*> names[] = {
      {cudaSuccess, "cudaSuccess"},
      {cudaErrorInvalidValue, "cudaErrorInvalidValue"},
      {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation"},
      {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration"},
      {cudaErrorInvalidDevice, "cudaErrorInvalidDevice"},
      {cudaErrorInvalidDeviceFunction, "cudaErrorInvalidDeviceFunction"},
      {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle"},
      {cudaErrorIllegalState, "cudaErrorIllegalState"},
      {cudaErrorNotReady, "cudaErrorNotReady"},
      {cudaErrorCapturedEvent, "cudaErrorCapturedEvent"},
      {cudaErrorStreamCaptureUnsupported, "cudaErrorStreamCaptureUnsupported"},
      {cudaErrorStreamCaptureInvalidated, "cudaErrorStreamCaptureInvalidated"},
      {cudaErrorStreamCaptureUnmatched, "cudaErrorStreamCaptureUnmatched"},
      {cudaErrorStreamCaptureIsolation, "cudaErrorStreamCaptureIsolation"},
      {cudaErrorStreamCaptureImplicit, "cudaErrorStreamCaptureImplicit"}};
  for (const auto& [code, name] : names) {
    if (code == error) return name;
  }
  return "unrecognized error code";
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
