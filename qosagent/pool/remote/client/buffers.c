/* Buffers, transfers and mappings. A mapping is a copy on this side, read at the map and written back after. */
#include <sys/mman.h>

#include "client.h"

#define BUCKETS 4096
#define HOST_ACCESS (CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS)
#define HOST_MEMORY (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR)
#define NO_READS (CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS)
#define NO_WRITES (CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS)
#define WAITS waits, wait_list, event_out
#define SPAN buffer, offset, size

struct mapping {
    char *start;
    size_t offset, size;
    bool is_written;
    struct mapping *next;
};

struct destructor {
    object_callback function;
    void *data;
    struct destructor *next;
};

struct buffer {
    struct object object; /* its parent is the context, or the buffer that it is a part of */
    uint64_t flags;
    size_t size, offset;
    struct buffer *whole;
    /* Under `state`: */
    char *host; /* of a whole one: the program's memory, or ours from its first mapping on */
    struct mapping *mappings;
    struct destructor *destructors;
    LIST_ENTRY(buffer) bucket;
};

static LIST_HEAD(, buffer) buckets[BUCKETS];
#define BUCKET(pointer) (&buckets[(uintptr_t)(pointer) / 16 % BUCKETS])

uint32_t buffer_number(handle candidate)
{
    struct buffer *buffer;
    pthread_mutex_lock(&state);
    LIST_FOREACH(buffer, BUCKET(candidate), bucket)
        if (buffer == candidate)
            break;
    pthread_mutex_unlock(&state);
    return buffer ? buffer->object.id : 0;
}

static void finish(void *object)
{
    struct buffer *buffer = object;
    pthread_mutex_lock(&state);
    LIST_REMOVE(buffer, bucket);
    pthread_mutex_unlock(&state);
    for (struct destructor *one; (one = buffer->destructors); free(one))
        buffer->destructors = one->next, one->function(buffer, one->data);
    for (struct mapping *one; (one = buffer->mappings); free(one))
        buffer->mappings = one->next;
    if (buffer->host && !(buffer->flags & CL_MEM_USE_HOST_PTR))
        munmap(buffer->host, buffer->size);
}

static handle create(struct object *parent, struct buffer model, struct call call, status *result_out)
{
    struct buffer *buffer = new_object(sizeof *buffer, BUFFER, parent, finish);
    if (!buffer)
        return outcome(NULL, CL_OUT_OF_HOST_MEMORY, result_out);
    buffer->flags = model.flags, buffer->size = model.size, buffer->offset = model.offset, buffer->host = model.host;
    buffer->whole = as(parent, BUFFER) ? (struct buffer *)parent : buffer;
    pthread_mutex_lock(&state);
    LIST_INSERT_HEAD(BUCKET(buffer), buffer, bucket);
    pthread_mutex_unlock(&state);
    call.words[0] = parent->id, call.words[1] = model.flags, call.made = &buffer->object;
    return outcome(buffer, ask(call, 0, NULL, NULL), result_out);
}

static bool are_valid(uint64_t flags)
{
    return !(flags & ~(ACCESS | HOST_ACCESS | HOST_MEMORY)) && __builtin_popcount(flags & ACCESS) < 2 &&
           __builtin_popcount(flags & HOST_ACCESS) < 2 &&
           (!(flags & CL_MEM_USE_HOST_PTR) || (flags & HOST_MEMORY) == CL_MEM_USE_HOST_PTR);
}

handle our_clCreateBuffer(handle context, uint64_t flags, size_t size, void *host, status *result_out)
{
    uint64_t largest = MOST_VALUE;
    status result = !as(context, CONTEXT)                                               ? CL_INVALID_CONTEXT
                    : !are_valid(flags)                                                 ? CL_INVALID_VALUE
                    : !host != !(flags & (CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR)) ? CL_INVALID_HOST_PTR
                                                                                        : CL_SUCCESS;
    if (!result && host && size > largest)
        result = our_clGetDeviceInfo(&device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof largest, &largest, NULL);
    if (result || (host && size > largest))
        return outcome(NULL, result ? result : CL_INVALID_BUFFER_SIZE, result_out);
    struct buffer model = {.flags = flags ? flags : CL_MEM_READ_WRITE, .size = size};
    model.host = flags & CL_MEM_USE_HOST_PTR ? host : NULL;
    struct call call = {.name = NEW_BUFFER, .words[2] = size, .bytes = host, .size = host ? size : 0};
    return create(context, model, call, result_out);
}

