/* Loads OpenCL, and finds the lent device. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "server.h"

#define MOST 64

struct driver cl;

/* An id is a UUID as NVML spells it, or a name. The shim hides other devices of the same name. */
static bool is_called(handle device, const char *id)
{
    unsigned char uuid[16];
    char name[1024] = "GPU";
    if (!cl.clGetDeviceInfo(device, CL_DEVICE_UUID_KHR, sizeof uuid, uuid, NULL)) {
        for (int n = 0; n < 16; n++)
            sprintf(strchr(name, 0), n == 0 || n == 4 || n == 6 || n == 8 || n == 10 ? "-%02x" : "%02x", uuid[n]);
    } else if (!cl.clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name - 1, name, NULL)) {
        name[127] = 0;
        for (char *letter = name; *letter; letter++)
            *letter = *letter >= ' ' && *letter <= '~' ? *letter : '?';
    }
    size_t length = strlen(name);
    return !strncmp(name, id, length) && (!id[length] || id[length] == '#');
}

const char *open_driver(const char *id)
{
    void *library = dlopen("libOpenCL.so.1", RTLD_NOW);
#define FIND(place, type, name, parameters) &&(cl.name = dlsym(library, #name))
    if (!(library API_CALLED(FIND)))
        return "the node has no loader for OpenCL 1.2; install ocl-icd there";
    handle platforms[MOST], devices[MOST];
    uint32_t platform_count = 0;
    cl.clGetPlatformIDs(MOST, platforms, &platform_count);
    for (uint32_t p = 0; p < platform_count && p < MOST; p++) {
        uint32_t count = 0;
        cl.clGetDeviceIDs(cl.platform = platforms[p], UINT32_MAX /* all types */, MOST, devices, &count);
        for (uint32_t d = 0; d < count && d < MOST; d++)
            if (is_called(cl.device = devices[d], id))
                return NULL;
    }
    return "OpenCL does not list the device to an unprivileged account; see what clinfo says on the node";
}
