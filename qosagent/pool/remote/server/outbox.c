/* Tells the client of commands that have ended, of what kernels print, and that the server lives. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "server.h"

#define MOST_STAGED (256 << 20)
#define MOST_UNCOUNTED 1024 /* so much never waits, as the arguments of a launch */

struct entry {
    struct command command;
    uintptr_t serial;
    status result;
    TAILQ_ENTRY(entry) links;
};
TAILQ_HEAD(entries, entry);

static struct link *line;
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t unstaged = PTHREAD_COND_INITIALIZER;
static struct entries arrived = TAILQ_HEAD_INITIALIZER(arrived);
static uintptr_t last_ended; /* the highest serial since the last look, or 0 */
static atomic_size_t staged;
static int bell, printed;

char *stage(size_t size)
{
    if (size > MOST_UNCOUNTED && staged > MOST_STAGED) {
        if (unflushed)
            cl.clFlush(unflushed);
        pthread_mutex_lock(&lock);
        while (staged > MOST_STAGED && !unset_user_events)
            pthread_cond_wait(&unstaged, &lock);
        pthread_mutex_unlock(&lock);
    }
    char *bytes = malloc(size + 1);
    staged += bytes ? size : 0;
    return bytes;
}

void unstage(char *bytes, size_t size)
{
    if (bytes && atomic_fetch_sub(&staged, size) > MOST_STAGED) {
        pthread_mutex_lock(&lock);
        pthread_cond_signal(&unstaged);
        pthread_mutex_unlock(&lock);
    }
    free(bytes);
}

void outbox_tell(struct note_head head, const void *bytes)
{
    pthread_mutex_lock(&sending);
    (void)(link_put(line, &head, sizeof head) && link_put(line, bytes, head.bytes) && link_flush(line));
    pthread_mutex_unlock(&sending);
}

static void on_end(handle event, status result, void *serial)
{
    (void)event, (void)result;
    pthread_mutex_lock(&lock);
    bool is_first = !last_ended;
    last_ended = MAX(last_ended, (uintptr_t)serial);
    pthread_mutex_unlock(&lock);
    if (is_first)
        eventfd_write(bell, 1);
}

void outbox_follow(struct command command)
{
    static uintptr_t serial;
    struct entry *entry = malloc(sizeof *entry);
    if (!entry)
        abort();
    *entry = (struct entry){.command = command, .serial = ++serial};
    cl.clRetainEvent(command.event); /* the other thread may release it from the next line on */
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&arrived, entry, links);
    pthread_mutex_unlock(&lock);
    cl.clSetEventCallback(command.event, CL_COMPLETE, on_end, (void *)serial);
    cl.clReleaseEvent(command.event);
}

/* Callbacks come in any order, yet a program that sees a command end expects what earlier ones have read. So each is
 * asked for its state, the latest first: whatever an ended one has waited for is then found to have ended too. */
static void collect(struct entries *ended, uintptr_t up_to)
{
    static struct entries waiting = TAILQ_HEAD_INITIALIZER(waiting);
    struct entry *last = NULL, *entry;
    pthread_mutex_lock(&lock);
    up_to = MAX(up_to, last_ended), last_ended = 0;
    TAILQ_CONCAT(&waiting, &arrived, links);
    pthread_mutex_unlock(&lock);
    for (entry = TAILQ_FIRST(&waiting); entry && entry->serial <= up_to; entry = TAILQ_NEXT(entry, links))
        last = entry;
    while ((entry = last)) {
        last = TAILQ_PREV(entry, entries, links);
        if (cl.clGetEventInfo(entry->command.event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(status), &entry->result,
                              NULL))
            entry->result = CL_OUT_OF_RESOURCES;
        if (entry->result <= CL_COMPLETE) {
            TAILQ_REMOVE(&waiting, entry, links);
            TAILQ_INSERT_HEAD(ended, entry, links);
        }
    }
}

static void put_end(const struct command *command, status result)
{
    struct times times = {0};
    size_t size = command->is_read && !result ? command->size : 0;
    struct note_head head = {DONE, command->id, result, result ? 0 : sizeof times + size};
    for (int n = 0; !result && n < 4; n++)
        if (cl.clGetEventProfilingInfo(command->event, CL_PROFILING_COMMAND_QUEUED + n, 8, &times.ns[n], NULL))
            break;
    (void)(link_put(line, &head, sizeof head) && link_put(line, &times, head.bytes - size) &&
           link_put(line, command->bytes, size));
}

static void put_printed(void)
{
    char text[4096];
    for (ssize_t size; (size = read(printed, text, sizeof text)) > 0;) {
        struct note_head head = {.name = PRINTED, .bytes = size};
        (void)(link_put(line, &head, sizeof head) && link_put(line, text, size));
    }
}

static void *post(void *unused)
{
    struct pollfd wanted[] = {{bell, POLLIN, 0}, {printed, POLLIN, 0}, {link_socket(line), POLLRDHUP, 0}};
    for (int64_t beat_ms = 0;;) {
        poll(wanted, 3, BEAT_MS);
        if (wanted[2].revents || link_problem(line))
            _exit(0); /* which frees the device's memory, wherever the other thread waits */
        eventfd_read(bell, &(eventfd_t){0});
        bool is_due = now_ms() - beat_ms >= BEAT_MS;
        struct entries ended = TAILQ_HEAD_INITIALIZER(ended);
        collect(&ended, is_due ? UINTPTR_MAX : 0); /* some drivers do not call back for a command that has failed */
        pthread_mutex_lock(&sending);
        put_printed();
        for (struct entry *entry; (entry = TAILQ_FIRST(&ended)); free(entry)) {
            TAILQ_REMOVE(&ended, entry, links);
            if (entry->command.id)
                put_end(&entry->command, entry->result);
            cl.clReleaseEvent(entry->command.event);
            unstage(entry->command.bytes, entry->command.size);
        }
        if (is_due)
            beat_ms = now_ms(), link_put(line, &(struct note_head){.name = ALIVE}, sizeof(struct note_head));
        link_flush(line);
        pthread_mutex_unlock(&sending);
    }
    return unused;
}

bool outbox_open(struct link *link, int news)
{
    int ends[2];
    if ((bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 || pipe2(ends, O_CLOEXEC) || dup2(ends[1], 1) < 0)
        return false;
    line = link, printed = news < 0 ? ends[0] : news;
    fcntl(printed, F_SETFL, O_NONBLOCK);
    setvbuf(stdout, NULL, _IONBF, 0);
    return start_thread(post, "outbox");
}
