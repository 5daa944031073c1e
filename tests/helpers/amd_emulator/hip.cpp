// A stand-in for libamdhip64.so, with a device for each chip that EMULATED_CHIPS lists.
//
// Work is done at once, except on a stream from hipStreamCreate. That stands for another library's, and its copies are
// put off for as long as HIP may: until something waits for their device.
#include <hip/hip_runtime_api.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <sstream>
#include <utility>

#include "launch.h"
#include "memory.h"

struct ihipCtx_t {
  string chip;
  vector<std::function<void()>> put_off;
};

struct ihipStream_t {
  int device;
  bool is_late = false;
};

namespace {
constexpr size_t CAPACITY = 8ull << 30;

vector<ihipCtx_t>& devices = *[] {
  auto* found = new vector<ihipCtx_t>;
  std::istringstream chips(getenv("EMULATED_CHIPS") ?: "");
  for (string chip; getline(chips, chip, ',');) found->push_back({chip});
  return found;
}();
thread_local int current = 0;
thread_local vector<int> pushed;
std::mutex lock;  // for what is put off, and for a code object's lines

bool exists(int device) { return size_t(device) < devices.size(); }
u32 shared_memory_of(int device) { return (devices[device].chip == "gfx950" ? 160 : 64) << 10; }

template <class T, class V> hipError_t give(T* place, V value) {
  *place = T(value);
  return hipSuccess;
}
}  // namespace

extern "C" {
// For the tests to read.
std::atomic<u64> emulator_allocations, emulator_launches;
char emulator_fault[1024], emulator_spiller[256];  // the latest fault, and the latest kernel that spilled registers
}

namespace {
template <class F> hipError_t guarded(hipError_t failure, F work) {
  try {
    work();
    return hipSuccess;
  } catch (const std::exception& error) {
    fprintf(stderr, "The emulated GPU faulted: %s\n", error.what());
    snprintf(emulator_fault, sizeof emulator_fault, "%s", error.what());
    return failure;
  }
}

hipError_t finish(int device) {
  std::lock_guard guard(lock);
  return guarded(hipErrorIllegalAddress, [&] {
    for (auto& work : std::exchange(devices[device].put_off, {})) work();
  });
}

hipError_t allocate(void** start, size_t size, int device) {
  if (size > CAPACITY) return hipErrorOutOfMemory;
  emulator_allocations++;
  return guarded(hipErrorOutOfMemory, [&] { *start = size ? memory::allocate(size, device) : nullptr; });
}

hipError_t release(void* start) {
  return guarded(hipErrorInvalidValue, [&] { if (start) memory::release(start); });
}

hipError_t copy(void* to, const void* from, size_t size, hipStream_t stream) {
  auto work = [=] {
    memory::check_if_ours(to, size), memory::check_if_ours(from, size);
    memmove(to, from, size);
  };
  if (!stream || !stream->is_late) return guarded(hipErrorInvalidValue, work);
  std::lock_guard guard(lock);
  devices[stream->device].put_off.push_back(work);
  return hipSuccess;
}

template <class T> hipError_t fill(void* start, T value, size_t count) {
  return guarded(hipErrorInvalidValue, [&] {
    if (count) memory::find(u64(start), count * sizeof value);
    std::fill_n(static_cast<T*>(start), count, value);
  });
}
}  // namespace

extern "C" {
// Devices.
hipError_t hipInit(unsigned) { return devices.empty() ? hipErrorNoDevice : hipSuccess; }
hipError_t hipRuntimeGetVersion(int* version) { return give(version, HIP_VERSION); }
hipError_t hipGetDeviceCount(int* count) { return give(count, devices.size()); }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return give(device, ordinal); }
hipError_t hipGetDevice(int* device) { return give(device, current); }
hipError_t hipSetDevice(int device) { return exists(device) ? give(&current, device) : hipErrorInvalidDevice; }
hipError_t hipDeviceSynchronize() { return finish(current); }
hipError_t hipDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) { return give(uuid, hipUUID{{char(device)}}); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return give(free, *total = CAPACITY); }

hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) {
  snprintf(name, size, "Emulated GPU");
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  if (!exists(device)) return hipErrorInvalidDevice;
  *properties = {};
  strcpy(properties->gcnArchName, devices[device].chip.c_str());
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  switch (attribute) {
    case hipDeviceAttributeMaxBlockDimX:
    case hipDeviceAttributeMaxBlockDimY:
    case hipDeviceAttributeMaxBlockDimZ: return give(value, 1024);
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return give(value, shared_memory_of(device));
    case hipDeviceAttributeWarpSize: return give(value, devices[device].chip.starts_with("gfx9") ? 64 : 32);
    default: return give(value, 1);
  }
}

// A context is a device.
hipError_t hipDevicePrimaryCtxRetain(hipCtx_t* context, hipDevice_t device) { return give(context, &devices[device]); }
hipError_t hipCtxGetCurrent(hipCtx_t* context) { return give(context, &devices[current]); }
hipError_t hipCtxSetCurrent(hipCtx_t context) { return hipSetDevice(context - devices.data()); }
hipError_t hipCtxPushCurrent(hipCtx_t context) { return pushed.push_back(current), hipCtxSetCurrent(context); }

