/* Programs and their building. Each call here waits for the server. */
#include <stdio.h>

#include "programs.h"

static void finish(void *program) { free(((struct program *)program)->source); }

static status check_devices(uint32_t count, const handle *devices)
{
    for (uint32_t n = 0; devices && n < count; n++)
        if (devices[n] != &device)
            return CL_INVALID_DEVICE;
    return !count != !devices ? CL_INVALID_VALUE : CL_SUCCESS;
}

/* It takes the source. A link that fails still gives a program, for the sake of its log. */
static struct program *create(handle context, char *source, struct call call, status *result_out)
{
    static _Atomic uint64_t serial;
    struct program *program = new_object(sizeof *program, PROGRAM, context, finish);
    if (!program)
        return free(source), outcome(NULL, CL_OUT_OF_HOST_MEMORY, result_out);
    program->source = source, program->build = ++serial << 16;
    call.words[0] = program->object.context->id, call.made = &program->object;
    bool fits = call.size <= (call.name == LINK ? MOST_VALUE : MOST_TEXT);
    status result = fits ? ask(call, 0, NULL, NULL) : CL_OUT_OF_RESOURCES;
    if (result == CL_LINK_PROGRAM_FAILURE && program->object.id)
        return outcome(NULL, result, result_out), program;
    return outcome(program, result, result_out);
}

handle our_clCreateProgramWithSource(handle context, uint32_t count, const char **texts, const size_t *lengths,
                                     status *result_out)
{
    status result = !as(context, CONTEXT) ? CL_INVALID_CONTEXT : count && texts ? CL_SUCCESS : CL_INVALID_VALUE;
    char *source = NULL;
    size_t size = 0;
    FILE *joined = result ? NULL : open_memstream(&source, &size);
    for (uint32_t n = 0; joined && !result && n < count; n++)
        if (texts[n])
            fwrite(texts[n], 1, lengths && lengths[n] ? strnlen(texts[n], lengths[n]) : strlen(texts[n]), joined);
        else
            result = CL_INVALID_VALUE;
    if (!joined || fclose(joined) || result)
        return free(source), outcome(NULL, result ?: CL_OUT_OF_HOST_MEMORY, result_out);
    return create(context, source, (struct call){.name = NEW_PROGRAM, .bytes = source, .size = size}, result_out);
}

handle our_clCreateProgramWithBinary(handle context, uint32_t count, const handle *devices, const size_t *sizes,
                                     const char **binaries, status *each_result, status *result_out)
{
    status result = as(context, CONTEXT) ? check_devices(count, devices) : CL_INVALID_CONTEXT;
    if (result || count != 1 || !sizes || !binaries || !*sizes || !*binaries)
        return outcome(NULL, result ?: CL_INVALID_VALUE, result_out);
    struct call call = {.name = NEW_PROGRAM, .words[1] = true, .bytes = *binaries, .size = *sizes};
    handle program = create(context, NULL, call, &result);
    outcome(NULL, result, each_result), outcome(NULL, result, result_out);
    return program;
}

static status build(struct program *program, const char *options, bool only_compiles, const struct header *headers,
                    size_t count, object_callback callback, void *data)
{
    if (!as(program, PROGRAM) || (data && !callback) || program->kernels)
        return !as(program, PROGRAM) ? CL_INVALID_PROGRAM : program->kernels ? CL_INVALID_OPERATION : CL_INVALID_VALUE;
    status result = CL_SUCCESS;
    char *whole = program->source ? with_includes(program->source, options, headers, count, &result) : NULL, *text;
    const char *source = whole ?: program->has_includes ? program->source : "";
    int size = result ? -1 : asprintf(&text, "%s%c%s", options, 0, source);
    program->has_includes |= whole != NULL, program->build++;
    free(whole);
    if (size < 0)
        return result ?: CL_OUT_OF_HOST_MEMORY;
    struct call call = {BUILD, {program->object.id, program->object.context->id, only_compiles}, .bytes = text, size};
    result = size > MOST_TEXT ? CL_OUT_OF_RESOURCES : ask(call, 0, NULL, NULL);
    free(text);
    if (callback)
        callback(program, data);
    return result;
}

