/* Runs the exported saxpy through Vulkan, knowing only what saxpy.json says of its arguments.
 *
 *     run_saxpy FOLDER N [MISSING]
 *
 * It adds 2x to y and prints the sum of y. With MISSING, x has that many elements too few, and the
 * kernel faults. docs/export.md has the commands. Everything is left for the exit to free.
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define CHECK(call) require((call) == VK_SUCCESS, #call)
#define TEXT(object, key) json_string_value(json_object_get(object, key))
#define NUMBER(object, key) json_integer_value(json_object_get(object, key))

typedef struct {
    void *data;
    VkDeviceAddress address;
} Buffer;

static VkPhysicalDevice physical;
static VkDevice device;
static uint32_t family;

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "run_saxpy: failed: %s\n", what);
        exit(2);
    }
}

static void open_device(void) {
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo about = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
    VkInstance instance;
    CHECK(vkCreateInstance(&about, NULL, &instance));
    uint32_t count = 1;
    require(vkEnumeratePhysicalDevices(instance, &count, &physical) >= 0 && count, "find a device");

    VkQueueFamilyProperties families[16];
    count = 16;
    vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    while (family < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
    require(family < count, "find a compute queue");

    /* These are all that a kernel for vulkan-minimal needs, unless it uses planes. */
    VkPhysicalDeviceVulkan12Features features = {
        TYPE(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES), .bufferDeviceAddress = VK_TRUE,
        .vulkanMemoryModel = VK_TRUE, .vulkanMemoryModelDeviceScope = VK_TRUE};
    VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueFamilyIndex = family,
                                     .queueCount = 1, .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {TYPE(DEVICE_CREATE_INFO), .pNext = &features,
                               .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue};
    CHECK(vkCreateDevice(physical, &info, NULL, &device));
}

/* Zeros, in memory that both the host and the device see. */
static Buffer new_buffer(size_t size) {
    VkBufferCreateInfo info = {TYPE(BUFFER_CREATE_INFO), .size = size,
                               .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VkBuffer buffer;
    CHECK(vkCreateBuffer(device, &info, NULL, &buffer));
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    VkPhysicalDeviceMemoryProperties kinds;
    vkGetPhysicalDeviceMemoryProperties(physical, &kinds);
    uint32_t shared = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t k = 0;
    while (k < kinds.memoryTypeCount &&
           !(needs.memoryTypeBits >> k & 1 && !(shared & ~kinds.memoryTypes[k].propertyFlags)))
        k++;
    require(k < kinds.memoryTypeCount, "find memory that the host can see");

    VkMemoryAllocateFlagsInfo flags = {TYPE(MEMORY_ALLOCATE_FLAGS_INFO),
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo allocation = {TYPE(MEMORY_ALLOCATE_INFO), .pNext = &flags,
                                       .allocationSize = needs.size, .memoryTypeIndex = k};
    VkDeviceMemory memory;
    CHECK(vkAllocateMemory(device, &allocation, NULL, &memory));
    CHECK(vkBindBufferMemory(device, buffer, memory, 0));
    VkBufferDeviceAddressInfo which = {TYPE(BUFFER_DEVICE_ADDRESS_INFO), .buffer = buffer};
    Buffer made = {.address = vkGetBufferDeviceAddress(device, &which)};
    CHECK(vkMapMemory(device, memory, 0, VK_WHOLE_SIZE, 0, &made.data));
    memset(made.data, 0, size);
    return made;
}

static VkShaderModule load_module(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END), path);
    size_t size = ftell(file);
    uint32_t *words = malloc(size);
    rewind(file);
    require(words && fread(words, 1, size, file) == size, path);
    VkShaderModuleCreateInfo info = {TYPE(SHADER_MODULE_CREATE_INFO), .codeSize = size,
                                     .pCode = words};
    VkShaderModule module;
    CHECK(vkCreateShaderModule(device, &info, NULL, &module));
    return module;
}

