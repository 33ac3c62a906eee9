/* Uses OpenCL 1.2's compute calls, well and badly, and prints what comes of each. A remote device must print the same
 * as the local one. Given any argument, it tries what only a remote one lacks, and prints the errors. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_1_APIS
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define N 100000
#define SHOW(call) printf("%s: %ld\n", #call, (long)(call))
#define OK(call) ((call) ? printf("FAILED %s\n", #call), exit(1) : (void)0)
#define ERROR_OF(call) (call, error)
#define NO_EVENTS 0, NULL, NULL
#define BYTES (N * sizeof(cl_uint))

static const char *source = "kernel void stir(global uint *x, ulong by) {\n"
                            "    size_t i = get_global_id(0); x[i] = x[i] * by + i; }\n"
                            "kernel void sum(global uint *x, local uint *y) {\n"
                            "    size_t i = get_local_id(0); y[i] = x[get_global_id(0)];\n"
                            "    barrier(CLK_LOCAL_MEM_FENCE);\n"
                            "    x[get_global_id(0)] = y[i] + y[(i + 1) % get_local_size(0)]; }\n"
                            "kernel void say(global uint *x) { printf(\"a kernel says %d\\n\", x ? 1 : 0); }\n";
static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_program program;
static cl_int error;
static cl_uint counting[N], seen[N];
static atomic_int called;

static long digest(const void *bytes, size_t size)
{
    unsigned hash = 0;
    for (size_t n = 0; n < size; n++)
        hash = hash * 31 + ((const unsigned char *)bytes)[n];
    return hash;
}

static cl_mem filled(void) { return clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, BYTES, counting, NULL); }

static long contents(cl_mem buffer)
{
    OK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, BYTES, seen, NO_EVENTS));
    return digest(seen, BYTES);
}

static cl_kernel stirring(cl_program from, cl_mem buffer)
{
    cl_kernel kernel = clCreateKernel(from, "stir", NULL);
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer) || clSetKernelArg(kernel, 1, 8, &(cl_ulong){2654435761}));
    return kernel;
}

static long stirred_by(cl_program from)
{
    cl_mem buffer = filled();
    cl_kernel kernel = stirring(from, buffer);
    OK(clEnqueueNDRangeKernel(queue, kernel, 1, &(size_t){7}, &(size_t){N - 7}, NULL, NO_EVENTS));
    long found = contents(buffer);
    OK(clReleaseKernel(kernel) || clReleaseMemObject(buffer));
    return found;
}

static void transfers(void)
{
    cl_mem one = filled(), other = filled();
    SHOW(clEnqueueWriteBuffer(queue, one, CL_FALSE, 400, 70000, counting + 5, NO_EVENTS));
    SHOW(clEnqueueCopyBuffer(queue, one, other, 4, 800, 90000, NO_EVENTS));
    SHOW(clEnqueueCopyBuffer(queue, other, other, 0, 200000, 1000, NO_EVENTS));
    SHOW(clEnqueueFillBuffer(queue, other, &(cl_ulong){0x123456789}, 8, 64, 800, NO_EVENTS));
    SHOW(contents(other));
    SHOW(clEnqueueCopyBuffer(queue, other, other, 0, 500, 1000, NO_EVENTS));
    SHOW(clEnqueueCopyBuffer(queue, one, other, 4, 0, BYTES, NO_EVENTS));
    SHOW(clEnqueueFillBuffer(queue, other, &(cl_ulong){1}, 8, 4, 800, NO_EVENTS));
    SHOW(clEnqueueReadBuffer(queue, one, CL_TRUE, 4, BYTES, seen, NO_EVENTS));
    SHOW(clEnqueueWriteBuffer(queue, one, CL_TRUE, 0, 4, NULL, NO_EVENTS));
    SHOW(clEnqueueReadBuffer(queue, one, CL_TRUE, 0, 4, seen, 1, NULL, NULL));

    size_t there[] = {8, 2, 1}, here[] = {4, 1, 2}, region[] = {40, 5, 3}, too_deep[] = {40, 5, 3000};
    SHOW(clEnqueueWriteBufferRect(queue, one, CL_FALSE, there, here, region, 100, 1000, 64, 640, counting, NO_EVENTS));
    SHOW(clEnqueueCopyBufferRect(queue, one, other, there, here, region, 100, 1000, 0, 0, NO_EVENTS));
    SHOW(contents(other));
    SHOW(clEnqueueReadBufferRect(queue, one, CL_TRUE, here, there, region, 60, 0, 80, 800, seen, NO_EVENTS));
    SHOW(digest(seen, BYTES));
    SHOW(clEnqueueReadBufferRect(queue, one, CL_TRUE, here, there, too_deep, 60, 0, 0, 0, seen, NO_EVENTS));
    SHOW(clEnqueueReadBufferRect(queue, one, CL_TRUE, here, there, region, 20, 0, 0, 0, seen, NO_EVENTS));

    /* Through the program's memory, with no wait between the two. */
    static cl_uint between[N];
    cl_kernel kernel = stirring(program, one);
    for (int n = 0; n < 20; n++)
        OK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &(size_t){N}, NULL, NO_EVENTS) ||
           clEnqueueReadBuffer(queue, one, CL_FALSE, 0, BYTES, between, NO_EVENTS) ||
           clEnqueueWriteBuffer(queue, other, CL_FALSE, 0, BYTES, between, NO_EVENTS));
    SHOW(contents(other));
}