handle our_clCreateSubBuffer(handle given, uint64_t flags, uint32_t type, const void *region, status *result_out)
{
    struct buffer *whole = as(given, BUFFER);
    if (!whole || whole->whole != whole)
        return outcome(NULL, CL_INVALID_MEM_OBJECT, result_out);
    if (!are_valid(flags) || flags & HOST_MEMORY || type != CL_BUFFER_CREATE_TYPE_REGION || !region)
        return outcome(NULL, CL_INVALID_VALUE, result_out);
    flags |= whole->flags & (HOST_MEMORY | (flags & ACCESS ? 0 : ACCESS) | (flags & HOST_ACCESS ? 0 : HOST_ACCESS));
    struct buffer model = {.flags = flags, .offset = ((triple)region)[0], .size = ((triple)region)[1]};
    struct call call = {.name = NEW_PART, .words = {[2] = model.offset, model.size}};
    return create(&whole->object, model, call, result_out);
}

status our_clSetMemObjectDestructorCallback(handle given, object_callback function, void *data)
{
    struct buffer *buffer = as(given, BUFFER);
    struct destructor *destructor = buffer && function ? malloc(sizeof *destructor) : NULL;
    if (!destructor)
        return !buffer ? CL_INVALID_MEM_OBJECT : !function ? CL_INVALID_VALUE : CL_OUT_OF_HOST_MEMORY;
    pthread_mutex_lock(&state);
    *destructor = (struct destructor){function, data, buffer->destructors};
    buffer->destructors = destructor;
    pthread_mutex_unlock(&state);
    return CL_SUCCESS;
}

status our_clGetMemObjectInfo QUERY
{
    struct buffer *buffer = as(of, BUFFER);
    uint32_t mappings = 0;
    if (!buffer)
        return CL_INVALID_MEM_OBJECT;
    switch (what) {
    case CL_MEM_TYPE: return GIVE(uint32_t, CL_MEM_OBJECT_BUFFER);
    case CL_MEM_FLAGS: return GIVE(uint64_t, buffer->flags);
    case CL_MEM_SIZE: return GIVE(size_t, buffer->size);
    case CL_MEM_OFFSET: return GIVE(size_t, buffer->offset);
    case CL_MEM_HOST_PTR:
        return GIVE(handle, buffer->flags & CL_MEM_USE_HOST_PTR ? buffer->whole->host + buffer->offset : NULL);
    case CL_MEM_REFERENCE_COUNT: return GIVE(uint32_t, buffer->object.references);
    case CL_MEM_CONTEXT: return GIVE(handle, buffer->object.context);
    case CL_MEM_ASSOCIATED_MEMOBJECT: return GIVE(handle, as(buffer->object.parent, BUFFER));
    case CL_MEM_MAP_COUNT:
        pthread_mutex_lock(&state);
        for (struct mapping *one = buffer->mappings; one; one = one->next)
            mappings++;
        pthread_mutex_unlock(&state);
        return GIVE(uint32_t, mappings);
    default: return CL_INVALID_VALUE;
    }
}

/* `size` bytes from `offset` are to be used, in a way that any of the flags in `barred` forbids. */
static status check(handle queue, const struct buffer *buffer, size_t offset, size_t size, uint64_t barred)
{
    return !as(queue, QUEUE)                                          ? CL_INVALID_COMMAND_QUEUE
           : !as((handle)buffer, BUFFER)                              ? CL_INVALID_MEM_OBJECT
           : buffer->object.context != ((struct object *)queue)->context ? CL_INVALID_CONTEXT
           : !fits(offset, size, buffer->size)                        ? CL_INVALID_VALUE
           : buffer->flags & barred                                   ? CL_INVALID_OPERATION
                                                                      : CL_SUCCESS;
}

/* All that `check` lets through is valid, but for a part that the device cannot address. */
static struct command on(enum request_name name, uint32_t type, bool is_blocking, const struct buffer *buffer)
{
    struct call call = {.name = name, .words[1] = buffer->object.id, .shape = SHAPE(name, buffer->offset % 4096)};
    return (struct command){.call = call, .type = type, .is_blocking = is_blocking};
}

/* Enqueues a read or a write between `rows` here and `there` in the buffer. */
static status move_rows(handle queue, struct command command, handle buffer, struct landing rows, struct place there,
                        EVENTS)
{
    if (command.call.name == READ || command.call.name == READ_RECT) {
        command.landing = rows;
    } else if (gated_in(queue, waits, wait_list)) {
        return write_late(queue, command, buffer, rows, there, WAITS);
    } else {
        command.call.gathered = &rows, command.call.size = volume(rows.region);
        await_reads_into(&rows);
    }
    return enqueue(queue, command, WAITS);
}