/* Returns when the kernel has ended and the host can read what it wrote. */
static void launch(VkShaderModule module, const char *entry, const void *arguments, uint32_t size,
                   uint32_t workgroups) {
    VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, size};
    VkPipelineLayoutCreateInfo shape = {TYPE(PIPELINE_LAYOUT_CREATE_INFO),
                                        .pushConstantRangeCount = 1, .pPushConstantRanges = &range};
    VkComputePipelineCreateInfo info = {
        TYPE(COMPUTE_PIPELINE_CREATE_INFO),
        .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module, .pName = entry}};
    VkPipeline pipeline;
    CHECK(vkCreatePipelineLayout(device, &shape, NULL, &info.layout));
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));

    VkCommandPoolCreateInfo pool = {TYPE(COMMAND_POOL_CREATE_INFO), .queueFamilyIndex = family};
    VkCommandBufferAllocateInfo one = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), .commandBufferCount = 1};
    VkCommandBuffer commands;
    CHECK(vkCreateCommandPool(device, &pool, NULL, &one.commandPool));
    CHECK(vkAllocateCommandBuffers(device, &one, &commands));
    VkCommandBufferBeginInfo begin = {TYPE(COMMAND_BUFFER_BEGIN_INFO)};
    CHECK(vkBeginCommandBuffer(commands, &begin));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdPushConstants(commands, info.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, size, arguments);
    vkCmdDispatch(commands, workgroups, 1, 1);
    VkMemoryBarrier written = {TYPE(MEMORY_BARRIER), .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                               .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT,
                         0, 1, &written, 0, NULL, 0, NULL);
    CHECK(vkEndCommandBuffer(commands));

    VkQueue queue;
    vkGetDeviceQueue(device, family, 0, &queue);
    VkSubmitInfo work = {TYPE(SUBMIT_INFO), .commandBufferCount = 1, .pCommandBuffers = &commands};
    CHECK(vkQueueSubmit(queue, 1, &work, VK_NULL_HANDLE));
    CHECK(vkQueueWaitIdle(queue));
}

/* Fills the field with this role and argument, if the kernel has one. */
static void set(json_t *kernel, char *arguments, const char *role, const char *argument,
                const void *value, size_t size) {
    size_t k;
    json_t *field;
    json_array_foreach(json_object_get(kernel, "fields"), k, field) {
        if (strcmp(TEXT(field, "role"), role)) continue;
        if (!argument || !strcmp(TEXT(field, "argument"), argument))
            memcpy(arguments + NUMBER(field, "offset"), value, size);
    }
}

int main(int count, char **given) {
    require(count >= 3, "usage: run_saxpy FOLDER N [MISSING]");
    int32_t n = atoi(given[2]), x_size = n - (count > 3 ? atoi(given[3]) : 0), stride = 1;
    require(0 < x_size && x_size <= n && n <= 65535, "0 <= MISSING < N <= 65535");
    char path[4096];
    snprintf(path, sizeof path, "%s/saxpy.json", given[1]);
    json_t *kernel = json_load_file(path, 0, NULL), *how = json_object_get(kernel, "launch");
    require(kernel != NULL, path);
    require(NUMBER(kernel, "version") == 1, "the description has version 1");
    require(NUMBER(kernel, "index_bits") == 32, "indices have 32 bits");

    open_device();
    Buffer x = new_buffer(4 * x_size), y = new_buffer(4 * n);
    Buffer claim = new_buffer(4), record = new_buffer(NUMBER(kernel, "fault_record_bytes"));
    for (int k = 0; k < x_size; k++) ((float *)x.data)[k] = k;
    for (int k = 0; k < n; k++) ((float *)y.data)[k] = 1;

    uint32_t size = NUMBER(kernel, "argument_bytes");
    char *arguments = calloc(size, 1);
    set(kernel, arguments, "fault_claim", NULL, &claim.address, 8);
    set(kernel, arguments, "fault_record", NULL, &record.address, 8);
    set(kernel, arguments, "extent", NULL, &n, 4);
    set(kernel, arguments, "number", "a", &(float){2}, 4);
    set(kernel, arguments, "address", "x", &x.address, 8);
    set(kernel, arguments, "address", "y", &y.address, 8);
    set(kernel, arguments, "shape", "x", &x_size, 4);
    set(kernel, arguments, "shape", "y", &n, 4);
    set(kernel, arguments, "stride", NULL, &stride, 4);

    uint32_t each = NUMBER(how, "threads") * NUMBER(how, "width");
    snprintf(path, sizeof path, "%s/%s", given[1], TEXT(kernel, "code"));
    launch(load_module(path), TEXT(kernel, "entry"), arguments, size, (n + each - 1) / each);

    int32_t *words = record.data;
    if (words[0]) {
        json_t *fault = json_array_get(json_object_get(kernel, "faults"), words[0] - 1);
        printf("%s:%lld: %s, with", TEXT(fault, "file"), NUMBER(fault, "line"),
               TEXT(fault, "message"));
        size_t k;
        json_t *value;
        json_array_foreach(json_object_get(fault, "values"), k, value) {
            json_t *first = json_array_get(json_object_get(value, "words"), 0);
            printf(" %d", words[json_integer_value(first)]);
        }
        printf("\n");
        return 1;
    }
    double sum = 0;
    for (int k = 0; k < n; k++) sum += ((float *)y.data)[k];
    printf("%.0f\n", sum);
    return 0;
}