static void on_destruction(cl_mem buffer, void *digit) { (void)buffer, called = called * 10 + (long)digit; }

static void buffers(void)
{
    static _Alignas(4096) cl_uint own[N];
    cl_mem whole = filled(), lent = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, BYTES, own, NULL), parent;
    cl_mem part = clCreateSubBuffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, &(cl_buffer_region){1024, 4096}, NULL);
    cl_uint *mapped = clEnqueueMapBuffer(queue, part, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 16, 64, NO_EVENTS, NULL),
            count;
    SHOW(mapped[3]++);
    SHOW(clGetMemObjectInfo(part, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof parent, &parent, NULL) ?: parent == whole);
    SHOW(clEnqueueUnmapMemObject(queue, part, mapped + 1, NO_EVENTS));
    SHOW(clEnqueueUnmapMemObject(queue, part, mapped, NO_EVENTS));
    SHOW(contents(whole));
    mapped = clEnqueueMapBuffer(queue, whole, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION, 0, 4000, NO_EVENTS, NULL);
    SHOW(clGetMemObjectInfo(whole, CL_MEM_MAP_COUNT, sizeof count, &count, NULL) ?: (int)count);
    SHOW(clEnqueueUnmapMemObject(queue, whole, memset(mapped, 5, 4000), NO_EVENTS));
    SHOW(clEnqueueCopyBuffer(queue, whole, lent, 0, 0, BYTES, NO_EVENTS));
    SHOW((cl_uint *)clEnqueueMapBuffer(queue, lent, CL_TRUE, CL_MAP_READ, 8, BYTES - 8, NO_EVENTS, NULL) - own);
    SHOW(digest(own + 2, BYTES - 8));
    SHOW(clEnqueueMigrateMemObjects(queue, 1, &whole, 0, NO_EVENTS));

    cl_mem closed = clCreateBuffer(context, CL_MEM_HOST_NO_ACCESS, 64, NULL, NULL);
    SHOW(clEnqueueReadBuffer(queue, closed, CL_TRUE, 0, 4, seen, NO_EVENTS));
    SHOW(ERROR_OF(clCreateBuffer(context, 0, 0, NULL, &error)));
    SHOW(ERROR_OF(clCreateBuffer(context, 0, 1L << 50, NULL, &error)));
    SHOW(ERROR_OF(clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, 4, NULL, &error)));
    SHOW(ERROR_OF(clCreateBuffer(context, CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY, 4, NULL, &error)));
    SHOW(ERROR_OF(clCreateSubBuffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, &(cl_buffer_region){1024, BYTES}, &error)));
    called = 0;
    OK(clSetMemObjectDestructorCallback(closed, on_destruction, (void *)1) ||
       clSetMemObjectDestructorCallback(closed, on_destruction, (void *)2) || clReleaseMemObject(closed));
    SHOW(called);
}

