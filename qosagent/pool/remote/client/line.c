/* The connection: sends calls in batches, and has a thread for all that the server says. */
#include <stdio.h>
#include <unistd.h>

#include "client.h"

#define SILENCE_MS 5000 /* ten of the server's beats */
#define REDIAL_MS 3000  /* the node's agent may be restarting */
#define BATCH_US 200    /* the longest that a call is kept back */
#define KNOWN_SHAPES 8192

#define WORD_COUNT(name, words, ...) sizeof words - 1,
static const uint8_t word_counts[] = {REQUESTS(WORD_COUNT)};

static struct link *line;
static atomic_bool is_quiet;
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER; /* taken before `state` */
static _Atomic uint64_t known_shapes[KNOWN_SHAPES];

/* Under `state`: */
static bool has_ended, has_batch;
static STAILQ_HEAD(, call) awaited = STAILQ_HEAD_INITIALIZER(awaited);
static pthread_cond_t answered = PTHREAD_COND_INITIALIZER, batched = PTHREAD_COND_INITIALIZER;

uint64_t mix(const void *bytes, size_t size)
{
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (size_t n = 0; n < size; n++)
        hash = (hash ^ ((const unsigned char *)bytes)[n]) * 0x100000001B3;
    return hash ^ hash >> 32;
}

bool is_lost(void) { return has_ended; }

/* Only once that matters: a helper of the program's may have listed the device, and outlive it. */
static void tell_of_loss(void)
{
    if (!atomic_exchange(&is_quiet, true))
        dprintf(2, "qosagent: the remote device is lost: %s. OpenCL calls fail from here on.\n", link_problem(line));
}

void flush_soon(void)
{
    if (!has_batch)
        has_batch = true, pthread_cond_signal(&batched);
}

/* With both locks. It gives up `state` meanwhile. */
static void put_releases(void)
{
    for (size_t id; !has_ended && (id = next_released());) {
        pthread_mutex_unlock(&state);
        link_put(line, &(struct request_head){.name = RELEASE}, sizeof(struct request_head));
        link_put(line, &id, sizeof id);
        pthread_mutex_lock(&state);
    }
}

status flush(void)
{
    pthread_mutex_lock(&sending);
    pthread_mutex_lock(&state);
    put_releases();
    bool is_open = !has_ended;
    has_batch = false;
    pthread_mutex_unlock(&state);
    is_open = is_open && link_flush(line);
    pthread_mutex_unlock(&sending);
    return is_open ? CL_SUCCESS : LOST;
}

static void *carry(void *unused)
{
    do {
        pthread_mutex_lock(&state);
        while (!has_batch)
            pthread_cond_wait(&batched, &state);
        pthread_mutex_unlock(&state);
        usleep(BATCH_US);
    } while (!flush());
    return unused;
}

static bool each_row(const struct landing *rows, bool is_taken)
{
    bool is_open = true;
    for (size_t z = 0; z < rows->region[2]; z++)
        for (size_t y = 0; is_open && y < rows->region[1]; y++) {
            char *row = rows->start + z * rows->slice + y * rows->row;
            is_open = is_taken ? link_take(line, row, rows->region[0]) : link_put(line, row, rows->region[0]);
        }
    return is_open;
}

status send_call(struct call *call)
{
    _Atomic uint64_t *known = &known_shapes[call->shape % KNOWN_SHAPES];
    bool is_awaited = !call->shape || *known != call->shape;
    pthread_mutex_lock(&sending);
    pthread_mutex_lock(&state);
    put_releases();
    status result = has_ended ? LOST : call->made && !give_number(call->made) ? CL_OUT_OF_HOST_MEMORY : CL_SUCCESS;
    if (!result && as(call->made, EVENT))
        expect((struct event *)call->made);
    if (!result && is_awaited)
        STAILQ_INSERT_TAIL(&awaited, call, next);
    else if (!result)
        flush_soon();
    struct request_head head = {call->name, is_awaited, call->listed, call->made ? call->made->id : 0, call->size};
    pthread_mutex_unlock(&state);
    bool is_sent = !result && link_put(line, &head, sizeof head) &&
                   link_put(line, call->words, word_counts[call->name] * sizeof(size_t)) &&
                   link_put(line, call->ids, call->listed * sizeof *call->ids) &&
                   (call->gathered ? each_row(call->gathered, false) : link_put(line, call->bytes, call->size)) &&
                   (!is_awaited || link_flush(line));
    pthread_mutex_unlock(&sending);
    if (!is_sent && result != CL_OUT_OF_HOST_MEMORY)
        tell_of_loss();
    if (result || !is_awaited)
        return result ? result : is_sent ? CL_SUCCESS : LOST;

    pthread_mutex_lock(&state);
    while (!call->is_answered)
        pthread_cond_wait(&answered, &state);
    pthread_mutex_unlock(&state);
    if (!call->result && call->shape)
        *known = call->shape;
    return call->result;
}

status ask(struct call call, ANSWER)
{
    status result = send_call(&call);
    result = result ? result : answer(call.answer, call.answer_size, room, value, size_out);
    free(call.answer);
    return result;
}

