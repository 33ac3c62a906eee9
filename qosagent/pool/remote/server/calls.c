/* Turns a request into the driver's call. No pointer or size of the client's reaches the driver unchecked. */
#include <stdlib.h>
#include <string.h>

#include "server.h"

#define OBJECT(n) (request->slots[n]->object)
#define SIZE(n) (request->slots[n]->size)
#define LISTED request->head.listed, request->head.listed ? request->listed : NULL
/* A write has an event in any case, since its bytes are needed until it ends. */
#define ITS_EVENTS LISTED, request->head.made || request->head.bytes ? &request->made.object : NULL

size_t unset_user_events;

void release(struct slot *slot)
{
    status (*let_go)(handle) = slot->kind == CONTEXT   ? cl.clReleaseContext
                               : slot->kind == QUEUE   ? cl.clReleaseCommandQueue
                               : slot->kind == BUFFER  ? cl.clReleaseMemObject
                               : slot->kind == PROGRAM ? cl.clReleaseProgram
                               : slot->kind == KERNEL  ? cl.clReleaseKernel
                                                       : cl.clReleaseEvent;
    unset_user_events -= slot->is_unset;
    if (slot->object)
        let_go(slot->object);
    *slot = (struct slot){0};
}

static bool has_room(struct request *request, size_t size)
{
    return (request->answer = stage(request->answer_size = size));
}

static status query(const struct request *request, ANSWER)
{
    const size_t *words = request->words;
    switch (request->head.name) {
    case ASK_DEVICE: return cl.clGetDeviceInfo(cl.device, words[0], room, value, size_out);
    case ASK_PROGRAM: return cl.clGetProgramInfo(OBJECT(0), words[1], room, value, size_out);
    case ASK_BUILD: return cl.clGetProgramBuildInfo(OBJECT(0), cl.device, words[1], room, value, size_out);
    case ASK_KERNEL: return cl.clGetKernelInfo(OBJECT(0), words[1], room, value, size_out);
    case ASK_GROUP: return cl.clGetKernelWorkGroupInfo(OBJECT(0), cl.device, words[1], room, value, size_out);
    default: return cl.clGetKernelArgInfo(OBJECT(0), words[2], words[1], room, value, size_out);
    }
}

static status ask(struct request *request)
{
    /* This one query takes a pointer to where the answer goes. */
    bool is_binary = request->head.name == ASK_PROGRAM && (uint32_t)request->words[1] == CL_PROGRAM_BINARIES;
    size_t size = 0;
    status result = is_binary ? cl.clGetProgramInfo(OBJECT(0), CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL)
                              : query(request, 0, NULL, &size);
    if (result || !size)
        return result;
    if (size > MOST_TEXT || !has_room(request, size))
        return CL_OUT_OF_HOST_MEMORY;
    memset(request->answer, 0, size);
    return is_binary ? query(request, sizeof request->answer, &request->answer, NULL)
                     : query(request, size, request->answer, NULL);
}

static handle new_buffer(struct request *request, status *result)
{
    size_t size = request->made.size = request->words[2], given = request->head.bytes;
    uint64_t flags = (request->words[1] & ACCESS) | (given ? CL_MEM_COPY_HOST_PTR : 0);
    if (given && given != size)
        return *result = CL_INVALID_VALUE, NULL;
    return cl.clCreateBuffer(OBJECT(0), flags, size, given ? request->bytes : NULL, result);
}

static handle new_part(struct request *request, status *result)
{
    const size_t *region = &request->words[2];
    if (!fits(region[0], request->made.size = region[1], SIZE(0)))
        return *result = CL_INVALID_VALUE, NULL;
    return cl.clCreateSubBuffer(OBJECT(0), request->words[1] & ACCESS, CL_BUFFER_CREATE_TYPE_REGION, region, result);
}

static handle new_program(handle context, bool is_binary, const char *bytes, size_t size, status *result)
{
    return is_binary ? cl.clCreateProgramWithBinary(context, 1, &cl.device, &size, &bytes, NULL, result)
                     : cl.clCreateProgramWithSource(context, 1, &bytes, &size, result);
}

static status build(struct request *request)
{
    const char *options = request->bytes;
    size_t skipped = strlen(options) + 1;
    if (skipped < request->head.bytes) {
        status result;
        handle program = new_program(OBJECT(1), false, options + skipped, request->head.bytes - skipped, &result);
        if (!program)
            return result;
        cl.clReleaseProgram(OBJECT(0));
        OBJECT(0) = program;
    }
    return request->words[2] ? cl.clCompileProgram(OBJECT(0), 1, &cl.device, options, 0, NULL, NULL, NULL, NULL)
                             : cl.clBuildProgram(OBJECT(0), 1, &cl.device, options, NULL, NULL);
}

static handle new_kernel(struct request *request, status *result)
{
    if (!has_room(request, sizeof(uint32_t)))
        return *result = CL_OUT_OF_HOST_MEMORY, NULL;
    memset(request->answer, 0, sizeof(uint32_t));
    handle kernel = cl.clCreateKernel(OBJECT(0), request->bytes, result);
    if (kernel)
        cl.clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof(uint32_t), request->answer, NULL);
    return kernel;
}

static status set_value(struct request *request)
{
    size_t index = request->words[1], size = request->words[2], given = request->head.bytes;
    if (given && given != size)
        return CL_INVALID_ARG_SIZE;
    /* A driver takes the bytes for a buffer as a pointer. Only a buffer or local memory takes NULL. */
    if (given == sizeof(handle) && memcmp(request->bytes, &(handle){0}, given) &&
        !cl.clSetKernelArg(OBJECT(0), index, size, NULL))
        return CL_INVALID_MEM_OBJECT;
    return cl.clSetKernelArg(OBJECT(0), index, size, given ? request->bytes : NULL);
}