/* Each bad call follows a good one like it, so that it would go in a batch if nothing told them apart. */
static void kernels(void)
{
    cl_mem buffer = filled();
    cl_kernel sum = clCreateKernel(program, "sum", NULL), unset = clCreateKernel(program, "sum", NULL), all[3];
    cl_uint count;
    char name[64];
    SHOW(clSetKernelArg(sum, 0, sizeof buffer, &buffer));
    SHOW(clSetKernelArg(sum, 0, 4, &buffer));
    SHOW(clSetKernelArg(sum, 1, 400, NULL));
    SHOW(clSetKernelArg(sum, 1, 400, seen));
    SHOW(clSetKernelArg(sum, 2, 400, NULL));
    for (int n = 0; n < 2; n++) {
        SHOW(clEnqueueNDRangeKernel(queue, sum, 1, NULL, &(size_t){N}, &(size_t){100}, NO_EVENTS));
        SHOW(clEnqueueNDRangeKernel(queue, sum, 1, NULL, &(size_t){N - 1}, &(size_t){100}, NO_EVENTS));
        SHOW(clEnqueueNDRangeKernel(queue, sum, 1, NULL, &(size_t){N}, &(size_t){N}, NO_EVENTS));
        SHOW(clEnqueueNDRangeKernel(queue, sum, 0, NULL, &(size_t){N}, NULL, NO_EVENTS));
        SHOW(clEnqueueNDRangeKernel(queue, unset, 1, NULL, &(size_t){N}, &(size_t){100}, NO_EVENTS));
    }
    SHOW(contents(buffer));
    SHOW(ERROR_OF(clCreateKernel(program, "absent", &error)));
    SHOW(clCreateKernelsInProgram(program, 3, all, &count) ?: (int)count);
    for (int n = 0; n < 3; n++)
        OK(clGetKernelInfo(all[n], CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL)), puts(name);
    OK(clGetKernelArgInfo(sum, 1, CL_KERNEL_ARG_NAME, sizeof name, name, NULL)), puts(name);
    SHOW(clGetKernelInfo(sum, CL_KERNEL_FUNCTION_NAME, 2, name, NULL));
    SHOW(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));

    cl_kernel say = clCreateKernel(program, "say", NULL);
    OK(clSetKernelArg(say, 0, sizeof buffer, NULL) || clEnqueueTask(queue, say, NO_EVENTS) || clFinish(queue));
}

static cl_program from(const char *text) { return clCreateProgramWithSource(context, 1, &text, NULL, NULL); }

static void programs(void)
{
    size_t size;
    char log[4096];
    OK(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL));
    const unsigned char *binary = malloc(size);
    OK(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL));
    cl_program again = clCreateProgramWithBinary(context, 1, &device, &size, &binary, NULL, NULL);
    SHOW(clBuildProgram(again, 0, NULL, NULL, NULL, NULL) ?: stirred_by(again));

    cl_program broken = from("\n\nkernel void k() { nonsense; }");
    SHOW(clBuildProgram(broken, 1, &device, "", NULL, NULL));
    OK(clGetProgramBuildInfo(broken, device, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL));
    SHOW(strstr(log, ":3:") && strstr(log, "nonsense"));
    SHOW(ERROR_OF(clCreateKernel(broken, "k", &error)));

    cl_program header = from("uint twice(uint x);"), parts[] = {
        from("#include \"twice.h\"\nuint twice(uint x) { return x + x; }"),
        from("#include \"twice.h\"\nkernel void stir(global uint *x, ulong by) { x[get_global_id(0)] = twice(by); }")};
    for (int n = 0; n < 2; n++)
        SHOW(clCompileProgram(parts[n], 0, NULL, NULL, 1, &header, (const char *[]){"twice.h"}, NULL, NULL));
    cl_program linked = clLinkProgram(context, 0, NULL, NULL, 2, parts, NULL, NULL, &error);
    SHOW(error ?: stirred_by(linked));
}

static void on_end(cl_event event, cl_int result, void *data) { (void)event, (void)data, called = result + 1; }

