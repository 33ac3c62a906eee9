/* Driver-API programs that check what they see under the shim, on the stand-in. The argument names one. */
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../../testbed/cuda/api.h"

#define OK(call) assert((call) == CUDA_SUCCESS)
#define MIB (1l << 20)
#define CAP (100 * MIB)
#define BIG (60 * MIB)

enum { NON_BLOCKING = 1, ON_HOST = 2, FLOAT = 0x20, HALF = 0x10, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };

CUresult cuLibraryGetKernel(CUfunction *kernel, void *library, const char *name);

static CUcontext primary;
static CUfunction spin;
static const CUmemAllocationProp on_card = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
static const CUmemAllocationProp on_host = {.location = {ON_HOST, 0}};

static double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static CUresult launch(CUfunction function, double length_ms, CUstream stream)
{
    int64_t length_ns = length_ms * 1e6;
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&length_ns}, NULL);
}

static CUstream new_stream(unsigned flags)
{
    CUstream stream;
    OK(cuStreamCreate(&stream, flags));
    return stream;
}

static long counted(void)
{
    size_t free_bytes, total_bytes;
    OK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    assert(total_bytes == CAP);
    return CAP - free_bytes;
}

#define IS_CAPPED(allocate, release)                                                                                   \
    do {                                                                                                               \
        OK(allocate);                                                                                                  \
        assert(counted() == BIG);                                                                                      \
        assert((allocate) == CUDA_ERROR_OUT_OF_MEMORY);                                                                \
        assert(counted() == BIG);                                                                                      \
        OK(release);                                                                                                   \
        assert(counted() == 0);                                                                                        \
    } while (0)

static void every_allocation_is_capped(void)
{
    CUdeviceptr pointer;
    CUmemoryPool pool;
    CUarray array;
    CUmipmappedArray mipmap;
    size_t bytes;
    OK(cuDeviceTotalMem_v2(&bytes, 0));
    assert(bytes == CAP);
    OK(cuMemPoolCreate(&pool, &on_card));
    IS_CAPPED(cuMemAlloc_v2(&pointer, BIG), cuMemFree_v2(pointer));
    IS_CAPPED(cuMemAllocManaged(&pointer, BIG, 1), cuMemFree_v2(pointer));
    IS_CAPPED(cuMemAllocPitch_v2(&pointer, &bytes, 1000, BIG / 1024, 4), cuMemFree_v2(pointer));
    IS_CAPPED(cuMemAllocAsync(&pointer, BIG, NULL), cuMemFreeAsync(pointer, NULL));
    IS_CAPPED(cuMemAllocAsync_ptsz(&pointer, BIG, NULL), cuMemFreeAsync_ptsz(pointer, NULL));
    IS_CAPPED(cuMemAllocFromPoolAsync(&pointer, BIG, pool, NULL), cuMemFree_v2(pointer));
    IS_CAPPED(cuMemAllocFromPoolAsync_ptsz(&pointer, BIG, pool, NULL), cuMemFreeAsync(pointer, NULL));
    IS_CAPPED(cuMemCreate(&pointer, BIG, &on_card, 0), cuMemRelease(pointer));
    CUDA_ARRAY_DESCRIPTOR flat = {3840, 1024, FLOAT, 4};
    CUDA_ARRAY3D_DESCRIPTOR solid = {1024, 1024, 15, HALF, 2, 0};
    CUDA_ARRAY3D_DESCRIPTOR layers = {1024, 1024, 12, FLOAT, 1, CUDA_ARRAY3D_LAYERED}; /* 48 MiB, then 12 */
    IS_CAPPED(cuArrayCreate_v2(&array, &flat), cuArrayDestroy(array));
    IS_CAPPED(cuArray3DCreate_v2(&array, &solid), cuArrayDestroy(array));
    IS_CAPPED(cuMipmappedArrayCreate(&mipmap, &layers, 2), cuMipmappedArrayDestroy(mipmap));
}