static status set_user_event(struct request *request)
{
    struct slot *slot = request->slots[0];
    status result = slot->is_unset ? cl.clSetUserEventStatus(slot->object, request->words[1]) : CL_INVALID_OPERATION;
    if (!result)
        slot->is_unset = false, unset_user_events--;
    return result;
}

static status read_buffer(struct request *request)
{
    size_t offset = request->words[2], size = request->words[3];
    if (!request->head.made || !fits(offset, size, SIZE(1)))
        return CL_INVALID_VALUE;
    if (!has_room(request, size))
        return CL_OUT_OF_HOST_MEMORY;
    return cl.clEnqueueReadBuffer(OBJECT(0), OBJECT(1), false, offset, size, request->answer, ITS_EVENTS);
}

static status move_rect(struct request *request)
{
    triple region = &request->words[2], start = (size_t[3]){0};
    const struct place *place = (const struct place *)&request->words[5];
    bool is_read = request->head.name == READ_RECT;
    if (end_of(place, region) > SIZE(1) || (is_read ? !request->head.made : volume(region) != request->head.bytes))
        return CL_INVALID_VALUE;
#define RECT OBJECT(0), OBJECT(1), false, place->origin, start, region, place->row, place->slice, 0, 0
    if (!is_read)
        return cl.clEnqueueWriteBufferRect(RECT, request->bytes, ITS_EVENTS);
    if (!has_room(request, volume(region)))
        return CL_OUT_OF_HOST_MEMORY;
    return cl.clEnqueueReadBufferRect(RECT, request->answer, ITS_EVENTS);
}

static status copy_rect(struct request *request)
{
    triple region = &request->words[3];
    const struct place *from = (const struct place *)&request->words[6], *to = from + 1;
    if (end_of(from, region) > SIZE(1) || end_of(to, region) > SIZE(2))
        return CL_INVALID_VALUE;
    return cl.clEnqueueCopyBufferRect(OBJECT(0), OBJECT(1), OBJECT(2), from->origin, to->origin, region, from->row,
                                      from->slice, to->row, to->slice, ITS_EVENTS);
}

status perform(struct request *request)
{
    const size_t *words = request->words, given = request->head.bytes;
    handle *made = &request->made.object;
    status result = CL_SUCCESS;
    switch ((enum request_name)request->head.name) {
    case HELLO:
    case BEAT:
    case RELEASE: break;
    case ASK_DEVICE ... ASK_ARGUMENT: return ask(request);
    case NEW_CONTEXT: {
        intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)cl.platform, 0};
        *made = cl.clCreateContext(properties, 1, &cl.device, NULL, NULL, &result);
        break;
    }
    case NEW_QUEUE: *made = cl.clCreateCommandQueue(OBJECT(0), cl.device, words[1], &result); break;
    case NEW_BUFFER: *made = new_buffer(request, &result); break;
    case NEW_PART: *made = new_part(request, &result); break;
    case NEW_PROGRAM: *made = new_program(OBJECT(0), words[1], request->bytes, given, &result); break;
    case BUILD: return build(request);
    case LINK: *made = cl.clLinkProgram(OBJECT(0), 1, &cl.device, request->bytes, LISTED, NULL, NULL, &result); break;
    case NEW_KERNEL: *made = new_kernel(request, &result); break;
    case SET_VALUE: return set_value(request);
    case SET_BUFFER: return cl.clSetKernelArg(OBJECT(0), words[1], sizeof(handle), &OBJECT(2));
    case NEW_USER_EVENT:
        *made = cl.clCreateUserEvent(OBJECT(0), &result);
        unset_user_events += request->made.is_unset = *made;
        break;
    case SET_USER_EVENT: return set_user_event(request);
    case READ: return read_buffer(request);
    case WRITE:
        if (!given || !fits(words[2], given, SIZE(1)))
            return CL_INVALID_VALUE;
        return cl.clEnqueueWriteBuffer(OBJECT(0), OBJECT(1), false, words[2], given, request->bytes, ITS_EVENTS);
    case COPY:
        if (!fits(words[3], words[5], SIZE(1)) || !fits(words[4], words[5], SIZE(2)))
            return CL_INVALID_VALUE;
        return cl.clEnqueueCopyBuffer(OBJECT(0), OBJECT(1), OBJECT(2), words[3], words[4], words[5], ITS_EVENTS);
    case FILL:
        if (!given || !fits(words[2], words[3], SIZE(1)))
            return CL_INVALID_VALUE;
        return cl.clEnqueueFillBuffer(OBJECT(0), OBJECT(1), request->bytes, given, words[2], words[3], ITS_EVENTS);
    case READ_RECT:
    case WRITE_RECT: return move_rect(request);
    case COPY_RECT: return copy_rect(request);
    case LAUNCH:
        if (words[2] < 1 || words[2] > 3)
            return CL_INVALID_WORK_DIMENSION;
        return cl.clEnqueueNDRangeKernel(OBJECT(0), OBJECT(1), words[2], &words[4], &words[7],
                                         words[3] ? &words[10] : NULL, ITS_EVENTS);
    case MARKER: return cl.clEnqueueMarkerWithWaitList(OBJECT(0), ITS_EVENTS);
    case BARRIER: return cl.clEnqueueBarrierWithWaitList(OBJECT(0), ITS_EVENTS);
    case TOUCH: return cl.clEnqueueMigrateMemObjects(OBJECT(0), 1, &OBJECT(1), 0, ITS_EVENTS);
    case REQUEST_COUNT: break;
    }
    return result;
}
