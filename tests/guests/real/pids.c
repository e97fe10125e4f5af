/* The ids of guests are the host's. */
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "outsider.h"

/* Prints a child's pid, and keeps the child until SIGUSR1. */
static void keeping(void) {
    block(SIGUSR1);
    pid_t child = IN_CHILD(idle());
    dprintf(1, "%d\n", child);
    take(SIGUSR1);
    CHECK_OK(kill(child, SIGKILL));
    CHECK_DIES(child, SIGKILL);
}

static void *show_thread(void *unused) {
    CHECK_OK(prctl(PR_SET_NAME, "worker"));
    ask(gettid());
    return unused;
}

static void show_exec(void) {
    struct gate input = new_gate(), output = new_gate();
    pid_t child = IN_CHILD(dup2(input.ends[0], 0), dup2(output.ends[1], 1), close(input.ends[1]),
                           CHECK_OK(execlp("cat", "cat", "-u", NULL)));
    open_gate(input);
    pass_gate(output);
    ask(child);
    close(input.ends[1]);
    CHECK_EXITS(child, 0);
    ask(child);
}

static void visible(void) {
    meet_outsider();
    tell(getpid());
    finish(start(show_thread, 0));
    CHECK_EXITS(IN_CHILD(ask(getpid()), CHECK_OK(prctl(PR_SET_NAME, "renamed")), ask(0),
                         finish(start(show_thread, 0))),
                0);
    show_exec();
}

static void check_command(pid_t pid, const char *name, const char *program, const char *argument) {
    CHECK_STR(proc_text(pid, "comm"), name);
    char *words = proc_text(pid, "cmdline");
    CHECK_STR(words, program);
    CHECK_STR(words + strlen(words) + 1, argument);
}

static void visible_outside(void) {
    char path[64];
    meet_guests();
    CHECK_EQ(hear(), first_pid());
    CHECK_STR(proc_text(hear_guest(), "comm"), "worker\n");
    tell(0);

    pid_t child = hear_guest();
    check_command(child, "pids\n", program_invocation_name, "visible");
    ask(0);
    check_command(child, "renamed\n", program_invocation_name, "visible");
    sprintf(path, "task/%ld/comm", ask(0));
    CHECK_STR(proc_text(child, path), "worker\n");
    CHECK_STR(proc_text(child, "comm"), "renamed\n");
    tell(0);

    check_command(child = hear_guest(), "cat\n", "cat", "-u");
    CHECK_ERRNO(kill(ask(0), 0), ESRCH);
    tell(0);
}

static void *exec_when_alone(void *unused) {
    await_state(getpid(), 'S');
    exec_case("after_exec");
    return unused;
}

static void after_exec(void) {
    CHECK_EQ(gettid(), getpid());
    CHECK(strstr(proc_text(getpid(), "status"), "\nThreads:\t1\n"));
    tell(getpid());
    take(SIGUSR1);
}

/* The main thread is in a read when it is replaced, and must take nothing from the pipe later. */
static void exec_from_thread(void) {
    struct gate unread = new_gate();
    meet_outsider();
    block(SIGUSR1);
    pid_t child = IN_CHILD(tell(getpid()), start(exec_when_alone, 0), pass_gate(unread));
    hear();
    open_gate(unread);
    tell(0);
    CHECK_EXITS(child, 0);
    pass_gate(unread);
}

static void exec_from_thread_outside(void) {
    meet_guests();
    pid_t child = hear_guest();
    CHECK_EQ(hear(), child);
    check_command(child, "pids\n", program_invocation_name, "after_exec");
    ask(0);
    CHECK_OK(kill(child, SIGUSR1));
}

static pid_t peer_of(int link) {
    struct ucred peer;
    CHECK_OK(getsockopt(link, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}));
    return peer.pid;
}

/* Sends one byte with the caller's credentials, or receives one. Gives the pid that went with it. */
static pid_t pass_credentials(int link, int is_sending) {
    struct ucred own = {getpid(), getuid(), getgid()};
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof own)];
    } control = {{CMSG_LEN(sizeof own), SOL_SOCKET, SCM_CREDENTIALS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &own, sizeof own);
    CHECK_EQ(is_sending ? sendmsg(link, &message, 0) : recvmsg(link, &message, 0), 1);
    memcpy(&own, CMSG_DATA(&control.header), sizeof own);
    return own.pid;
}

/* Both ends call it. One byte has credentials that Linux adds, and one has the sender's own. */
static void check_peer(int link, pid_t peer) {
    CHECK_EQ(peer_of(link), peer);
    put(link, "!");
    pass_credentials(link, 1);
    CHECK_EQ(pass_credentials(link, 0), peer);
    CHECK_EQ(pass_credentials(link, 0), peer);
}

static int open_socket(const char *path, int is_listening) {
    struct sockaddr_un name = {AF_UNIX, ""};
    int fd = CHECK_OK(socket(AF_UNIX, SOCK_STREAM, 0));
    strcpy(name.sun_path, path);
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)));
    if (is_listening) CHECK(bind(fd, (void *)&name, sizeof name) == 0 && listen(fd, 1) == 0);
    else CHECK_OK(connect(fd, (void *)&name, sizeof name));
    return fd;
}

static void credentials(void) {
    pid_t first = getpid(), outsider = meet_outsider();
    struct gate listening = new_gate();
    int pair[2], listener = open_socket("first", 1);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    CHECK_EQ(peer_of(pair[0]), first);
    pid_t child = IN_CHILD({
        CHECK_EQ(peer_of(pair[1]), first);
        check_peer(open_socket("first", 0), first);
        listener = open_socket("child", 1);
        open_gate(listening);
        check_peer(CHECK_OK(accept(listener, NULL, NULL)), first);
        tell(getpid());
        check_peer(CHECK_OK(accept(listener, NULL, NULL)), outsider);
        hear();
    });
    check_peer(CHECK_OK(accept(listener, NULL, NULL)), child);
    pass_gate(listening);
    check_peer(open_socket("child", 0), child);
    CHECK_EXITS(child, 0);
}

static void credentials_outside(void) {
    meet_guests();
    pid_t child = hear();
    check_peer(open_socket("child", 0), child);
    tell(0);
}

static void outsiders_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 1};
    struct __user_cap_data_struct data[2];
    CHECK_OK(syscall(SYS_capget, &header, data));
    printf("%x %x\n", data[0].permitted, data[1].permitted);
}

MAIN(CASE(keeping), CASE(outsiders_capabilities), WITH_OUTSIDER(visible), WITH_OUTSIDER(exec_from_thread), CASE(after_exec),
     WITH_OUTSIDER(credentials))