/* Under `state`. */
static void give_answer(status result)
{
    struct call *call = STAILQ_FIRST(&awaited);
    STAILQ_REMOVE_HEAD(&awaited, next);
    call->result = result, call->is_answered = true;
    pthread_cond_broadcast(&answered);
}

static bool take_reply(const struct note_head *head)
{
    pthread_mutex_lock(&state);
    struct call *call = STAILQ_FIRST(&awaited);
    pthread_mutex_unlock(&state);
    if (!call || head->bytes > MOST_TEXT || !(call->answer = calloc(1, head->bytes + 1)) ||
        !link_take(line, call->answer, call->answer_size = head->bytes))
        return false;
    struct object *unmade = head->object ? NULL : call->made;
    if (unmade && !head->result)
        return false;
    if (as(unmade, EVENT))
        end_event((struct event *)unmade, head->result);
    pthread_mutex_lock(&state);
    if (unmade)
        take_number_back(unmade);
    give_answer(head->result);
    pthread_mutex_unlock(&state);
    return true;
}

static bool take_end(const struct note_head *head)
{
    pthread_mutex_lock(&state);
    struct event *event = (struct event *)numbered(head->object, EVENT);
    bool is_expected = event && event->state > CL_COMPLETE && event->type != CL_COMMAND_USER;
    pthread_mutex_unlock(&state);
    if (!is_expected || head->bytes != (head->result ? 0 : sizeof event->times + volume(event->landing.region)))
        return false;
    if (!head->result && !(link_take(line, &event->times, sizeof event->times) && each_row(&event->landing, true)))
        return false;
    end_event(event, head->result);
    return true;
}

static bool take_note(void)
{
    struct note_head head;
    char text[4096];
    if (!link_take(line, &head, sizeof head) || head.result > CL_SUCCESS || head.result < INT32_MIN)
        return false;
    switch (head.name) {
    case REPLY: return take_reply(&head);
    case DONE: return take_end(&head);
    case FAULT:
        pthread_mutex_lock(&state);
        struct queue *queue = (struct queue *)numbered(head.object, QUEUE);
        if (queue)
            queue->fault = head.result;
        pthread_mutex_unlock(&state);
        return !head.bytes;
    case PRINTED:
        if (head.bytes > sizeof text || !link_take(line, text, head.bytes))
            return false;
        return write(1, text, head.bytes) >= -1;
    default: return head.name == ALIVE && !head.bytes;
    }
}

static void *listen_to_server(void *unused)
{
    while (take_note())
        continue;
    link_break(line, "the server has broken the protocol");
    pthread_mutex_lock(&sending); /* so that no call's memory is still being read when it returns */
    pthread_mutex_lock(&state);
    has_ended = true;
    if (!STAILQ_EMPTY(&awaited) || has_unfinished())
        tell_of_loss();
    while (!STAILQ_EMPTY(&awaited))
        give_answer(LOST);
    pthread_mutex_unlock(&state);
    pthread_mutex_unlock(&sending);
    end_all_events();
    return unused;
}

static void hang_up(void)
{
    is_quiet = true;
    if (line)
        link_break(line, "the program is ending");
}

/* A child has none of the threads, and must neither write to the connection nor keep it open. */
static void disown(void)
{
    sending = state = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    has_ended = has_batch = true, is_quiet = true;
    if (line)
        close(link_socket(line));
    line = NULL;
}

/* Returns what is wrong, or NULL. The server may take long to load its driver, but it beats meanwhile. */
static const char *greet(bool is_keeper)
{
    link_set_patience(line, SILENCE_MS, NULL);
    before_openssl_ends(hang_up);
    pthread_atfork(NULL, NULL, disown);
    if (!start_thread(listen_to_server, "qos-listen") || !start_thread(carry, "qos-carry"))
        return "the program is out of threads";
    struct call hello = {.name = HELLO, .words = {PROTOCOL, is_keeper}};
    if (send_call(&hello))
        return hello.answer_size ? hello.answer : link_problem(line);
    free(hello.answer);
    return NULL;
}

static bool has_connected;

static void connect_once(void)
{
    const char *loan = secure_getenv("QOS_LOAN"),
               *problem = "QOS_LOAN is not set; start it with qosctl run --gpu-remote";
    for (int64_t until_ms = now_ms() + REDIAL_MS; loan && !(line = link_dial(loan, &problem)) && now_ms() < until_ms;)
        usleep(100 * 1000);
    is_quiet = true;
    if (line)
        problem = greet(false);
    if (!(has_connected = !problem))
        dprintf(2, "qosagent: there is no remote device: %s.\n", problem);
    is_quiet = !has_connected;
}

bool is_connected(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, connect_once);
    return has_connected;
}

/* For qosctl's keeper. Each returns what is wrong, or NULL. Dialling may be tried again. */

EXPORT const char *qos_keeper_dial(const char *loan)
{
    const char *problem;
    is_quiet = true;
    line = link_dial(loan, &problem);
    return problem;
}

EXPORT const char *qos_keeper_greet(void) { return greet(true); }

EXPORT const char *qos_keeper_beat(void)
{
    pthread_mutex_lock(&sending);
    (void)(link_put(line, &(struct request_head){.name = BEAT}, sizeof(struct request_head)) && link_flush(line));
    pthread_mutex_unlock(&sending);
    return link_problem(line);
}
