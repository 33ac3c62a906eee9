/* The platform, its device and its contexts, and the entry points that an OpenCL loader looks for. */
#include <stdio.h>

#include "client.h"

#define MOST_PROPERTIES 8
#define LAST_OF_1_2 CL_DEVICE_PRINTF_BUFFER_SIZE

void *dispatch[API_TABLE_SIZE];
struct object platform = {.dispatch = dispatch}, device = {.dispatch = dispatch, .kind = DEVICE};

struct context {
    struct object object;
    intptr_t properties[2 * MOST_PROPERTIES + 1];
    size_t property_count;
};

status our_clGetPlatformIDs(uint32_t room, handle *platforms, uint32_t *count_out)
{
    if (platforms ? !room : !count_out)
        return CL_INVALID_VALUE;
    if (platforms)
        *platforms = &platform;
    if (count_out)
        *count_out = 1;
    return CL_SUCCESS;
}

status our_clGetPlatformInfo QUERY
{
    switch (of && of != &platform ? 0 : what) {
    case 0: return CL_INVALID_PLATFORM;
    case CL_PLATFORM_PROFILE: return GIVE_TEXT("FULL_PROFILE");
    case CL_PLATFORM_VERSION: return GIVE_TEXT("OpenCL 1.2 qosagent");
    case CL_PLATFORM_NAME: return GIVE_TEXT("qosagent pool");
    case CL_PLATFORM_VENDOR: return GIVE_TEXT("qosagent");
    case CL_PLATFORM_EXTENSIONS: return GIVE_TEXT("cl_khr_icd");
    case CL_PLATFORM_ICD_SUFFIX_KHR: return GIVE_TEXT("QOS");
    default: return CL_INVALID_VALUE;
    }
}

status our_clGetDeviceIDs(handle of, uint64_t type, uint32_t room, handle *devices, uint32_t *count_out)
{
    uint64_t own = 0;
    if (of && of != &platform)
        return CL_INVALID_PLATFORM;
    if (!type || (devices ? !room : !count_out))
        return type ? CL_INVALID_VALUE : CL_INVALID_DEVICE_TYPE;
    bool is_found = is_connected() && !our_clGetDeviceInfo(&device, CL_DEVICE_TYPE, sizeof own, &own, NULL) &&
                    type & (own | CL_DEVICE_TYPE_DEFAULT);
    if (devices && is_found)
        *devices = &device;
    if (count_out)
        *count_out = is_found;
    return is_found ? CL_SUCCESS : CL_DEVICE_NOT_FOUND;
}

/* Only those that add to the kernels' language or to queries: the others bring calls. */
static void keep_extensions(char *list)
{
    static const char *parts[] = {"_fp16", "_fp64", "_atomics", "_byte_addressable", "_printf", "_attribute_query",
                                  "_pragma_unroll", "_compiler_options", "_media_ops", "_bit_ops", "_device_uuid"};
    char *end = list;
    for (char *rest = list, *name; (name = strsep(&rest, " "));)
        for (size_t n = 0, length = strlen(name); n < sizeof parts / sizeof *parts; n++)
            if (strstr(name, parts[n])) {
                if (end != list)
                    *end++ = ' ';
                end = (char *)memmove(end, name, length) + length;
                break;
            }
    *end = 0;
}

static status fetch(struct call *call)
{
    status result = send_call(call);
    char *text = call->answer, version[] = "OpenCL 1.2";
    if (!result && call->words[0] == CL_DEVICE_EXTENSIONS)
        keep_extensions(text), call->answer_size = strlen(text) + 1;
    if (!result && call->words[0] == CL_DEVICE_VERSION && call->answer_size > strlen(version))
        memcpy(text, version, strlen(version));
    return result;
}

/* What the server says of its device is kept, but for the sizes that follow the loan's cap. */
static status ask_device(uint32_t what, ANSWER)
{
    static struct call kept[LAST_OF_1_2 - CL_DEVICE_TYPE + 1];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct call call = {.name = ASK_DEVICE, .words = {what}};
    if (what < CL_DEVICE_TYPE || what > LAST_OF_1_2 || what == CL_DEVICE_GLOBAL_MEM_SIZE ||
        what == CL_DEVICE_MAX_MEM_ALLOC_SIZE)
        return ask(call, room, value, size_out);
    struct call *known = &kept[what - CL_DEVICE_TYPE];
    pthread_mutex_lock(&lock);
    if (!known->is_answered || known->result)
        free(known->answer), *known = call, known->result = fetch(known);
    status result = known->result ?: answer(known->answer, known->answer_size, room, value, size_out);
    pthread_mutex_unlock(&lock);
    return result;
}

status our_clGetDeviceInfo QUERY
{
    switch (of == &device ? what : 0) {
    case 0: return CL_INVALID_DEVICE;
    case CL_DEVICE_PLATFORM: return GIVE(handle, &platform);
    case CL_DEVICE_PARENT_DEVICE: return GIVE(handle, NULL);
    case CL_DEVICE_REFERENCE_COUNT: return GIVE(uint32_t, 1);
    case CL_DEVICE_EXECUTION_CAPABILITIES: return GIVE(uint64_t, CL_EXEC_KERNEL);
    case CL_DEVICE_BUILT_IN_KERNELS: return GIVE_TEXT("");
    case CL_DEVICE_IMAGE_SUPPORT:
    case CL_DEVICE_HOST_UNIFIED_MEMORY:
    case CL_DEVICE_PARTITION_MAX_SUB_DEVICES: return GIVE(uint32_t, 0);
    case CL_DEVICE_PARTITION_PROPERTIES:
    case CL_DEVICE_PARTITION_AFFINITY_DOMAIN:
    case CL_DEVICE_PARTITION_TYPE: return GIVE(uint64_t, 0);
    case LAST_OF_1_2 + 1 ... CL_DEVICE_UUID_KHR - 1: return CL_INVALID_VALUE; /* of later versions */
    default: return ask_device(what, room, value, size_out);
    }
}

