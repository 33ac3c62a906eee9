/* What all objects share: counted references, and the numbers by which the server knows them. */
#include "client.h"

pthread_mutex_t state = PTHREAD_MUTEX_INITIALIZER;

static struct place_in_table {
    struct object *object;
    uint32_t next; /* among the free numbers, or the released */
} *table;
static uint32_t table_size, highest, first_free, first_released;

void *new_object(size_t size, enum kind kind, void *parent, void (*finish)(void *))
{
    struct object *object = calloc(1, size), *above = parent;
    if (object)
        *object = (struct object){dispatch, kind, 0, 1, hold(above), above ? above->context : object, finish};
    return object;
}

void *hold(void *object)
{
    if (object)
        ((struct object *)object)->references++;
    return object;
}

void drop(void *dropped)
{
    struct object *object = dropped;
    if (!object || --object->references)
        return;
    if (object->id) {
        pthread_mutex_lock(&state);
        table[object->id] = (struct place_in_table){NULL, first_released};
        first_released = object->id;
        if (object->kind != EVENT) /* those can wait for the next call */
            flush_soon();
        pthread_mutex_unlock(&state);
    }
    if (object->finish)
        object->finish(object);
    object->kind = NOTHING;
    drop(object->parent);
    free(object);
}

bool give_number(struct object *object)
{
    if (!first_free && highest + 1 >= table_size) {
        uint32_t size = table_size ? 2 * table_size : 256;
        struct place_in_table *larger = size <= MOST_OBJECTS ? realloc(table, size * sizeof *table) : NULL;
        if (!larger)
            return false;
        table = larger, table_size = size;
    }
    if ((object->id = first_free))
        first_free = table[first_free].next;
    else
        object->id = ++highest;
    table[object->id].object = object;
    return true;
}

static uint32_t set_free(uint32_t id)
{
    table[id] = (struct place_in_table){NULL, first_free};
    return first_free = id;
}

void take_number_back(struct object *object)
{
    set_free(object->id);
    object->id = 0;
}

uint32_t next_released(void)
{
    uint32_t id = first_released;
    if (!id)
        return 0;
    first_released = table[id].next;
    return set_free(id);
}

struct object *numbered(uint32_t id, enum kind kind) { return id && id <= highest ? as(table[id].object, kind) : NULL; }

status answer(const void *found, size_t size, ANSWER)
{
    if (value && room < size)
        return CL_INVALID_VALUE;
    if (value && size)
        memcpy(value, found, size);
    if (size_out)
        *size_out = size;
    return CL_SUCCESS;
}

void *outcome(void *object, status result, status *result_out)
{
    if (result_out)
        *result_out = result;
    if (result)
        drop(object);
    return result ? NULL : object;
}

#define COUNTED(name, kind, error) \
    status our_clRetain##name(handle object) { return hold(as(object, kind)) ? CL_SUCCESS : error; } \
    status our_clRelease##name(handle object) { return as(object, kind) ? drop(object), CL_SUCCESS : error; }
COUNTED(Context, CONTEXT, CL_INVALID_CONTEXT)
COUNTED(CommandQueue, QUEUE, CL_INVALID_COMMAND_QUEUE)
COUNTED(MemObject, BUFFER, CL_INVALID_MEM_OBJECT)
COUNTED(Program, PROGRAM, CL_INVALID_PROGRAM)
COUNTED(Kernel, KERNEL, CL_INVALID_KERNEL)
COUNTED(Event, EVENT, CL_INVALID_EVENT)