static void a_refused_call_changes_no_count(void)
{
    CUdeviceptr pointer;
    CUarray array;
    size_t pitch;
    assert(cuMemAlloc_v2(NULL, BIG) == 1);
    assert(cuMemAlloc_v2(&pointer, SIZE_MAX) == CUDA_ERROR_OUT_OF_MEMORY);
    assert(cuMemAllocPitch_v2(&pointer, &pitch, 1, MIB, 4) == CUDA_ERROR_OUT_OF_MEMORY); /* all padding */
    assert(cuArrayCreate_v2(&array, &(CUDA_ARRAY_DESCRIPTOR){1l << 32, 1l << 32, FLOAT, 1}) == 2);
    assert(cuArrayCreate_v2(&array, NULL) == 1 && cuMemCreate(&pointer, BIG, NULL, 0) == 1);
    assert(cuLaunchKernelEx(NULL, spin, NULL, NULL) == 1);
    assert(counted() == 0);
    OK(cuMemAlloc_v2(&pointer, BIG));
    assert(cuMemFree_v2(pointer + 1) == 1 && counted() == BIG);

    double began_ms = now_ms(); /* tickets that were never returned would fill the room in flight */
    for (int n = 0; n < 100; n++)
        assert(launch(NULL, 1, NULL) == 400);
    assert(now_ms() - began_ms < 1000);
}

static void memory_elsewhere_is_not_counted(void)
{
    CUdeviceptr pointer;
    CUmemoryPool pool;
    CUarray array;
    OK(cuMemCreate(&pointer, 2 * CAP, &on_host, 0));
    OK(cuMemPoolCreate(&pool, &on_host));
    OK(cuMemAllocFromPoolAsync(&pointer, 2 * CAP, pool, NULL));
    OK(cuArray3DCreate_v2(&array, &(CUDA_ARRAY3D_DESCRIPTOR){MIB, MIB, 1, FLOAT, 1, CUDA_ARRAY3D_SPARSE}));
    OK(cuMemCreate(&pointer, BIG, &(CUmemAllocationProp){.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1}}, 0));
    assert(counted() == 0);
    CUcontext second;
    OK(cuCtxCreate_v2(&second, 0, 1));
    assert(counted() == BIG);
}

static void mapped_memory_counts_until_it_is_unmapped(void)
{
    CUmemGenericAllocationHandle handle;
    CUdeviceptr range = 1l << 32;
    for (int half = 0; half < 2; half++) {
        OK(cuMemCreate(&handle, BIG / 2, &on_card, 0));
        OK(cuMemMap(range + half * BIG / 2, BIG / 2, 0, handle, 0));
        OK(cuMemRelease(handle));
    }
    assert(counted() == BIG);
    OK(cuMemRetainAllocationHandle(&handle, (void *)range));
    OK(cuMemUnmap(range, BIG));
    assert(counted() == BIG / 2);
    OK(cuMemRelease(handle));
    assert(counted() == 0);
}

static void fill(void)
{
    CUdeviceptr pointer;
    OK(cuMemAlloc_v2(&pointer, BIG));
    OK(launch(spin, 0.1, NULL));
    OK(cuCtxSynchronize());
    OK(launch(spin, 200, NULL));
    OK(launch(spin, 200, new_stream(0)));
}

static void a_context_takes_its_memory_and_its_events_along(void)
{
    CUdeviceptr lasting;
    CUcontext own;
    OK(cuCtxCreate_v2(&own, 0, 0));
    OK(cuMemAllocAsync(&lasting, MIB, NULL));
    fill();
    OK(cuCtxDestroy_v2(own));
    assert(counted() == MIB);

    fill();
    OK(cuDevicePrimaryCtxReset(0));
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    assert(counted() == MIB);

    fill();
    OK(cuDevicePrimaryCtxRelease_v2(0)); /* one of two */
    assert(counted() == MIB + BIG);
    OK(cuDevicePrimaryCtxRelease(0));
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    assert(counted() == MIB);
    fill();
}

static void *launch_beside(void *stream)
{
    OK(cuCtxSetCurrent(primary));
    for (int n = 0; n < 20; n++)
        OK(launch(spin, 0.5, stream));
    return NULL;
}

