/* The link counts of directories in /proc, by which programs count threads without listing them. */
#include <sys/wait.h>

#include "common.h"

static int gate[2];

static void *wait_at_gate(void *unused) {
    CHECK_EQ(read(gate[0], &(char){0}, 1), 0);
    return unused;
}

/* Every way to ask gives the same count. */
static long links_of(const char *name) {
    struct stat status;
    struct statx extended;
    int proc = CHECK_OK(open("/proc", O_RDONLY)), fd = CHECK_OK(openat(proc, name, O_RDONLY));
    CHECK_OK(fstatat(proc, name, &status, 0));
    long links = status.st_nlink;
    CHECK_OK(syscall(SYS_fstat, fd, &status));
    CHECK_EQ(status.st_nlink, links);
    CHECK_OK(fstatat(fd, S_ISDIR(status.st_mode) ? "." : "", &status, AT_EMPTY_PATH));
    CHECK_EQ(status.st_nlink, links);
    CHECK_OK(statx(proc, name, 0, STATX_NLINK, &extended));
    CHECK_EQ(extended.stx_nlink, links);
    CHECK_OK(close(fd));
    CHECK_OK(close(proc));
    return links;
}

int main(void) {
    char name[64];
    CHECK_EQ(links_of("self/task/"), 3);
    CHECK_EQ(status_of("/proc/self/task").st_nlink, 3);
    CHECK_EQ(links_of("self/fd"), 2);
    CHECK_EQ(links_of("self/fdinfo"), 2);
    CHECK_EQ(links_of("self/status"), 1);
    CHECK_EQ(status_of("/proc/self/exe").st_nlink, 1);
    /* A process has the directories of a thread, and "task". */
    CHECK(links_of("self") > links_of("thread-self"));
    CHECK(links_of("thread-self") >= 2 + 3);

    int kept = CHECK_OK(open("/proc/self/task", O_RDONLY));
    CHECK_OK(pipe(gate));
    pthread_t threads[] = {start(wait_at_gate, 0), start(wait_at_gate, 0)};
    struct stat status;
    CHECK_OK(fstat(kept, &status));
    CHECK_EQ(status.st_nlink, 5);

    pid_t parent = getpid(), child = CHECK_OK(fork());
    if (child == 0) {
        snprintf(name, sizeof name, "%d/task", parent);
        CHECK_EQ(links_of(name), 5);
        CHECK_EQ(links_of("self/task"), 3);
        _exit(0);
    }
    siginfo_t ending;
    CHECK_OK(waitid(P_PID, child, &ending, WEXITED | WNOWAIT));
    CHECK_EQ(ending.si_status, 0);
    snprintf(name, sizeof name, "%d/task", child);
    CHECK_EQ(links_of(name), 3);

    CHECK_OK(close(gate[1]));
    finish(threads[0]);
    finish(threads[1]);
    /* A thread is still counted for a moment after it can be joined. */
    while (status_of("/proc/self/task").st_nlink != 3)
        linger();
    CHECK_EQ(links_of("self/task"), 3);

    /* Since Linux 6.2, this directory's size is the number of descriptors. */
    long before = status_of("/proc/self/fd").st_size;
    CHECK_OK(dup(0));
    CHECK(before == 0 || status_of("/proc/self/fd").st_size == before + 1);
}