static void events(void)
{
    cl_command_queue timed = clCreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, NULL);
    cl_command_queue loose = clCreateCommandQueueWithProperties(
        context, device, (cl_queue_properties[]){CL_QUEUE_PROPERTIES, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, 0}, NULL);
    cl_mem buffer = filled();
    cl_kernel kernel = stirring(program, buffer);
    cl_event gate = clCreateUserEvent(context, NULL), launched, fetched, marked;
    cl_ulong start, end;
    cl_uint type;
    cl_int state;
    called = 0;
    OK(clEnqueueNDRangeKernel(timed, kernel, 1, NULL, &(size_t){N}, NULL, 1, &gate, &launched) ||
       clSetEventCallback(launched, CL_COMPLETE, on_end, NULL) ||
       clEnqueueReadBuffer(loose, buffer, CL_FALSE, 0, BYTES, seen, 1, &launched, &fetched) ||
       clEnqueueMarkerWithWaitList(queue, 1, &fetched, &marked) || clFlush(timed) || clFlush(loose));
    usleep(20000);
    SHOW(clGetEventInfo(marked, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL) ?: state > CL_COMPLETE);
    SHOW(clGetEventProfilingInfo(launched, CL_PROFILING_COMMAND_END, 8, &end, NULL));
    SHOW(clSetUserEventStatus(gate, CL_COMPLETE));
    SHOW(clSetUserEventStatus(gate, CL_COMPLETE));
    SHOW(clWaitForEvents(1, &marked) ?: digest(seen, BYTES)); /* what another queue has read by then */
    OK(clGetEventProfilingInfo(launched, CL_PROFILING_COMMAND_START, 8, &start, NULL) ||
       clGetEventProfilingInfo(launched, CL_PROFILING_COMMAND_END, 8, &end, NULL));
    SHOW(start < end && end - start < 60e9);
    SHOW(clGetEventInfo(fetched, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL) ?: (int)type);
    while (!called)
        usleep(1000);
    SHOW(called);

    /* A program may poll, and never flush or wait. */
    OK(clEnqueueBarrierWithWaitList(queue, 0, NULL, &marked));
    do
        OK(clGetEventInfo(marked, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL));
    while (state);

    gate = clCreateUserEvent(context, NULL);
    OK(clEnqueueReadBuffer(timed, buffer, CL_FALSE, 0, BYTES, seen, 1, &gate, &fetched) ||
       clSetUserEventStatus(gate, -7));
    SHOW(clWaitForEvents(1, &fetched));
    SHOW(contents(buffer));
}

static void open_gate(cl_event event, cl_int result, void *gate)
{
    (void)event, (void)result, clSetUserEventStatus(gate, 0);
}
static void open_last(cl_mem buffer, void *gate) { (void)buffer, clSetUserEventStatus(gate, 0); }

