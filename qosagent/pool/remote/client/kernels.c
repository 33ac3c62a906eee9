/* Kernels, their arguments and their launches. */
#include "programs.h"

#define MOST_ARGUMENTS 4096

struct kernel {
    struct object object;
    uint64_t function; /* the same for all kernels of one name in one build */
    uint32_t count;
    uint64_t *shapes, all; /* of each argument that is set, and their exclusive or */
};

static void finish(void *object)
{
    struct kernel *kernel = object;
    ((struct program *)kernel->object.parent)->kernels--;
    free(kernel->shapes);
}

handle our_clCreateKernel(handle given, const char *name, status *result_out)
{
    struct program *program = as(given, PROGRAM);
    if (!program || !name || strlen(name) > MOST_VALUE)
        return outcome(NULL, program ? CL_INVALID_VALUE : CL_INVALID_PROGRAM, result_out);
    struct kernel *kernel = new_object(sizeof *kernel, KERNEL, program, finish);
    if (!kernel)
        return outcome(NULL, CL_OUT_OF_HOST_MEMORY, result_out);
    program->kernels++;
    kernel->function = SHAPE(program->build, mix(name, strlen(name)));
    struct call call = {NEW_KERNEL, {program->object.id}, .bytes = name, strlen(name), .made = &kernel->object};
    status result = ask(call, sizeof kernel->count, &kernel->count, NULL);
    if (!result && (kernel->count > MOST_ARGUMENTS || !(kernel->shapes = calloc(kernel->count + 1, sizeof(uint64_t)))))
        result = CL_OUT_OF_HOST_MEMORY;
    return outcome(kernel, result, result_out);
}

status our_clCreateKernelsInProgram(handle program, uint32_t room, handle *kernels, uint32_t *count_out)
{
    if (!as(program, PROGRAM))
        return CL_INVALID_PROGRAM;
    struct call call = {.name = ASK_PROGRAM, .words = {((struct object *)program)->id, CL_PROGRAM_KERNEL_NAMES}};
    status result = send_call(&call);
    uint32_t count = 0;
    for (char *rest = result ? NULL : call.answer, *name; !result && (name = strsep(&rest, ";")) && *name;) {
        if (kernels && count == room)
            result = CL_INVALID_VALUE;
        else if (kernels)
            kernels[count] = our_clCreateKernel(program, name, &result);
        count += !result;
    }
    while (result && kernels && count)
        drop(kernels[--count]);
    free(call.answer);
    if (count_out)
        *count_out = count;
    return result;
}

status our_clSetKernelArg(handle given, uint32_t index, size_t size, const void *value)
{
    struct kernel *kernel = as(given, KERNEL);
    if (!kernel || index >= kernel->count || (value && size > MOST_VALUE))
        return !kernel ? CL_INVALID_KERNEL : index >= kernel->count ? CL_INVALID_ARG_INDEX : CL_INVALID_ARG_SIZE;
    handle pointer = NULL;
    if (value && size == sizeof pointer)
        memcpy(&pointer, value, size);
    uint32_t buffer = pointer ? buffer_number(pointer) : 0;
    struct call call = {SET_VALUE, {kernel->object.id, index, size}, .bytes = value, value ? size : 0};
    if (buffer)
        call = (struct call){.name = SET_BUFFER, .words = {kernel->object.id, index, buffer}};
    bool is_foreign = buffer && ((struct object *)pointer)->context != kernel->object.context;
    call.shape = SHAPE(kernel->function, index, size, !value, !pointer, !buffer, is_foreign);
    status result = send_call(&call);
    free(call.answer);
    if (!result)
        kernel->all ^= kernel->shapes[index] ^ call.shape, kernel->shapes[index] = call.shape;
    return result;
}

static status launch(handle queue, struct kernel *kernel, uint32_t type, uint32_t dimensions, triple offset,
                     triple global, triple group, EVENTS)
{
    if (!as(queue, QUEUE) || !as(kernel, KERNEL))
        return as(queue, QUEUE) ? CL_INVALID_KERNEL : CL_INVALID_COMMAND_QUEUE;
    if (((struct object *)queue)->context != kernel->object.context)
        return CL_INVALID_CONTEXT;
    if (dimensions < 1 || dimensions > 3 || !global)
        return global ? CL_INVALID_WORK_DIMENSION : CL_INVALID_GLOBAL_WORK_SIZE;
    struct command command = {.call = {.name = LAUNCH, .words = {0, kernel->object.id, dimensions, group != NULL}},
                              type};
    size_t *words = command.call.words;
    bool is_plain = true; /* so that only the group and the arguments can be at fault */
    for (uint32_t n = 0; n < dimensions; n++) {
        words[4 + n] = offset ? offset[n] : 0, words[7 + n] = global[n], words[10 + n] = group ? group[n] : 0;
        is_plain &= !((words[4 + n] | (global[n] - 1)) >> 31) && (!group || (group[n] && global[n] % group[n] == 0));
    }
    command.call.shape =
        is_plain ? SHAPE(kernel->function, kernel->all, dimensions, words[10], words[11], words[12]) : 0;
    return enqueue(queue, command, waits, wait_list, event_out);
}

status our_clEnqueueNDRangeKernel(handle queue, handle kernel, uint32_t dimensions, triple offset, triple global,
                                  triple group, EVENTS)
{
    return launch(queue, kernel, CL_COMMAND_NDRANGE_KERNEL, dimensions, offset, global, group, waits, wait_list,
                  event_out);
}

status our_clEnqueueTask(handle queue, handle kernel, EVENTS)
{
    size_t one = 1;
    return launch(queue, kernel, CL_COMMAND_TASK, 1, NULL, &one, &one, waits, wait_list, event_out);
}

static status ask_of(handle kernel, enum request_name name, uint32_t what, uint32_t index, ANSWER)
{
    if (!as(kernel, KERNEL))
        return CL_INVALID_KERNEL;
    return ask((struct call){.name = name, .words = {((struct object *)kernel)->id, what, index}}, room, value,
               size_out);
}

status our_clGetKernelInfo QUERY
{
    struct kernel *kernel = as(of, KERNEL);
    switch (kernel ? what : 0) {
    case CL_KERNEL_NUM_ARGS: return GIVE(uint32_t, kernel->count);
    case CL_KERNEL_REFERENCE_COUNT: return GIVE(uint32_t, kernel->object.references);
    case CL_KERNEL_CONTEXT: return GIVE(handle, kernel->object.context);
    case CL_KERNEL_PROGRAM: return GIVE(handle, kernel->object.parent);
    default: return ask_of(of, ASK_KERNEL, what, 0, room, value, size_out);
    }
}

status our_clGetKernelWorkGroupInfo(handle kernel, handle on, uint32_t what, ANSWER)
{
    return on && on != &device ? CL_INVALID_DEVICE : ask_of(kernel, ASK_GROUP, what, 0, room, value, size_out);
}

status our_clGetKernelArgInfo(handle kernel, uint32_t index, uint32_t what, ANSWER)
{
    return ask_of(kernel, ASK_ARGUMENT, what, index, room, value, size_out);
}