static void a_global_capture_survives_work_in_flight(void)
{
    CUstream stream = new_stream(0), other = new_stream(NON_BLOCKING);
    CUgraph graph;
    CUdeviceptr pointer;
    pthread_t thread;
    OK(launch(spin, 20, stream));
    OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch(spin, 1, stream));
    OK(cuMemAllocAsync(&pointer, MIB, stream));
    OK(launch(spin, 1, other));
    pthread_create(&thread, NULL, launch_beside, other);
    pthread_join(thread, NULL);
    usleep(50000);
    OK(cuStreamEndCapture(stream, &graph));
    assert(counted() == MIB);
}

static void *query(void *event) { return (void *)(long)cuEventQuery(event); }

/* What the case above relies on. */
static void the_stand_in_breaks_a_capture_at_a_query(void)
{
    CUstream stream = new_stream(0);
    CUgraph graph;
    CUevent event;
    pthread_t thread;
    void *result;
    OK(cuEventCreate(&event, 0));
    OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    pthread_create(&thread, NULL, query, event);
    pthread_join(thread, &result);
    assert((long)result == CAPTURE_UNSUPPORTED && (int)cuStreamEndCapture(stream, &graph) == CAPTURE_INVALIDATED);
}

/* Under a cap of a tenth, 100 ms of work is paid for after a second. */
static void collectives_and_captured_launches_wait_for_no_turn(void)
{
    CUstream stream = new_stream(0);
    CUfunction function, kernel;
    CUgraph graph;
    OK(cuModuleGetFunction(&function, NULL, "ncclKernel_AllReduce_RING_LL_Sum_float"));
    OK(cuLibraryGetKernel(&kernel, NULL, "_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE"));
    OK(launch(spin, 100, NULL));
    usleep(150000);
    double began_ms = now_ms();
    for (int n = 0; n < 3; n++)
        OK(launch(function, 1, NULL) || launch(kernel, 1, NULL));
    OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch(spin, 1, stream));
    OK(cuStreamEndCapture(stream, &graph));
    double between_ms = now_ms();
    OK(launch(spin, 1, NULL));
    assert(between_ms - began_ms < 150 && now_ms() - between_ms > 200);
}

/* Unreported, the long kernel would hold the others back for 50 ms each, once they had filled the room in flight. */
static void a_long_kernel_holds_up_no_other_stream(void)
{
    CUstream stream = new_stream(NON_BLOCKING);
    OK(launch(spin, 5000, new_stream(NON_BLOCKING)));
    double began_ms = now_ms();
    for (int n = 0; n < 100; n++)
        OK(launch(spin, 1, stream));
    OK(cuStreamSynchronize(stream));
    assert(now_ms() - began_ms < 1000);
}

/* The ASan of gcc 12 does not hold its locks across a fork, so a child's check for leaks could wait for ever. */
static int is_child;
__attribute__((visibility("default"))) int __lsan_is_turned_off(void) { return is_child; }

static void a_child_leaves_its_parents_work_alone(void)
{
    fill();
    for (int n = 0, status; n < 5; n++) {
        if (!fork()) {
            is_child = 1;
            assert(launch(spin, 1, NULL) == CUDA_ERROR_NOT_INITIALIZED);
            assert(cuDevicePrimaryCtxReset_v2(0) == CUDA_ERROR_NOT_INITIALIZED);
            exit(0);
        }
        assert(wait(&status) > 0 && status == 0);
    }
    assert(counted() == BIG);
    OK(launch(spin, 1, NULL));
}

static void *churn(void *number)
{
    CUcontext context;
    CUdeviceptr pointer;
    for (int round = 0; round < 5; round++) {
        bool is_own = (long)number % 2;
        OK(is_own ? cuCtxCreate_v2(&context, 0, round % 2) : cuDevicePrimaryCtxRetain(&context, 0));
        OK(cuCtxSetCurrent(context));
        for (int n = 0; n < 200; n++) {
            OK(launch(spin, 0.01, n % 2 ? CU_STREAM_PER_THREAD : NULL));
            OK(cuMemAlloc_v2(&pointer, (1 + (long)number) * MIB) || cuMemFree_v2(pointer));
            if (n % 50 == 0)
                usleep(2000);
        }
        OK(is_own ? cuCtxDestroy_v2(context) : cuDevicePrimaryCtxRelease_v2(0));
    }
    return NULL;
}

