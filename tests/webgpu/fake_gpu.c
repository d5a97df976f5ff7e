// A Vulkan driver that passes everything on to lavapipe, but claims to be hardware, and fails as hardware does.
// Tests set the variables through ctypes. It declares the few parts of Vulkan that it touches.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4, TYPE_WORD = 4 };

int device_type = 2;  // 1 is integrated, 2 discrete and 4 software
int64_t memory_left = 1ll << 40, memory_used;
int submissions_until_lost = -1;  // the last of them is accepted, and never finishes

typedef void *(*LookUp)(void *, const char *);
static LookUp real_instance_function, real_device_function;
static void (*real_properties)(void *, uint32_t *);
static void (*real_properties_2)(void *, uint32_t *);
static void (*real_memory_properties)(void *, uint64_t *);
static int (*real_allocate)(void *, const uint64_t *, void *, void **);
static void (*real_free)(void *, void *, void *);
static int (*real_submit)(void *, uint32_t, void *, void *);
static int (*real_wait)(void *, void *, uint64_t);
static struct { void *memory; int64_t size; } allocations[4096];

static void properties(void *gpu, uint32_t *words) {
    real_properties(gpu, words);
    words[TYPE_WORD] = device_type;
}

static void properties_2(void *gpu, uint32_t *words) {
    real_properties_2(gpu, words);
    words[4 + TYPE_WORD] = device_type;  // after the header of a chained struct
}

static void memory_properties(void *gpu, uint64_t *words) {
    real_memory_properties(gpu, words);
    uint64_t *budget = (uint64_t *)words[1];
    if (budget) budget[2] = memory_left + memory_used, budget[18] = memory_used;  // of the first heap
}

static int place_of(void *memory) {
    int i = 0;
    while (allocations[i].memory != memory) i++;
    return i;
}

static int allocate(void *device, const uint64_t *request, void *callbacks, void **memory) {
    int64_t size = request[2];
    if (size > memory_left) return OUT_OF_DEVICE_MEMORY;
    int result = real_allocate(device, request, callbacks, memory), i = place_of(0);
    allocations[i].memory = *memory;
    allocations[i].size = size;
    memory_left -= size;
    memory_used += size;
    return result;
}

static void free_memory(void *device, void *memory, void *callbacks) {
    int i = place_of(memory);
    memory_left += allocations[i].size;
    memory_used -= allocations[i].size;
    allocations[i].memory = 0;
    real_free(device, memory, callbacks);
}

static int submit(void *queue, uint32_t count, void *submissions, void *fence) {
    if (submissions_until_lost == 0) return DEVICE_LOST;
    if (submissions_until_lost > 0 && --submissions_until_lost == 0) return 0;
    return real_submit(queue, count, submissions, fence);
}

static int wait(void *device, void *semaphores, uint64_t timeout) {
    return submissions_until_lost == 0 ? DEVICE_LOST : real_wait(device, semaphores, timeout);
}

#define WRAP(vulkan_name, real, ours) \
    if (function && !strcmp(name, vulkan_name)) return real = function, (void *)ours

static void *device_function(void *device, const char *name) {
    void *function = real_device_function(device, name);
    WRAP("vkAllocateMemory", real_allocate, allocate);
    WRAP("vkFreeMemory", real_free, free_memory);
    WRAP("vkQueueSubmit", real_submit, submit);
    WRAP("vkWaitSemaphores", real_wait, wait);
    return function;
}

static void *lavapipe(const char *name) { return dlsym(dlopen("libvulkan_lvp.so", RTLD_NOW), name); }

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    real_instance_function = lavapipe("vk_icdGetInstanceProcAddr");
    return ((int (*)(uint32_t *))lavapipe("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *function = real_instance_function(instance, name);
    WRAP("vkGetDeviceProcAddr", real_device_function, device_function);
    WRAP("vkGetPhysicalDeviceMemoryProperties2", real_memory_properties, memory_properties);
    WRAP("vkGetPhysicalDeviceProperties", real_properties, properties);
    WRAP("vkGetPhysicalDeviceProperties2", real_properties_2, properties_2);
    return function;
}
