/* Fuzzes the server's parser and calls. A stand-in driver checks no size, and touches all the memory that a real one
 * would, so the sanitizers catch whatever the server lets through. */
#include "server/calls.c"
#include "server/session.c"

#include "fuzz.h"

#define LARGEST (1 << 17)

struct thing {
    enum kind kind;
    int references;
    size_t size;
    char bytes[];
};

static long taken[REQUEST_COUNT];
static volatile char sink;

static struct thing *is(handle thing, enum kind kind) { return assert(((struct thing *)thing)->kind == kind), thing; }

static handle make(enum kind kind, size_t size, enum request_name name, status *result)
{
    struct thing *thing = size <= LARGEST ? calloc(1, sizeof *thing + size) : NULL;
    if (result)
        *result = thing ? CL_SUCCESS : CL_INVALID_BUFFER_SIZE;
    if (thing)
        *thing = (struct thing){kind, 1, size}, taken[name]++;
    return thing;
}

static void look_at(const void *bytes, size_t size)
{
    for (size_t n = 0; n < size; n++)
        sink = ((const char *)bytes)[n];
}

static status queued(enum request_name name, handle queue, EVENTS)
{
    is(queue, QUEUE), taken[name]++;
    for (uint32_t n = 0; n < waits; n++)
        is(wait_list[n], EVENT);
    if (event_out)
        *event_out = make(EVENT, 0, name, NULL);
    return CL_SUCCESS;
}

static status told(enum request_name name, size_t size, ANSWER)
{
    taken[name]++;
    if (value && room < size)
        return CL_INVALID_VALUE;
    if (value)
        memset(value, 0, size);
    if (size_out)
        *size_out = size;
    return CL_SUCCESS;
}

static char *corner(handle buffer, triple origin, triple region, size_t row, size_t slice, bool is_far)
{
    size_t x = origin[0] + is_far * (region[0] - 1), y = origin[1] + is_far * (region[1] - 1);
    size_t at = (origin[2] + is_far * (region[2] - 1)) * slice + y * row + x;
    return assert(at < is(buffer, BUFFER)->size), is(buffer, BUFFER)->bytes + at;
}

#define DECLARE(place, type, name, parameters) type name parameters __attribute__((weak));
API_CALLED(DECLARE)
#define WAITS waits, wait_list, event_out
#define SAID room, value, size_out
#define LETS_GO(name, kind) \
    status name(handle thing) { return --is(thing, kind)->references ? 0 : (free(thing), 0); }
