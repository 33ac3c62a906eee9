/* qos-lender: the first process of a loan's workload. The agent hands it each connection, and it forks a session.
 *
 * One connection only keeps the loan. When that ends or falls silent, so does the lender, and all sessions with it.
 */
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "server.h"

#define MOST_SESSIONS 65 /* with the keeper's */
#define MOST_EARLY 4096
#define UNCLAIMED_MS 10000
#define SILENCE_MS 3000
#define REUSED_BLOCK (32 << 20)

static char loan[128];
static const char *device_id;
static struct {
    _Atomic int64_t heard_ms;
    _Atomic pid_t keeper;
} *common; /* to all the processes */

static int news[2]; /* a pipe, whose contents the keeper prints */

#define TELL(format, ...) \
    (fprintf(stderr, format "\n", __VA_ARGS__), dprintf(news[1], "qos-lender: " format ".\n", __VA_ARGS__))

static const char *keep(struct link *link)
{
    struct request_head head;
    while (link_take(link, &head, sizeof head))
        if (head.name != BEAT)
            return "the keeper has sent a request";
    return link_problem(link);
}

static const char *attend(int socket, const char *early, size_t size)
{
    struct {
        struct request_head head;
        size_t protocol, is_keeper;
    } hello;
    const char *problem;
    struct link *link = link_accept(loan, socket, early, size, &problem);
    if (!link)
        return fprintf(stderr, "a stranger was turned away: %s\n", problem), NULL;
    if (!link_take(link, &hello, sizeof hello) || hello.head.name != HELLO || hello.head.bytes)
        return "it did not begin with a greeting";
    if (hello.is_keeper)
        common->keeper = getpid();
    if (!outbox_open(link, hello.is_keeper ? news[0] : -1))
        return "the node is out of threads or descriptors";
    problem =
        hello.protocol == PROTOCOL ? open_driver(device_id) : "the two ends are of different versions of qosagent";
    outbox_tell((struct note_head){REPLY, 0, problem ? CL_DEVICE_NOT_FOUND : 0, problem ? strlen(problem) : 0},
                problem);
    link_set_patience(link, hello.is_keeper ? SILENCE_MS : -1, &common->heard_ms);
    problem = problem ? problem : hello.is_keeper ? keep(link) : serve(link);
    return problem == link_problem(link) ? NULL : problem;
}

static int open_door(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, IDENTITY "%.32s", loan);
    int door = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    return bind(door, (struct sockaddr *)&address, size) || listen(door, MOST_SESSIONS) ? -1 : door;
}

/* The connection that the agent passes on, or -1. */
static int receive(int agent, char *early, ssize_t *size)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec part = {early, MOST_EARLY};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct ucred peer;
    int socket = -1;
    if (getsockopt(agent, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) || peer.uid)
        return -1;
    if ((*size = recvmsg(agent, &message, MSG_CMSG_CLOEXEC)) > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&socket, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof socket);
    return socket;
}

/* Returns whether there is a new session. */
static bool admit(int door, int endings, bool has_room)
{
    char early[MOST_EARLY];
    ssize_t size;
    int agent = accept4(door, NULL, NULL, SOCK_CLOEXEC), socket = receive(agent, early, &size);
    pid_t lender = getpid(), child = socket >= 0 && has_room ? fork() : -1;
    if (!child) {
        close(door), close(endings), close(agent);
        sigprocmask(SIG_SETMASK, &(sigset_t){0}, NULL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const char *problem = getppid() == lender ? attend(socket, early, size) : NULL;
        if (problem)
            TELL("a process was turned away: %s", problem);
        _exit(0);
    }
    if (socket >= 0 && !has_room)
        TELL("a process was turned away: a loan serves %d at once", MOST_SESSIONS - 1);
    close(socket), close(agent); /* in this order: the agent then looks for the process that holds the socket */
    return child > 0;
}

int main(void)
{
    if (!getenv("QOS_LOAN") || !(device_id = getenv("QOS_LOAN_DEVICE")))
        return fputs("error: qos-lender is started by the agent, for a loan.\n", stderr), 2;
    snprintf(loan, sizeof loan, "%s", getenv("QOS_LOAN"));
    unsetenv("QOS_LOAN");
    prctl(PR_SET_NAME, "qos-lender");
    FILE *score = fopen("/proc/self/oom_score_adj", "we"); /* a node that is short of memory ends a loan first */
    if (score)
        fputs("1000", score), fclose(score);
    prctl(PR_SET_DUMPABLE, 0); /* other loans may run under its uid */
    mallopt(M_MMAP_THRESHOLD, REUSED_BLOCK), mallopt(M_TRIM_THRESHOLD, 2 * REUSED_BLOCK);

    sigset_t children;
    sigemptyset(&children), sigaddset(&children, SIGCHLD), sigprocmask(SIG_BLOCK, &children, NULL);
    struct pollfd wanted[] = {{open_door(), POLLIN, 0}, {signalfd(-1, &children, SFD_CLOEXEC), POLLIN, 0}};
    common = mmap(NULL, sizeof *common, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (wanted[0].fd < 0 || wanted[1].fd < 0 || common == MAP_FAILED || pipe2(news, O_CLOEXEC | O_NONBLOCK))
        return perror("error: qos-lender cannot start"), 1;

    for (int64_t sessions = 0, until_ms = now_ms() + UNCLAIMED_MS; common->keeper || now_ms() < until_ms;) {
        poll(wanted, 2, common->keeper ? -1 : BEAT_MS);
        struct signalfd_siginfo told;
        if (wanted[1].revents && read(wanted[1].fd, &told, sizeof told) < 0)
            continue;
        int how;
        for (pid_t ended; (ended = waitpid(-1, &how, WNOHANG)) > 0; sessions--) {
            if (WIFSIGNALED(how))
                TELL("a process's server was ended by signal %d (%s), %s", WTERMSIG(how), strsignal(WTERMSIG(how)),
                     WTERMSIG(how) == SIGKILL ? "as when memory runs out" : "as when a kernel goes out of bounds");
            if (ended == common->keeper)
                return how != 0;
        }
        if (wanted[0].revents)
            sessions += admit(wanted[0].fd, wanted[1].fd, sessions < MOST_SESSIONS);
    }
    return 0;
}