static status transfer(handle queue, struct command command, handle buffer, size_t offset, size_t size,
                       const void *host, EVENTS)
{
    if (!size) {
        command.call = no_work(queue, buffer);
        return enqueue(queue, command, WAITS);
    }
    command.call.words[2] = offset, command.call.words[3] = size; /* the last travels only with a read */
    struct landing row = {(char *)host, {size, 1, 1}, 0, 0};
    return move_rows(queue, command, buffer, row, (struct place){{offset}, size, size}, WAITS);
}

status our_clEnqueueReadBuffer(handle queue, handle buffer, uint32_t waits_here, size_t offset, size_t size, void *host,
                               EVENTS)
{
    status result = host ? check(queue, buffer, offset, size, NO_READS) : CL_INVALID_VALUE;
    return result ?: transfer(queue, on(READ, CL_COMMAND_READ_BUFFER, waits_here, buffer), SPAN, host, WAITS);
}

status our_clEnqueueWriteBuffer(handle queue, handle buffer, uint32_t waits_here, size_t offset, size_t size,
                                const void *host, EVENTS)
{
    status result = host ? check(queue, buffer, offset, size, NO_WRITES) : CL_INVALID_VALUE;
    return result ?: transfer(queue, on(WRITE, CL_COMMAND_WRITE_BUFFER, waits_here, buffer), SPAN, host, WAITS);
}

/* Only the server tells whether two places in one buffer overlap. */
static struct command copying(enum request_name name, uint32_t type, const struct buffer *from, const struct buffer *to,
                              bool are_apart)
{
    struct command command = on(name, type, false, from);
    command.call.words[2] = to->object.id;
    command.call.shape = from->whole != to->whole || are_apart ? SHAPE(command.call.shape, to->offset % 4096) : 0;
    return command;
}

status our_clEnqueueCopyBuffer(handle queue, handle from, handle to, size_t here, size_t there, size_t size, EVENTS)
{
    status result = check(queue, from, here, size, 0) ?: check(queue, to, there, size, 0);
    if (result || !size)
        return result ?: CL_INVALID_VALUE;
    bool are_apart = from == to && (here + size <= there || there + size <= here);
    struct command command = copying(COPY, CL_COMMAND_COPY_BUFFER, from, to, are_apart);
    command.call.words[3] = here, command.call.words[4] = there, command.call.words[5] = size;
    return enqueue(queue, command, WAITS);
}

status our_clEnqueueFillBuffer(handle queue, handle buffer, const void *pattern, size_t length, size_t offset,
                               size_t size, EVENTS)
{
    status result = check(queue, buffer, offset, size, 0);
    if (result || !pattern || length > 128 || __builtin_popcount(length) != 1 || (offset | size) % length)
        return result ?: CL_INVALID_VALUE;
    struct command command = on(FILL, CL_COMMAND_FILL_BUFFER, false, buffer);
    command.call.words[2] = offset, command.call.words[3] = size, command.call.shape += !size;
    command.call.bytes = pattern, command.call.size = length;
    return enqueue(queue, command, WAITS);
}

/* Fills in the pitches, and gives the rectangle's end as `end_of` does. */
static size_t locate(struct place *place, triple origin, triple region, size_t row, size_t slice)
{
    if (!origin || !region)
        return SIZE_MAX;
    row = row ?: region[0];
    *place = (struct place){{origin[0], origin[1], origin[2]}, row, slice ?: row * region[1]};
    return end_of(place, region);
}

static status transfer_rect(bool is_read, handle queue, handle buffer, uint32_t waits_here, triple there, triple here,
                            triple region, size_t row, size_t slice, size_t host_row, size_t host_slice, char *host,
                            EVENTS)
{
    struct place remote, local;
    status result = check(queue, buffer, 0, locate(&remote, there, region, row, slice), is_read ? NO_READS : NO_WRITES);
    size_t end = locate(&local, here, region, host_row, host_slice);
    if (result || !host || end == SIZE_MAX)
        return result ?: CL_INVALID_VALUE;
    struct command command = is_read ? on(READ_RECT, CL_COMMAND_READ_BUFFER_RECT, waits_here, buffer)
                                     : on(WRITE_RECT, CL_COMMAND_WRITE_BUFFER_RECT, waits_here, buffer);
    memcpy(&command.call.words[2], region, 3 * sizeof *region);
    memcpy(&command.call.words[5], &remote, sizeof remote);
    struct landing rows = {host + here[2] * local.slice + here[1] * local.row + here[0],
                           {region[0], region[1], region[2]}, local.row, local.slice};
    return move_rows(queue, command, buffer, rows, remote, WAITS);
}