status our_clRetainDevice(handle given) { return given == &device ? CL_SUCCESS : CL_INVALID_DEVICE; }
status our_clReleaseDevice(handle given) { return our_clRetainDevice(given); }

static status take_properties(struct context *context, const intptr_t *given)
{
    size_t n = 0;
    for (; given && given[n]; n += 2) {
        if (n == 2 * MOST_PROPERTIES || (given[n] != CL_CONTEXT_PLATFORM && given[n] != CL_CONTEXT_INTEROP_USER_SYNC))
            return CL_INVALID_PROPERTY;
        if (given[n] == CL_CONTEXT_PLATFORM && given[n + 1] != (intptr_t)&platform)
            return CL_INVALID_PLATFORM;
        context->properties[n] = given[n], context->properties[n + 1] = given[n + 1];
    }
    context->property_count = given ? n + 1 : 0;
    return CL_SUCCESS;
}

handle our_clCreateContext(const intptr_t *properties, uint32_t count, const handle *devices, context_callback callback,
                           void *data, status *result_out)
{
    struct context *context = new_object(sizeof *context, CONTEXT, NULL, NULL);
    status result = !context                                     ? CL_OUT_OF_HOST_MEMORY
                    : !count || !devices || (data && !callback) ? CL_INVALID_VALUE
                                                                 : take_properties(context, properties);
    for (uint32_t n = 0; !result && n < count; n++)
        result = our_clRetainDevice(devices[n]);
    result = result ?: ask((struct call){.name = NEW_CONTEXT, .made = &context->object}, 0, NULL, NULL);
    return outcome(context, result, result_out);
}

handle our_clCreateContextFromType(const intptr_t *properties, uint64_t type, context_callback callback, void *data,
                                   status *result_out)
{
    handle found;
    status result = our_clGetDeviceIDs(&platform, type, 1, &found, NULL);
    return result ? outcome(NULL, result, result_out)
                  : our_clCreateContext(properties, 1, &found, callback, data, result_out);
}

status our_clGetContextInfo QUERY
{
    struct context *context = as(of, CONTEXT);
    switch (context ? what : 0) {
    case 0: return CL_INVALID_CONTEXT;
    case CL_CONTEXT_REFERENCE_COUNT: return GIVE(uint32_t, context->object.references);
    case CL_CONTEXT_NUM_DEVICES: return GIVE(uint32_t, 1);
    case CL_CONTEXT_DEVICES: return GIVE(handle, &device);
    case CL_CONTEXT_PROPERTIES:
        return answer(context->properties, context->property_count * sizeof(intptr_t), room, value, size_out);
    default: return CL_INVALID_VALUE;
    }
}

status our_clGetSupportedImageFormats(handle context, uint64_t flags, uint32_t type, uint32_t room, void *formats,
                                      uint32_t *count_out)
{
    (void)flags, (void)type, (void)room, (void)formats;
    if (count_out)
        *count_out = 0;
    return as(context, CONTEXT) ? CL_SUCCESS : CL_INVALID_CONTEXT;
}

EXPORT status clIcdGetPlatformIDsKHR(uint32_t room, handle *platforms, uint32_t *count_out)
{
    return our_clGetPlatformIDs(room, platforms, count_out);
}

void *our_clGetExtensionFunctionAddress(const char *name)
{
    return !name                                     ? NULL
           : !strcmp(name, "clIcdGetPlatformIDsKHR") ? (void *)clIcdGetPlatformIDsKHR
           : !strcmp(name, "clGetPlatformInfo")      ? (void *)our_clGetPlatformInfo
                                                     : NULL;
}

void *our_clGetExtensionFunctionAddressForPlatform(handle of, const char *name)
{
    return of == &platform ? our_clGetExtensionFunctionAddress(name) : NULL;
}

EXPORT void *clGetExtensionFunctionAddress(const char *name) { return our_clGetExtensionFunctionAddress(name); }
EXPORT status clGetPlatformInfo QUERY { return our_clGetPlatformInfo(of, what, room, value, size_out); }

/* Every parameter of these is a pointer or an integer, which a 64-bit machine passes alike. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define BEFORE_1 handle a
#define BEFORE_2 BEFORE_1, handle b
#define BEFORE_3 BEFORE_2, handle c
#define BEFORE_4 BEFORE_3, handle d
#define BEFORE_5 BEFORE_4, handle e
#define BEFORE_6 BEFORE_5, handle f
#define BEFORE_7 BEFORE_6, handle g
#define BEFORE_9 BEFORE_7, handle h, handle i
#define BEFORE_11 BEFORE_9, handle j, handle k
#define LACKS(count) \
    static handle lacks_##count(BEFORE_##count, status *result_out) \
    { \
        return outcome(NULL, CL_INVALID_OPERATION, result_out); \
    }
LACKS(1) LACKS(2) LACKS(3) LACKS(4) LACKS(5) LACKS(6) LACKS(7) LACKS(9) LACKS(11)
static handle lacks_0(void) { return NULL; }
static status lacks(void) { return CL_INVALID_OPERATION; }

__attribute__((constructor)) static void fill_the_table(void)
{
    for (int n = 0; n < API_TABLE_SIZE; n++)
        dispatch[n] = lacks;
#define OFFER(place, type, name, parameters) dispatch[place] = our_##name;
    API_CALLED(OFFER)
    API_DERIVED(OFFER)
#define DECLINE(place, name, count) dispatch[place] = lacks_##count;
    API_LACKING(DECLINE)
}
