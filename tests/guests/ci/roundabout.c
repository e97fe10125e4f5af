/* Reaches standard output and error by roundabout ways, and prints the name of each.
 * roundabout refuse-kcmp COMMAND... runs COMMAND as a container does, with no kcmp.
 * roundabout terminal COMMAND... runs it on a new terminal, and must lead a session. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "check.h"

enum { COUNT = 3 };

static void put(int fd, const char *text) {
    CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
}

static void refuse_kcmp(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_kcmp, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}));
}

static void pass_through_socket(void) {
    int ends[2], fds[COUNT] = {CHECK_OK(open("/dev/null", O_WRONLY)), 2, 1};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){(char[]){0}, 1}, 1, control, sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof fds), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), fds, sizeof fds);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK_OK(sendmsg(ends[0], &message, 0));
    CHECK_OK(close(1));
    for (int peeks = 1; peeks >= 0; peeks--) {
        CHECK_OK(recvmsg(ends[1], &message, peeks ? MSG_PEEK : 0));
        memcpy(fds, CMSG_DATA(rights), sizeof fds);
        put(fds[0], "nowhere\n");
        put(fds[1], peeks ? "peeked error\n" : "passed error\n");
        put(fds[2], peeks ? "peeked\n" : "passed\n");
    }
}

static void open_terminal_again(void) {
    put(CHECK_OK(open(ttyname(1), O_WRONLY)), "by name\n");
    put(CHECK_OK(open("/dev/tty", O_WRONLY)), "a prompt, which is no output\n");
    int error = CHECK_OK(open(ttyname(2), O_WRONLY));
    CHECK_OK(dup2(error, 2));
    put(error, "in place of standard error\n");
}

static void use_terminal(void) {
    int master = CHECK_OK(posix_openpt(O_RDWR | O_NOCTTY));
    CHECK_OK(unlockpt(master));
    int slave = CHECK_OK(open(ptsname(master), O_RDWR));
    for (int fd = 0; fd < 3; fd++)
        CHECK_OK(dup2(slave, fd));
}

int main(int argc, char **argv) {
    if (argc > 2) {
        strcmp(argv[1], "refuse-kcmp") == 0 ? refuse_kcmp() : use_terminal();
        CHECK_OK(execvp(argv[2], argv + 2));
    }
    isatty(1) ? open_terminal_again() : pass_through_socket();
}