static void threads_launch_allocate_and_end_contexts_at_once(void)
{
    pthread_t threads[4];
    for (long n = 0; n < 4; n++)
        pthread_create(&threads[n], NULL, churn, (void *)n);
    for (int n = 0; n < 4; n++)
        pthread_join(threads[n], NULL);
    assert(counted() == 0);
}

/* Runs after the driver's own exit handler, and gives a thread that still polls the time to be caught. */
static void linger(void) { usleep(20000); }

static void exit_with_work_in_flight(void) { fill(); }

static bool gives(const char *name, int version, int flags, const char *library, const char *symbol)
{
    void *function;
    Dl_info found;
    OK(cuGetProcAddress_v2(name, &function, version, flags, NULL));
    return dladdr(function, &found) && !strcmp(basename(found.dli_fname), library) && !strcmp(found.dli_sname, symbol);
}

static void a_hook_is_chosen_by_name_version_and_flags(void)
{
    assert(gives("cuLaunchKernel", 4000, 0, "libqosgpu.so", "cuLaunchKernel"));
    assert(gives("cuLaunchKernel", 12000, 1, "libqosgpu.so", "cuLaunchKernel"));
    assert(gives("cuLaunchKernel", 14000, 2, "libqosgpu.so", "cuLaunchKernel_ptsz"));
    assert(gives("cuLaunchKernel", 99000, 0, "libcuda.so.1", "cuLaunchKernel_v99"));
    assert(gives("cuMemAlloc", 2000, 0, "libcuda.so.1", "cuMemAlloc"));
    assert(gives("cuMemAlloc", 12000, 2, "libqosgpu.so", "cuMemAlloc_v2"));
    assert(gives("cuGetProcAddress", 11080, 0, "libqosgpu.so", "cuGetProcAddress"));
    assert(gives("cuGetProcAddress", 12000, 0, "libqosgpu.so", "cuGetProcAddress_v2"));
    assert(gives("cuCtxSynchronize", 12000, 0, "libcuda.so.1", "cuCtxSynchronize"));
    void *function;
    CUdriverProcAddressQueryResult status;
    OK(cuGetProcAddress_v2("cuLaunchKernelEx", &function, 11030, 0, &status));
    assert(!function && status != CU_GET_PROC_ADDRESS_SUCCESS);
    assert(cuGetProcAddress(NULL, NULL, 12000, 0) == 1);
}

static void print_cards(void)
{
    CUuuid uuid;
    for (int device = 0; !cuDeviceGetUuid_v2(&uuid, device); device++)
        printf("%d\n", uuid.bytes[15]);
}

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(every_allocation_is_capped),
    CASE(a_refused_call_changes_no_count),
    CASE(memory_elsewhere_is_not_counted),
    CASE(mapped_memory_counts_until_it_is_unmapped),
    CASE(a_context_takes_its_memory_and_its_events_along),
    CASE(a_global_capture_survives_work_in_flight),
    CASE(the_stand_in_breaks_a_capture_at_a_query),
    CASE(collectives_and_captured_launches_wait_for_no_turn),
    CASE(a_long_kernel_holds_up_no_other_stream),
    CASE(a_child_leaves_its_parents_work_alone),
    CASE(threads_launch_allocate_and_end_contexts_at_once),
    CASE(exit_with_work_in_flight),
    CASE(a_hook_is_chosen_by_name_version_and_flags),
    CASE(print_cards),
};

int main(int count, char **arguments)
{
    atexit(linger);
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    OK(cuCtxSetCurrent(primary));
    OK(cuModuleGetFunction(&spin, NULL, "spin"));
    for (size_t n = 0; count == 2 && n < sizeof cases / sizeof *cases; n++)
        if (!strcmp(cases[n].name, arguments[1]))
            return cases[n].run(), 0;
    return 2;
}