/* Until a gate is opened, the program may fill what a write behind it is to send. */
static void gates(void)
{
    static cl_uint passing[N];
    cl_mem from = filled(), to = clCreateBuffer(context, 0, BYTES, NULL, NULL);
    cl_command_queue loose = clCreateCommandQueue(context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    cl_event gate = clCreateUserEvent(context, NULL), last = clCreateUserEvent(context, NULL), fetched, written;
    cl_uint late[4] = {0}, type,
            *mapped = clEnqueueMapBuffer(queue, from, CL_TRUE, CL_MAP_WRITE, 16, 16, NO_EVENTS, NULL);
    OK(clEnqueueUnmapMemObject(queue, from, mapped, 1, &gate, NULL) ||
       clEnqueueWriteBuffer(queue, from, CL_FALSE, 404, sizeof late, late, NO_EVENTS) ||
       clEnqueueWriteBufferRect(queue, from, CL_FALSE, (size_t[]){4, 20, 0}, (size_t[]){4, 0, 0}, (size_t[]){4, 2, 1},
                                40, 0, 8, 0, late, NO_EVENTS) ||
       clEnqueueReadBuffer(queue, from, CL_FALSE, 0, BYTES, passing, 0, NULL, &fetched) ||
       clEnqueueWriteBuffer(loose, to, CL_FALSE, 0, BYTES, passing, 1, &fetched, &written) || clFlush(queue));
    mapped[1] = 41, late[1] = 42, late[3] = 43;
    OK(clSetUserEventStatus(gate, CL_COMPLETE) || clWaitForEvents(1, &written));
    SHOW(contents(to));
    SHOW(seen[5] == 41 && seen[102] == 42 && seen[211] == 43);
    SHOW(clGetEventInfo(written, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL) ?: (int)type);

    /* Out of order, a command passes one that waits. */
    gate = clCreateUserEvent(context, NULL);
    mapped = clEnqueueMapBuffer(loose, from, CL_FALSE, CL_MAP_READ, 0, BYTES, 1, &gate, &fetched, NULL);
    OK(clEnqueueUnmapMemObject(loose, from, mapped, 1, &fetched, NULL));
    mapped = clEnqueueMapBuffer(loose, to, CL_FALSE, CL_MAP_WRITE_INVALIDATE_REGION, 0, 16, 0, NULL, &written, NULL);
    SHOW(clWaitForEvents(1, &written));
    OK(clSetMemObjectDestructorCallback(from, open_last, last) || clReleaseMemObject(from) ||
       clSetEventCallback(gate, CL_SUBMITTED, open_gate, gate));
    SHOW(clWaitForEvents(1, &last));
}

static void read_at_exit(void)
{
    SHOW(contents(filled()));
    puts("done");
}

static void *work_apart(void *result)
{
    cl_command_queue own = clCreateCommandQueue(context, device, 0, NULL);
    cl_uint values[256];
    for (int round = 0; round < 200; round++) {
        cl_event done;
        cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof values, counting + round, NULL);
        cl_kernel kernel = stirring(program, buffer);
        OK(clEnqueueNDRangeKernel(own, kernel, 1, NULL, &(size_t){256}, NULL, 0, NULL, &done) || clReleaseEvent(done) ||
           clEnqueueReadBuffer(own, buffer, round % 2, 0, sizeof values, values, NO_EVENTS) ||
           clReleaseKernel(kernel) || clReleaseMemObject(buffer) || (round % 2 ? 0 : clFinish(own)));
        *(long *)result += digest(values, sizeof values);
    }
    OK(clReleaseCommandQueue(own));
    return NULL;
}

static void threads(void)
{
    pthread_t workers[3];
    long results[3] = {0};
    for (int n = 0; n < 3; n++)
        pthread_create(&workers[n], NULL, work_apart, &results[n]);
    for (int n = 0; n < 3; n++)
        pthread_join(workers[n], NULL), SHOW(results[n]);
}

static void lacking(void)
{
    cl_image_format format = {CL_R, CL_FLOAT};
    cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE1D, .image_width = 8};
    cl_kernel kernel = clCreateKernel(program, "stir", NULL);
    printf("%d ", ERROR_OF(clCreateImage(context, 0, &format, &shape, NULL, &error)));
    printf("%d ", ERROR_OF(clCreateImage3D(context, 0, &format, 2, 2, 2, 0, 0, NULL, &error)));
    printf("%d ", ERROR_OF(clCreateSampler(context, CL_FALSE, CL_ADDRESS_NONE, CL_FILTER_NEAREST, &error)));
    printf("%d ", ERROR_OF(clCloneKernel(kernel, &error)));
    printf("%d ",
           clCreateSubDevices(device, (cl_device_partition_property[]){CL_DEVICE_PARTITION_EQUALLY, 1, 0}, NO_EVENTS));
    printf("%d ", clSVMAlloc(context, 0, 64, 0) == NULL);
    printf("%d ", clSetKernelArg(kernel, 0, sizeof(cl_mem), &(cl_ulong){0xBAD0BAD0})); /* which crashes a local one */
    int how;
    if (!fork())
        _exit(-clFinish(queue));
    wait(&how);
    printf("%d %d\n", -WEXITSTATUS(how), clFinish(queue));
}

int main(int count, char **words)
{
    cl_platform_id platform;
    (void)words;
    if (count == 1)
        atexit(read_at_exit); /* before the driver can add a handler of its own */
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int n = 0; n < N; n++)
        counting[n] = n;
    OK(clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    OK(clBuildProgram(program = from(source), 0, NULL, "-cl-kernel-arg-info", NULL, NULL));
    if (count > 1)
        return lacking(), 0;
    SHOW(stirred_by(program));
    transfers(), buffers(), kernels(), programs(), events(), gates(), threads();
}
