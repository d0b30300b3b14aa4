// Devices and contexts. Each thread has its own stack of contexts, which starts empty.
#include <cstdio>

#include "driver/driver.h"

namespace {

constexpr int MOST_DEVICES = 16;
constexpr int DRIVER_VERSION = 13000;

Context* primary_contexts[MOST_DEVICES];
thread_local std::vector<Context*> context_stack;

int device_count() { return std::min(setting("DEVICES", 1), MOST_DEVICES); }

// By the numbers of CUdevice_attribute.
int attribute(int number) {
  switch (number) {
    case 1: case 2: case 3: return 1024;  // Threads in a block, and along its x and y.
    case 4: return 64;                    // Along its z.
    case 5: return INT32_MAX;             // Blocks along a grid's x.
    case 6: case 7: return 65535;         // Along its y and z.
    case 8: return DEFAULT_SHARED_BYTES;
    case 10: return 32;                   // Lanes of a warp.
    case 12: case 82: return 64 << 10;    // Registers of a block, and of a multiprocessor.
    case 16: return capability() >= 90 ? 132 : capability() >= 80 ? 108 : 80;  // Multiprocessors: H100, A100, V100.
    case 18: return 0;                    // Is integrated.
    case 75: return capability() / 10;
    case 76: return capability() % 10;
    case 97: return most_shared_bytes();
    // Has mapped host memory, unified addressing, managed memory, concurrent access to that, host registration,
    // read-only host registration, and memory pools.
    case 19: case 41: case 83: case 89: case 99: case 113: case 115: return 1;
    default: fail(INVALID_VALUE, "unknown device attribute %d", number);
  }
}

}  // namespace

int capability() { return setting("SM", 80); }

// From the table of compute capabilities in NVIDIA's programming guide.
u32 most_shared_bytes() {
  switch (capability()) {
    case 70: case 72: return 96 << 10;
    case 75: return 64 << 10;
    case 80: case 87: return 163 << 10;
    case 90: case 100: return 227 << 10;
    default: return capability() < 70 ? DEFAULT_SHARED_BYTES : 99 << 10;
  }
}

void check_device(int device) {
  if (device < 0 || device >= device_count()) fail(INVALID_DEVICE, "there is no device %d", device);
}

Context& current_context() {
  if (context_stack.empty()) fail(INVALID_CONTEXT, "this thread has no current context");
  return checked(context_stack.back());
}

API cuInit(u32) { return SUCCESS; }

API cuDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = DRIVER_VERSION; });
}

API cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = device_count(); });
}

API cuDeviceGet(int* device, int ordinal) {
  return call(__func__, [&] {
    check_device(ordinal);
    *device = ordinal;
  });
}

API cuDeviceGetName(char* name, int room, int device) {
  return call(__func__, [&] {
    check_device(device);
    snprintf(name, room, "CUDA emulator (sm_%d, not a GPU)", capability());
  });
}

API cuDeviceGetUuid(u8* uuid, int device) {
  return call(__func__, [&] {
    check_device(device);
    memset(uuid, 0xE0 + device, 16);
  });
}

API cuDeviceGetAttribute(int* value, int number, int device) {
  return call(__func__, [&] {
    check_device(device);
    *value = attribute(number);
  });
}

API cuDevicePrimaryCtxRetain(Context** context, int device) {
  return call(__func__, [&] {
    check_device(device);
    if (!primary_contexts[device]) primary_contexts[device] = adopt(new Context{device});
    *context = primary_contexts[device];
  });
}

API cuDevicePrimaryCtxRelease_v2(int device) {
  return call(__func__, [&] { check_device(device); });
}

API cuCtxCreate_v2(Context** context, u32, int device) {
  return call(__func__, [&] {
    check_device(device);
    context_stack.push_back(*context = adopt(new Context{device}));
  });
}

// The context itself stays, for the streams and modules that point to it.
API cuCtxDestroy_v2(Context* context) {
  return call(__func__, [&] {
    remove_handle(context, Context::KIND);
    std::erase(context_stack, context);
  });
}

API cuCtxSetCurrent(Context* context) {
  return call(__func__, [&] {
    if (context) checked(context);
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
  });
}

API cuCtxGetCurrent(Context** context) {
  return call(__func__, [&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

API cuCtxGetDevice(int* device) {
  return call(__func__, [&] { *device = current_context().device; });
}

API cuCtxPushCurrent_v2(Context* context) {
  return call(__func__, [&] { context_stack.push_back(&checked(context)); });
}

API cuCtxPopCurrent_v2(Context** context) {
  return call(__func__, [&] {
    Context& top = current_context();
    if (context) *context = &top;
    context_stack.pop_back();
  });
}

API cuCtxSynchronize() {
  return call(__func__, [&] {
    current_context();
    wait_for_device();
  });
}
