// Two `metax_gpu` devices for Paddle, in host memory and without kernels: Paddle runs each op on
// the CPU and copies around it. Like a real runtime, it refuses a copy that names the wrong device.

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "paddle/phi/backends/device_base.h"
#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kDevices = 2;
constexpr size_t kAlignment = 256;
constexpr size_t kMemory = size_t{4} << 30;

struct Memory {
  std::mutex lock;
  std::map<const char*, size_t> sizes;
  size_t used = 0;
};
// Never destroyed: Paddle frees its last tensors after this library's destructors would run.
Memory* const memories = new Memory[kDevices];
thread_local int current_device = 0;

C_Status allocate(const C_Device device, void** pointer, size_t size) {
  Memory& memory = memories[device->id];
  std::lock_guard guard(memory.lock);
  if (size > kMemory - memory.used || posix_memalign(pointer, kAlignment, size)) return C_FAILED;
  memory.used += memory.sizes[static_cast<char*>(*pointer)] = size;
  return C_SUCCESS;
}

C_Status deallocate(const C_Device device, void* pointer, size_t) {
  Memory& memory = memories[device->id];
  std::lock_guard guard(memory.lock);
  auto freed = memory.sizes.extract(static_cast<char*>(pointer));
  if (!freed) return C_ERROR;
  memory.used -= freed.mapped();
  std::free(pointer);
  return C_SUCCESS;
}

bool owns(const C_Device device, const void* pointer, size_t size) {
  Memory& memory = memories[device->id];
  std::lock_guard guard(memory.lock);
  auto start = static_cast<const char*>(pointer);
  auto block = memory.sizes.upper_bound(start);
  if (block == memory.sizes.begin()) return false;
  --block;
  return start + size <= block->first + block->second;
}

template <bool kToDevice, bool kFromDevice>
C_Status copy(const C_Device device, void* to, const void* from, size_t size) {
  if ((kToDevice && !owns(device, to, size)) || (kFromDevice && !owns(device, from, size))) {
    return size ? C_ERROR : C_SUCCESS;
  }
  std::memmove(to, from, size);
  return C_SUCCESS;
}

template <bool kToDevice, bool kFromDevice>
C_Status copy_in_stream(const C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return copy<kToDevice, kFromDevice>(device, to, from, size);
}

// Every copy has ended when it returns, so streams and events have nothing to do.
constexpr auto kNothingToDo = [](auto...) { return C_SUCCESS; };

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("metax_gpu");
  params->sub_device_type = const_cast<char*>("simulated");
  C_DeviceInterface& api = *params->interface;

  api.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < kDevices; ++id) ids[id] = id;
    return C_SUCCESS;
  };
  api.set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  api.get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  api.get_device_properties = [](C_Device, void* out) {
    static_cast<phi::DeviceProp*>(out)->name = "Simulated MetaX device";
    static_cast<phi::DeviceProp*>(out)->totalGlobalMem = kMemory;
    return C_SUCCESS;
  };

  api.device_memory_allocate = allocate;
  api.device_memory_deallocate = deallocate;
  api.device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  api.device_memory_stats = [](C_Device device, size_t* total, size_t* free) {
    std::lock_guard guard(memories[device->id].lock);
    *total = kMemory;
    *free = kMemory - memories[device->id].used;
    return C_SUCCESS;
  };
  api.memory_copy_h2d = copy<true, false>;
  api.memory_copy_d2h = copy<false, true>;
  api.memory_copy_d2d = copy<true, true>;
  api.async_memory_copy_h2d = copy_in_stream<true, false>;
  api.async_memory_copy_d2h = copy_in_stream<false, true>;
  api.async_memory_copy_d2d = copy_in_stream<true, true>;

  api.create_stream = kNothingToDo;
  api.destroy_stream = kNothingToDo;
  api.create_event = kNothingToDo;
  api.destroy_event = kNothingToDo;
  api.record_event = kNothingToDo;
  api.synchronize_device = kNothingToDo;
  api.synchronize_stream = kNothingToDo;
  api.synchronize_event = kNothingToDo;
  api.stream_wait_event = kNothingToDo;
}