#define RECT_PARAMETERS \
    handle queue, handle buffer, uint32_t waits_here, triple there, triple here, triple region, size_t row, \
        size_t slice, size_t host_row, size_t host_slice
#define RECT queue, buffer, waits_here, there, here, region, row, slice, host_row, host_slice, (char *)host, WAITS
status our_clEnqueueReadBufferRect(RECT_PARAMETERS, void *host, EVENTS) { return transfer_rect(true, RECT); }
status our_clEnqueueWriteBufferRect(RECT_PARAMETERS, const void *host, EVENTS) { return transfer_rect(false, RECT); }

status our_clEnqueueCopyBufferRect(handle queue, handle from, handle to, triple here, triple there, triple region,
                                   size_t row, size_t slice, size_t other_row, size_t other_slice, EVENTS)
{
    struct place places[2];
    status result = check(queue, from, 0, locate(&places[0], here, region, row, slice), 0)
                        ?: check(queue, to, 0, locate(&places[1], there, region, other_row, other_slice), 0);
    if (result)
        return result;
    struct command command = copying(COPY_RECT, CL_COMMAND_COPY_BUFFER_RECT, from, to, false);
    memcpy(&command.call.words[3], region, 3 * sizeof *region);
    memcpy(&command.call.words[6], places, sizeof places);
    return enqueue(queue, command, WAITS);
}

static void note(struct buffer *buffer, struct mapping *mapping)
{
    pthread_mutex_lock(&state);
    mapping->next = buffer->mappings, buffer->mappings = mapping;
    pthread_mutex_unlock(&state);
}

static char *host_of(struct buffer *buffer)
{
    struct buffer *whole = buffer->whole;
    pthread_mutex_lock(&state);
    if (!whole->host) {
        void *pages =
            mmap(NULL, whole->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        whole->host = pages == MAP_FAILED ? NULL : pages;
    }
    char *host = whole->host ? whole->host + buffer->offset : NULL;
    pthread_mutex_unlock(&state);
    return host;
}

void *our_clEnqueueMapBuffer(handle queue, handle buffer, uint32_t waits_here, uint64_t flags, size_t offset,
                             size_t size, EVENTS, status *result_out)
{
    bool is_fresh = flags & CL_MAP_WRITE_INVALIDATE_REGION, is_written = flags != CL_MAP_READ;
    status result = check(queue, buffer, offset, size,
                          (flags & CL_MAP_READ ? NO_READS : 0) | (flags & ~CL_MAP_READ ? NO_WRITES : 0));
    if (result || !size || flags > CL_MAP_WRITE_INVALIDATE_REGION)
        return outcome(NULL, result ?: CL_INVALID_VALUE, result_out);
    char *host = host_of(buffer);
    struct mapping *mapping = host ? malloc(sizeof *mapping) : NULL;
    if (!mapping)
        return outcome(NULL, CL_MAP_FAILURE, result_out);
    *mapping = (struct mapping){host + offset, offset, size, is_written, NULL};
    struct command command = on(READ, CL_COMMAND_MAP_BUFFER, waits_here, buffer);
    command.buffer = buffer;
    if ((result = transfer(queue, command, buffer, offset, is_fresh ? 0 : size, host + offset, WAITS)))
        free(mapping);
    else
        note(buffer, mapping);
    outcome(NULL, result, result_out);
    return result ? NULL : host + offset;
}

status our_clEnqueueUnmapMemObject(handle queue, handle buffer, void *start, EVENTS)
{
    status result = check(queue, buffer, 0, 0, 0);
    if (result)
        return result;
    pthread_mutex_lock(&state);
    struct mapping **place = &((struct buffer *)buffer)->mappings, *mapping;
    while (*place && (*place)->start != start)
        place = &(*place)->next;
    if ((mapping = *place))
        *place = mapping->next;
    pthread_mutex_unlock(&state);
    if (!mapping)
        return CL_INVALID_VALUE;
    struct command command = on(WRITE, CL_COMMAND_UNMAP_MEM_OBJECT, false, buffer);
    size_t size = mapping->is_written ? mapping->size : 0;
    if ((result = transfer(queue, command, buffer, mapping->offset, size, start, WAITS)))
        note(buffer, mapping);
    else
        free(mapping);
    return result;
}