hipError_t hipCtxPopCurrent(hipCtx_t*) {
  if (pushed.empty()) return hipErrorInvalidContext;
  current = pushed.back();
  pushed.pop_back();
  return hipSuccess;
}

// Memory.
hipError_t hipMalloc(void** start, size_t size) { return allocate(start, size, current); }
hipError_t hipMallocManaged(void** start, size_t size, unsigned) { return allocate(start, size, HOST); }
hipError_t hipHostMalloc(void** start, size_t size, unsigned) { return allocate(start, size, HOST); }
hipError_t hipHostGetDevicePointer(void** on_device, void* on_host, unsigned) { return give(on_device, on_host); }
hipError_t hipHostUnregister(void* start) { return release(start); }
hipError_t hipHostFree(void* start) { return release(start); }

hipError_t hipHostRegister(void* start, size_t size, unsigned) {
  return guarded(hipErrorHostMemoryAlreadyRegistered, [&] { memory::add({u64(start), size, HOST}); });
}

hipError_t hipFree(void* start) {
  int device = HOST;
  if (start) (void)guarded(hipErrorInvalidValue, [&] { device = memory::find(u64(start), 1).device; });
  if (device != HOST) (void)finish(device);  // as HIP's does
  return release(start);
}

hipError_t hipMemcpy(void* to, const void* from, size_t size, hipMemcpyKind) { return copy(to, from, size, nullptr); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind, hipStream_t stream) {
  return copy(to, from, size, stream);
}
hipError_t hipMemcpyHtoDAsync(void* to, const void* from, size_t size, hipStream_t stream) {
  return copy(to, from, size, stream);
}
hipError_t hipMemset(void* start, int value, size_t count) { return fill<u8>(start, value, count); }
hipError_t hipMemsetAsync(void* start, int value, size_t count, hipStream_t) { return fill<u8>(start, value, count); }
hipError_t hipMemsetD8Async(void* start, u8 value, size_t count, hipStream_t) { return fill(start, value, count); }
hipError_t hipMemsetD16Async(void* start, u16 value, size_t count, hipStream_t) { return fill(start, value, count); }
hipError_t hipMemsetD32Async(void* start, int value, size_t count, hipStream_t) { return fill(start, value, count); }

// Streams and events.
hipError_t hipStreamCreate(hipStream_t* stream) { return give(stream, new ihipStream_t{current, true}); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return give(stream, new ihipStream_t{current}); }
hipError_t hipStreamSynchronize(hipStream_t stream) {
  return stream && stream->is_late ? finish(stream->device) : hipSuccess;
}
hipError_t hipLaunchHostFunc(hipStream_t, hipHostFn_t function, void* argument) {
  function(argument);
  return hipSuccess;
}
hipError_t hipEventCreate(hipEvent_t* event) { return give(event, &devices); }  // any pointer will do
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return hipEventCreate(event); }
hipError_t hipMemPoolCreate(hipMemPool_t* pool, const hipMemPoolProps*) { return give(pool, &devices); }

// Kernels.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return guarded(hipErrorNoBinaryForGpu, [&] {
    auto object = std::make_unique<CodeObject>(static_cast<const u8*>(image), current);
    if (object->chip != devices[current].chip) throw Fault("code for " + object->chip + " on " + devices[current].chip);
    *module = hipModule_t(object.release());
  });
}

hipError_t hipModuleLoadDataEx(hipModule_t* module, const void* image, unsigned, hipJitOption*, void**) {
  return hipModuleLoadData(module, image);
}

hipError_t hipModuleUnload(hipModule_t module) { return delete (CodeObject*)module, hipSuccess; }
hipError_t hipModuleGetGlobal(void**, size_t*, hipModule_t, const char*) { return hipErrorNotFound; }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = hipFunction_t(((CodeObject*)module)->kernel(name));
  return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute attribute, hipFunction_t function) {
  if (attribute != HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return hipErrorNotSupported;
  return give(value, ((Kernel*)function)->descriptor.shared_bytes);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, u32 grid_x, u32 grid_y, u32 grid_z, u32 x, u32 y, u32 z,
                                 u32 dynamic_bytes, hipStream_t stream, void** arguments, void**) {
  const Kernel& kernel = *(Kernel*)function;
  std::lock_guard guard(lock);
  emulator_launches++;
  if (kernel.metadata[".vgpr_spill_count"].number)
    snprintf(emulator_spiller, sizeof emulator_spiller, "%s", kernel.name.c_str());
  return guarded(hipErrorLaunchFailure, [&] {
    int device = stream ? stream->device : current;
    if (device != kernel.object.device) throw Fault(kernel.name + " was loaded on another device");
    if (dynamic_bytes) throw Fault("dynamic shared memory is not emulated");
    if (kernel.descriptor.shared_bytes > shared_memory_of(device)) throw Fault("it has too much shared memory");
    launch(kernel, {grid_x, grid_y, grid_z}, {x, y, z}, arguments);
  });
}

const char* hipGetErrorName(hipError_t error) {
  if (error == hipErrorOutOfMemory) return "hipErrorOutOfMemory";
  return error == hipErrorNotFound ? "hipErrorNotFound" : "hipErrorUnknown";
}

const char* hipGetErrorString(hipError_t error) { return *emulator_fault ? emulator_fault : hipGetErrorName(error); }
}