LETS_GO(clReleaseContext, CONTEXT) LETS_GO(clReleaseCommandQueue, QUEUE) LETS_GO(clReleaseMemObject, BUFFER)
LETS_GO(clReleaseProgram, PROGRAM) LETS_GO(clReleaseKernel, KERNEL) LETS_GO(clReleaseEvent, EVENT)
status clRetainEvent(handle event) { return !++is(event, EVENT)->references; }
status clFlush(handle queue) { return !is(queue, QUEUE); }
status clGetDeviceInfo QUERY
{
    status result = told(ASK_DEVICE, 8, SAID);
    if (value && what == CL_DEVICE_MAX_MEM_ALLOC_SIZE)
        *(uint64_t *)value = LARGEST;
    return result;
}
status clGetProgramInfo QUERY
{
    is(of, PROGRAM);
    if (what == CL_PROGRAM_BINARIES && value)
        return memset(*(char **)value, 1, 300), CL_SUCCESS;
    status result = told(ASK_PROGRAM, 8, SAID);
    if (value && what == CL_PROGRAM_BINARY_SIZES)
        *(size_t *)value = 300;
    return result;
}
status clGetProgramBuildInfo(handle of, handle on, uint32_t what, ANSWER)
{
    return is(of, PROGRAM), told(ASK_BUILD, what % 99, SAID);
}
status clGetKernelInfo QUERY { return is(of, KERNEL), told(ASK_KERNEL, 4, SAID); }
status clGetKernelWorkGroupInfo(handle of, handle on, uint32_t what, ANSWER)
{
    return is(of, KERNEL), told(ASK_GROUP, 24, SAID);
}
status clGetKernelArgInfo(handle of, uint32_t index, uint32_t what, ANSWER)
{
    return is(of, KERNEL), told(ASK_ARGUMENT, 1, SAID);
}
handle clCreateContext(const intptr_t *list, uint32_t count, const handle *on, context_callback call, void *data,
                       status *result)
{
    return make(CONTEXT, 0, NEW_CONTEXT, result);
}
handle clCreateCommandQueue(handle in, handle on, uint64_t flags, status *result)
{
    return is(in, CONTEXT), make(QUEUE, 0, NEW_QUEUE, result);
}
handle clCreateUserEvent(handle in, status *result) { return is(in, CONTEXT), make(EVENT, 0, NEW_USER_EVENT, result); }
status clSetUserEventStatus(handle event, status value) { return is(event, EVENT), !++taken[SET_USER_EVENT]; }
handle clCreateBuffer(handle in, uint64_t flags, size_t size, void *host, status *result)
{
    assert(is(in, CONTEXT) && !(flags & CL_MEM_USE_HOST_PTR));
    return look_at(host, flags & CL_MEM_COPY_HOST_PTR ? size : 0), make(BUFFER, size, NEW_BUFFER, result);
}
handle clCreateSubBuffer(handle whole, uint64_t flags, uint32_t type, const void *region, status *result)
{
    return look_at(is(whole, BUFFER)->bytes + ((triple)region)[0], ((triple)region)[1]),
           make(BUFFER, ((triple)region)[1], NEW_PART, result);
}
handle clCreateProgramWithSource(handle in, uint32_t count, const char **texts, const size_t *sizes, status *result)
{
    return is(in, CONTEXT), look_at(*texts, *sizes ?: strlen(*texts)), make(PROGRAM, 0, NEW_PROGRAM, result);
}
handle clCreateProgramWithBinary(handle in, uint32_t count, const handle *on, const size_t *sizes, const char **texts,
                                 status *each, status *result)
{
    return clCreateProgramWithSource(in, 1, texts, sizes, result);
}
status clBuildProgram(handle program, uint32_t count, const handle *on, const char *options, object_callback call,
                      void *data)
{
    return is(program, PROGRAM), look_at(options, strlen(options)), !++taken[BUILD];
}
status clCompileProgram(handle program, uint32_t count, const handle *on, const char *options, uint32_t headers,
                        const handle *given, const char **names, object_callback call, void *data)
{
    return clBuildProgram(program, count, on, options, call, data);
}
handle clLinkProgram(handle in, uint32_t count, const handle *on, const char *options, uint32_t inputs,
                     const handle *given, object_callback call, void *data, status *result)
{
    for (uint32_t n = 0; n < inputs; n++)
        is(given[n], PROGRAM);
    return look_at(options, strlen(options)), make(PROGRAM, 0, LINK, result);
}
handle clCreateKernel(handle program, const char *name, status *result)
{
    return is(program, PROGRAM), look_at(name, strlen(name)), make(KERNEL, 0, NEW_KERNEL, result);
}
/* Its first argument is a buffer, and the others are values. */
status clSetKernelArg(handle kernel, uint32_t index, size_t size, const void *value)
{
    if (is(kernel, KERNEL) && (index ? !value : size != sizeof(handle)))
        return CL_INVALID_ARG_SIZE;
    if (!index && value && *(handle *)value)
        return is(*(handle *)value, BUFFER), !++taken[SET_BUFFER];
    return look_at(value, value ? size : 0), !++taken[SET_VALUE];
}
status clEnqueueReadBuffer(handle queue, handle buffer, uint32_t blocks, size_t offset, size_t size, void *host, EVENTS)
{
    return assert(event_out), memcpy(host, is(buffer, BUFFER)->bytes + offset, size), queued(READ, queue, WAITS);
}
status clEnqueueWriteBuffer(handle queue, handle buffer, uint32_t blocks, size_t offset, size_t size, const void *host,
                            EVENTS)
{
    return assert(event_out), memcpy(is(buffer, BUFFER)->bytes + offset, host, size), queued(WRITE, queue, WAITS);
}
status clEnqueueCopyBuffer(handle queue, handle from, handle to, size_t here, size_t there, size_t size, EVENTS)
{
    return memmove(is(to, BUFFER)->bytes + there, is(from, BUFFER)->bytes + here, size), queued(COPY, queue, WAITS);
}
status clEnqueueFillBuffer(handle queue, handle buffer, const void *pattern, size_t length, size_t offset, size_t size,
                           EVENTS)
{
    return look_at(pattern, length), memset(is(buffer, BUFFER)->bytes + offset, 0, size), queued(FILL, queue, WAITS);
}
#define CORNERS(buffer, origin, row, slice) \
    corner(buffer, origin, region, row, slice, 0), corner(buffer, origin, region, row, slice, 1)