status our_clBuildProgram(handle program, uint32_t count, const handle *devices, const char *options,
                          object_callback callback, void *data)
{
    return check_devices(count, devices) ?: build(program, options ?: "", false, NULL, 0, callback, data);
}

status our_clCompileProgram(handle program, uint32_t count, const handle *devices, const char *options,
                            uint32_t header_count, const handle *given, const char **names, object_callback callback,
                            void *data)
{
    struct header *headers = calloc(header_count + 1, sizeof *headers);
    status result = !headers                                            ? CL_OUT_OF_HOST_MEMORY
                    : !header_count != !given || !header_count != !names ? CL_INVALID_VALUE
                                                                        : check_devices(count, devices);
    for (uint32_t n = 0; !result && n < header_count; n++)
        if (as(given[n], PROGRAM) && ((struct program *)given[n])->source && names[n])
            headers[n] = (struct header){names[n], ((struct program *)given[n])->source};
        else
            result = CL_INVALID_VALUE;
    result = result ?: build(program, options ?: "", true, headers, header_count, callback, data);
    free(headers);
    return result;
}

handle our_clLinkProgram(handle context, uint32_t count, const handle *devices, const char *options,
                         uint32_t input_count, const handle *inputs, object_callback callback, void *data,
                         status *result_out)
{
    uint32_t ids[MOST_LISTED];
    status result = !as(context, CONTEXT)                          ? CL_INVALID_CONTEXT
                    : !input_count || !inputs || (data && !callback) ? CL_INVALID_VALUE
                    : input_count > MOST_LISTED                    ? CL_OUT_OF_RESOURCES
                                                                   : check_devices(count, devices);
    for (uint32_t n = 0; !result && n < input_count; n++)
        if (as(inputs[n], PROGRAM))
            ids[n] = ((struct object *)inputs[n])->id;
        else
            result = CL_INVALID_PROGRAM;
    if (result)
        return outcome(NULL, result, result_out);
    struct call call = {
        .name = LINK, .listed = input_count, .ids = ids, .bytes = options, .size = strlen(options ?: "")};
    handle program = create(context, NULL, call, result_out);
    if (program && callback)
        callback(program, data);
    return program;
}

status our_clGetProgramInfo QUERY
{
    struct program *program = as(of, PROGRAM);
    if (!program)
        return CL_INVALID_PROGRAM;
    struct call call = {.name = ASK_PROGRAM, .words = {program->object.id, what}};
    switch (what) {
    case CL_PROGRAM_REFERENCE_COUNT: return GIVE(uint32_t, program->object.references);
    case CL_PROGRAM_CONTEXT: return GIVE(handle, program->object.context);
    case CL_PROGRAM_NUM_DEVICES: return GIVE(uint32_t, 1);
    case CL_PROGRAM_DEVICES: return GIVE(handle, &device);
    case CL_PROGRAM_SOURCE: return GIVE_TEXT(program->source ?: "");
    case CL_PROGRAM_BINARIES:
        if (value && room < sizeof(char *))
            return CL_INVALID_VALUE;
        answer(NULL, sizeof(char *), 0, NULL, size_out);
        if (!value || !*(char **)value)
            return CL_SUCCESS;
        call.words[1] = CL_PROGRAM_BINARY_SIZES;
        status result = ask(call, sizeof room, &room, NULL);
        call.words[1] = what;
        return result ?: ask(call, room, *(char **)value, NULL);
    default: return ask(call, room, value, size_out);
    }
}

status our_clGetProgramBuildInfo(handle program, handle on, uint32_t what, ANSWER)
{
    if (!as(program, PROGRAM) || on != &device)
        return on == &device ? CL_INVALID_PROGRAM : CL_INVALID_DEVICE;
    return ask((struct call){.name = ASK_BUILD, .words = {((struct object *)program)->id, what}}, room, value,
               size_out);
}

status our_clUnloadPlatformCompiler(handle given) { return given == &platform ? CL_SUCCESS : CL_INVALID_PLATFORM; }
