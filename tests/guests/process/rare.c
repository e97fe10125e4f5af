/* Calls that few programs make. Each case of one that a host may lack ends early there. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timex.h>

#include "cases.h"

static int open_how(int directory, const char *path, int flags, int resolve) {
    struct open_how how = {flags, flags & O_CREAT ? 0600 : 0, resolve};
    return syscall(SYS_openat2, directory, path, &how, sizeof how);
}

static void resolving(void) {
    char place[] = "/tmp/hindsight-resolving-XXXXXX";
    int root = CHECK_OK(open(mkdtemp(place), O_PATH));
    CHECK(symlinkat("/file", root, "absolute") == 0 && symlinkat("file", root, "relative") == 0);
    CHECK_OK(open_how(root, "/../absolute", O_CREAT | O_WRONLY, RESOLVE_IN_ROOT));
    CHECK_OK(open_how(root, "./relative", O_RDONLY, RESOLVE_BENEATH));
    CHECK_OK(open_how(root, "relative", O_PATH | O_NOFOLLOW, RESOLVE_NO_SYMLINKS));
    CHECK_ERRNO(open_how(root, "relative", O_RDONLY, RESOLVE_NO_SYMLINKS), ELOOP);
    CHECK_ERRNO(open_how(root, "absolute", O_RDONLY, RESOLVE_BENEATH), EXDEV);
    CHECK_ERRNO(open_how(root, "..", O_RDONLY, RESOLVE_BENEATH), EXDEV);
    CHECK_ERRNO(open_how(root, "file/", O_RDONLY, RESOLVE_BENEATH), ENOTDIR);
    CHECK_ERRNO(open_how(root, "/proc/self/stat", O_RDONLY, RESOLVE_NO_XDEV), EXDEV);
    CHECK_ERRNO(open_how(root, "/proc/self/exe", O_RDONLY, RESOLVE_NO_MAGICLINKS), ELOOP);
    CHECK_OK(open_how(root, "/proc/self/stat", O_RDONLY, RESOLVE_NO_MAGICLINKS));
    CHECK_ERRNO(open_how(root, "file", O_PATH | O_RDWR, 0), EINVAL);
    CHECK(!unlinkat(root, "file", 0) && !unlinkat(root, "absolute", 0) && !unlinkat(root, "relative", 0) && !rmdir(place));
}

static unsigned words[2];

static void *wake_second(void *unused) {
    while (syscall(SYS_futex, &words[1], FUTEX_WAKE_PRIVATE, 1) == 0) usleep(1000);
    CHECK_EQ(syscall(SYS_futex, &words[0], FUTEX_WAKE_PRIVATE, 1) >> 1, 0);
    return unused;
}

static void several_futexes(void) {
    enum { FUTEX_WAITV = 449, PRIVATE_WORD = 2 | FUTEX_PRIVATE_FLAG };
    unsigned long list[2][3] = {{0, (long)&words[0], PRIVATE_WORD}, {1, (long)&words[1], PRIVATE_WORD}};
    pthread_t waker;
    if (syscall(FUTEX_WAITV, list, 2, 0, NULL, 0) == -1 && errno != EAGAIN) return;
    words[1] = 1;
    CHECK_ERRNO(syscall(FUTEX_WAITV, list, 2, 0, &(struct timespec){0}, CLOCK_MONOTONIC), ETIMEDOUT);
    pthread_create(&waker, NULL, wake_second, NULL);
    CHECK_EQ(syscall(FUTEX_WAITV, list, 2, 0, NULL, 0), 1);
    pthread_join(waker, NULL);
}

static void queries(void) {
    struct timex clock = {0};
    unsigned long vector[128];
    CHECK(adjtimex(&clock) >= 0 && clock.tick > 0 && clock.time.tv_sec > 0);
    CHECK(prctl(PR_MCE_KILL, PR_MCE_KILL_SET, PR_MCE_KILL_EARLY, 0, 0) == 0 && prctl(PR_MCE_KILL_GET, 0, 0, 0, 0) == PR_MCE_KILL_EARLY);
    CHECK(prctl(0x41555856, vector, sizeof vector, 0, 0) < 0 || getauxval(vector[0]) == vector[1]);
    long same = syscall(SYS_kcmp, getpid(), getpid(), 0, 1, dup(1));
    CHECK(same == -1 || (same == 0 && syscall(SYS_kcmp, getpid(), getpid(), 0, 1, open("/", O_PATH)) > 0));
    if (prctl(65, 1, 0, 0, 0) == 0) CHECK_ERRNO(mmap(0, PAGE, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), EACCES);
}

static void own_memory(void) {
    unsigned char returns_42[] = {0xb8, 42, 0, 0, 0, 0xc3}, copy[6];
    char *code = CHECK_OK(mmap(0, 2 * PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    int file = CHECK_OK(open("/proc/self/mem", O_RDWR));
    for (int value = 42; value < 44; returns_42[1] = ++value) {
        CHECK_EQ(pwrite(file, returns_42, 6, (long)code + PAGE - 3), 6);
        CHECK_EQ(((int (*)(void))(code + PAGE - 3))(), value);
    }
    CHECK(mprotect(code, PAGE, PROT_NONE) == 0 && munmap(code + PAGE, PAGE) == 0);
    CHECK(lseek(file, (long)code + PAGE - 3, SEEK_SET) > 0 && read(file, copy, 6) == 3 && copy[1] == 43);
    CHECK_ERRNO(read(file, copy, 1), EIO);
}

MAIN(CASE(resolving), CASE(several_futexes), CASE(queries), CASE(own_memory))