status clEnqueueReadBufferRect(handle queue, handle buffer, uint32_t blocks, triple there, triple here, triple region,
                               size_t row, size_t slice, size_t a, size_t b, void *host, EVENTS)
{
    return CORNERS(buffer, there, row, slice), memset(host, 0, volume(region)), queued(READ_RECT, queue, WAITS);
}
status clEnqueueWriteBufferRect(handle queue, handle buffer, uint32_t blocks, triple there, triple here, triple region,
                                size_t row, size_t slice, size_t a, size_t b, const void *host, EVENTS)
{
    return CORNERS(buffer, there, row, slice), look_at(host, volume(region)), queued(WRITE_RECT, queue, WAITS);
}
status clEnqueueCopyBufferRect(handle queue, handle from, handle to, triple here, triple there, triple region,
                               size_t row, size_t slice, size_t other_row, size_t other_slice, EVENTS)
{
    return CORNERS(from, here, row, slice), CORNERS(to, there, other_row, other_slice), queued(COPY_RECT, queue, WAITS);
}
status clEnqueueNDRangeKernel(handle queue, handle kernel, uint32_t dimensions, triple offset, triple global,
                              triple group, EVENTS)
{
    return assert(dimensions <= 3), is(kernel, KERNEL), look_at(group ?: global, 8 * dimensions),
           queued(LAUNCH, queue, WAITS);
}
status clEnqueueMarkerWithWaitList(handle queue, EVENTS) { return queued(MARKER, queue, WAITS); }
status clEnqueueBarrierWithWaitList(handle queue, EVENTS) { return queued(BARRIER, queue, WAITS); }
status clEnqueueMigrateMemObjects(handle queue, uint32_t count, const handle *buffers, uint64_t flags, EVENTS)
{
    return is(*buffers, BUFFER), queued(TOUCH, queue, WAITS);
}

#define OFFER(place, type, name, parameters) .name = name,
struct driver cl = {API_CALLED(OFFER)};

bool link_is_drained(const struct link *link) { return input_left % 3 == 0; }
char *stage(size_t size) { return assert(size <= MOST_TEXT), malloc(size + 1); }
void unstage(char *bytes, size_t size) { free(bytes); }
void outbox_tell(struct note_head head, const void *bytes) { look_at(bytes, head.bytes); }
void outbox_follow(struct command command)
{
    look_at(command.bytes, command.size), free(command.bytes), clReleaseEvent(command.event);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = data, input_left = size;
    assert(serve(NULL));
    for (size_t n = 0; n < slot_count; n++)
        if (slots[n].kind)
            release(&slots[n]);
    free(slots), slots = NULL, slot_count = 0, unflushed = NULL;
    assert(!unset_user_events);
    return 0;
}

#ifndef COVERAGE_GUIDED
/* The first seven objects are one of each kind, and a second buffer. */
static uint32_t any_of(char kind)
{
    return below(60) ? strchr("-cqmpke", kind) - "-cqmpke" + (kind == 'm') * 4 * below(2) : any_number();
}

static void request(enum request_name name, uint32_t made, const size_t *given)
{
    const struct rule *rule = &rules[name];
    size_t words[MOST_WORDS], rect[] = {4, 2, 2, 0, 1, 0, 8, 32, 3, 0, 0, 4, 8}, first = strcspn(rule->words, "n");
    for (size_t n = 0; n < rule->count; n++)
        words[n] = given ? given[n] : n < first || rule->words[n] != 'n' ? any_of(rule->words[n])
                   : name >= READ_RECT && name <= COPY_RECT && below(10) ? rect[n - first] : any_number();
    if (name == ASK_PROGRAM && below(2))
        words[1] = CL_PROGRAM_BINARIES;
    struct request_head head = {name, given || below(4), given || rule->lists == NOTHING ? 0 : below(3), made};
    head.bytes = given || (!rule->most && below(50)) ? 0
                 : below(2) && rule->count > 2       ? words[2] * (name == WRITE_RECT ? 4 : 1)
                                                     : any_number();
    add(&head, sizeof head), add(words, rule->count * sizeof *words);
    for (int n = 0; n < head.listed; n++)
        add(&(uint32_t){any_of(rule->lists)}, 4);
    add(NULL, head.bytes < 2 * LARGEST ? head.bytes : 0);
}

static void invent(void)
{
    enum request_name first[] = {NEW_CONTEXT, NEW_QUEUE,      NEW_BUFFER, NEW_PROGRAM,
                                 NEW_KERNEL,  NEW_USER_EVENT, NEW_BUFFER};
    uint32_t made = 0;
    while (made < 7)
        made++, request(first[made - 1], made, (size_t[]){made == 5 ? 4 : 1, 0, made == 3 ? 256 : 4096});
    for (int count = 0; count < 30; count++) {
        enum request_name name = 1 + below(REQUEST_COUNT - 1);
        request(name, rules[name].makes == NOTHING || (rules[name].lists == EVENT && !below(4)) ? 0 : ++made, NULL);
    }
}

static void tell_coverage(void)
{
    printf("coverage:");
    for (int name = ASK_DEVICE; name < REQUEST_COUNT; name++)
        printf(" %ld", taken[name]);
}
#endif
