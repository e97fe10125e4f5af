/* Bad pointers, and senseless arguments. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>

#include "common.h"

#define FAULTS(call, ...) CHECK_ERRNO(syscall(SYS_##call, __VA_ARGS__), EFAULT)

static void pointers(void) {
    void *bad = BAD_POINTER, *fixed = CHECK_OK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    int file = CHECK_OK(open("file", O_RDWR | O_CREAT, 0600)), pair[2], ends[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    CHECK_OK(pipe(ends));
    CHECK(write(file, "x", 1) == 1 && write(pair[0], "x", 1) == 1 && write(ends[1], "x", 1) == 1);
    long zeros[16] = {0};

    FAULTS(open, bad, O_RDONLY); FAULTS(stat, ".", fixed); FAULTS(fstat, file, fixed);
    FAULTS(statx, AT_FDCWD, ".", 0, 0, fixed); FAULTS(statfs, ".", fixed); FAULTS(access, bad, 0);
    FAULTS(getcwd, fixed, PAGE); FAULTS(readlink, "/proc/self/exe", fixed, 8);
    FAULTS(getdents64, open(".", O_RDONLY), fixed, PAGE); FAULTS(mkdir, bad, 0);
    FAULTS(rename, "file", bad); FAULTS(symlink, bad, "link"); FAULTS(utimensat, file, NULL, bad, 0);
    FAULTS(fsetxattr, file, "user.a", bad, 1, 0); FAULTS(fgetxattr, file, bad, zeros, 1);
    FAULTS(pread64, file, fixed, 1, 0L); FAULTS(write, file, bad, 1); FAULTS(readv, file, bad, 1);
    FAULTS(writev, file, &(struct iovec){bad, 1}, 1); FAULTS(read, ends[0], fixed, 1);
    FAULTS(pipe2, fixed, 0); FAULTS(fcntl, file, F_GETLK, bad); FAULTS(ioctl, ends[0], 0x541b, fixed);
    FAULTS(sendfile, ends[1], file, bad, 1); FAULTS(splice, file, bad, ends[1], NULL, 1, 0);
    FAULTS(copy_file_range, file, bad, file, NULL, 1, 0); FAULTS(memfd_create, bad, 0);

    FAULTS(bind, pair[0], bad, 8); FAULTS(sendto, pair[0], bad, 1, 0, NULL, 0);
    FAULTS(recvmsg, pair[1], bad, 0); FAULTS(recvfrom, pair[1], fixed, 1, 0, NULL, NULL);
    FAULTS(getsockname, pair[0], zeros, bad); FAULTS(socketpair, AF_UNIX, SOCK_DGRAM, 0, fixed);
    FAULTS(setsockopt, pair[0], SOL_SOCKET, SO_SNDBUF, bad, 4);
    FAULTS(getsockopt, pair[0], SOL_SOCKET, SO_TYPE, fixed, &(int){4});

    FAULTS(poll, bad, 1, 0); FAULTS(select, 1, bad, NULL, NULL, zeros); FAULTS(ppoll, NULL, 0, bad, NULL, 8);
    FAULTS(epoll_ctl, epoll_create1(0), EPOLL_CTL_ADD, ends[0], bad);
    FAULTS(read, eventfd(1, 0), fixed, 8); FAULTS(inotify_add_watch, inotify_init(), bad, IN_OPEN);
    FAULTS(timerfd_settime, timerfd_create(CLOCK_MONOTONIC, 0), 0, bad, NULL);

    FAULTS(rt_sigaction, SIGUSR1, bad, NULL, 8); FAULTS(rt_sigprocmask, 0, NULL, fixed, 8);
    FAULTS(rt_sigtimedwait, bad, NULL, zeros, 8); FAULTS(sigaltstack, NULL, fixed);
    FAULTS(rt_sigqueueinfo, getpid(), SIGUSR1, bad); FAULTS(signalfd4, -1, bad, 8, 0);
    FAULTS(clock_gettime, CLOCK_REALTIME, fixed); FAULTS(nanosleep, bad, NULL);
    FAULTS(setitimer, ITIMER_REAL, bad, NULL); FAULTS(timer_create, CLOCK_REALTIME, NULL, fixed);
    FAULTS(futex, bad, 0, 0, NULL); FAULTS(mincore, fixed, PAGE, fixed); FAULTS(mq_open, bad, 0, 0, NULL);

    FAULTS(uname, fixed); FAULTS(sysinfo, fixed); FAULTS(getrandom, fixed, 1, 0); FAULTS(times, fixed);
    FAULTS(getrusage, 0, fixed); FAULTS(prlimit64, 0, 0, bad, NULL); FAULTS(getresuid, fixed, zeros, zeros);
    FAULTS(sched_getaffinity, 0, 1024, fixed); FAULTS(execve, "/bin/sh", bad, NULL);
    FAULTS(clone3, bad, 64); FAULTS(wait4, IN_CHILD(), fixed, 0, NULL);
}

static long any_value(long *arena) {
    static const long edges[] = {-1, -2, 500, 8192, 32767, -32768, 1L << 31, 1L << 62, 1UL << 63};
    switch (random() % 4) {
    case 0: return (long)arena + random() % (PAGE + 16);
    case 1: return edges[random() % (sizeof edges / sizeof *edges)];
    default: return random() % (random() % 2 ? 3 : 21);
    }
}

/* The objects are the host's, so it changes only those that it has made, and removes them all. */
static void nonsense(void) {
    long *arena = map_anonymous(2 * PAGE, MAP_PRIVATE), context = 0, successes = 0;
    CHECK_OK(mprotect((char *)arena + PAGE, PAGE, PROT_NONE));
    CHECK_OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
    CHECK_OK(syscall(SYS_io_setup, 1, &context));
    char name[32];
    sprintf(name, "hindsight-test-%d", getpid());
    long queue = CHECK_OK(syscall(SYS_mq_open, name, O_CREAT | O_EXCL | O_RDWR, 0600, NULL));
    CHECK_OK(syscall(SYS_mq_unlink, name));
    for (int round = 0; round < 100; round++) {
        long segment = CHECK_OK(shmget(IPC_PRIVATE, 1, 0600));
        long set = CHECK_OK(semget(IPC_PRIVATE, 3, 0600));
        long messages = CHECK_OK(msgget(IPC_PRIVATE, 0600));
        const long calls[][2] = {
            {SYS_shmctl, segment}, {SYS_semctl, set}, {SYS_semtimedop, set}, {SYS_semop, set},
            {SYS_msgsnd, messages}, {SYS_msgrcv, messages}, {SYS_msgctl, messages},
            {SYS_mq_timedsend, queue}, {SYS_mq_timedreceive, queue}, {SYS_mq_getsetattr, queue},
            {SYS_io_getevents, context}, {SYS_shmget, IPC_PRIVATE}, {SYS_semget, IPC_PRIVATE},
        };
        for (size_t i = 0; i < PAGE / sizeof *arena; i++) arena[i] = any_value(NULL);
        for (int i = 0; i < 60; i++) {
            const long *call = calls[random() % (sizeof calls / sizeof *calls)];
            long a[4];
            for (int j = 0; j < 4; j++) a[j] = any_value(arena);
            long result = syscall(call[0], call[1], a[0], a[1], a[2], a[3]);
            if (result == -1) continue;
            successes++;
            if (call[0] == SYS_shmget) CHECK_OK(shmctl(result, IPC_RMID, NULL));
            if (call[0] == SYS_semget) CHECK_OK(semctl(result, 0, IPC_RMID));
        }
        /* A senseless command may have removed them already. */
        shmctl(segment, IPC_RMID, NULL);
        semctl(set, 0, IPC_RMID);
        msgctl(messages, IPC_RMID, NULL);
    }
    CHECK(successes > 100);
}

MAIN(CASE(pointers), CASE(nonsense))
