/* A body changes the state that the argument names, and must leave no trace of it. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <vassert.h>

#include "check.h"

#define PAGE 4096
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define EACH_REGISTER(instruction) \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" instruction "\n.endr"

static bool spoil_registers(bool avx) {
    unsigned mxcsr = 0xffbf;
    unsigned short control = 0x0c7f;
    __asm__ volatile("fninit; fldcw %0; fldz; ldmxcsr %1" : : "m"(control), "m"(mxcsr));
    __asm__ volatile(EACH_REGISTER("pxor %%xmm\\n, %%xmm\\n") : :);
    if (avx) __asm__ volatile("vzeroall; std");
    return true;
}

/* The compiler has no use for the vector and x87 registers between these statements. */
static void registers(void) {
    static unsigned char before[16][32], after[16][32];
    static long double x87_before = 3.25, x87_after;
    unsigned mxcsr = 0x3f80;
    unsigned short control = 0x077f;
    bool avx = __builtin_cpu_supports("avx");
    for (int i = 0; i < 512; i++) before[i / 32][i % 32] = avx || i % 32 < 16 ? i % 255 + 1 : 0;
    __asm__ volatile("fldt %0; fldcw %1; ldmxcsr %2" : : "m"(x87_before), "m"(control), "m"(mxcsr));
    __asm__ volatile(EACH_REGISTER("movups 32*\\n(%0), %%xmm\\n") : : "r"(before) : "memory");
    if (avx) __asm__ volatile(EACH_REGISTER("vmovups 32*\\n(%0), %%ymm\\n") : : "r"(before));
    VASSERT(spoil_registers(avx));
    __asm__ volatile(EACH_REGISTER("movups %%xmm\\n, 32*\\n(%0)") : : "r"(after) : "memory");
    if (avx) __asm__ volatile(EACH_REGISTER("vmovups %%ymm\\n, 32*\\n(%0)") : : "r"(after) : "memory");
    __asm__ volatile("fstpt %0; fnstcw %1; stmxcsr %2" : "=m"(x87_after), "=m"(control), "=m"(mxcsr));
    CHECK(memcmp(before, after, sizeof before) == 0 && x87_after == x87_before);
    CHECK_EQ(control, 0x077f);
    CHECK_EQ(mxcsr, 0x3f80);
}

static void thread_state(void) {
    static __thread volatile int local = 5;
    sigset_t signals;
    sigfillset(&signals);
    pid_t pid = getpid(), tid = gettid();
    struct timespec now;
    errno = EDOM;
    VASSERT(++local == 6 && strtol("99999999999999999999", NULL, 10) && errno == ERANGE);
    VASSERT(pthread_sigmask(SIG_BLOCK, &signals, NULL) == 0);
    VASSERT(getpid() == pid && gettid() == tid && clock_gettime(CLOCK_REALTIME, &now) == 0);
    VASSERT(clock_getres(CLOCK_MONOTONIC, &now) == 0 && now.tv_sec == 0 && now.tv_nsec == 1);
    unsigned cpu = 9, node = 9;
    VASSERT(getcpu(&cpu, &node) == 0 && cpu == 0 && node == 0 && getcpu(NULL, NULL) == 0);
    CHECK(errno == EDOM && local == 5 && cpu == 9 && node == 9);
}

static bool allocate(size_t size, size_t count) {
    while (count--) {
        volatile char *block = calloc(size, 1);
        if (!block || block[0] || block[size - 1]) return false;
        block[0] = block[size / 2] = block[size - 1] = 1;
        if (count % 3 == 0) free((void *)block);
    }
    return true;
}

/* Each body runs twice, and must find fresh zeros the second time too. */
static void allocation(void) {
    char *small = strdup("small"), *large = strcpy(malloc(1 << 20), "large");
    for (int i = 0; i < 2; i++) {
        VASSERT(allocate(40, 100000));
        VASSERT(allocate(1 << 30, 2));
        VASSERT(strcmp(realloc(large, 1 << 24), "large") == 0);
        VASSERT((free(small), free(large), true));
    }
    CHECK_STR(small, "small");
    CHECK_STR(large, "large");
    CHECK(allocate(40, 1000));
}

static void mappings(void) {
    volatile char *page = CHECK_OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0));
    void *address = (void *)page;
    *page = 1;
    VASSERT((*page = 2, munmap(address, PAGE), true));
    VASSERT((*page = 2, madvise(address, PAGE, MADV_DONTNEED), *page = 3));
    VASSERT((*page = 2, mprotect(address, PAGE, PROT_NONE), true));
    VASSERT((mmap(address, PAGE, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0), *page = 3));
    CHECK_EQ(++*page, 2);
}

static void code(void) {
    unsigned char *bytes =
        CHECK_OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, ANONYMOUS, -1, 0));
    int (*function)(void) = (int (*)(void))memcpy(bytes, "\xb8\1\0\0\0\xc3", 6); /* return 1 */
    CHECK_EQ(function(), 1);
    VASSERT(function() == 1 && (bytes[1] = 2, function() == 2));
    CHECK_EQ(function(), 1);
    VASSERT(function() == 1);
}

static void printing(void) {
    VASSERT(printf("body to stdout\n") > 0 && fflush(stdout) == 0);
    VASSERT(fprintf(stderr, "body to stderr\n") > 0);
    VASSERT(printf("never flushed\n") > 0);
}

#define REFUSED(call) VASSERT((call) == -1 && errno == EPERM)

static void files(const char *path) {
    int fd = CHECK_OK(open(path, O_RDWR));
    volatile char *shared = CHECK_OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    char other[PAGE];
    snprintf(other, sizeof other, "%s.new", path);
    REFUSED(unlink(path));
    REFUSED(rename(path, other));
    REFUSED(open(path, O_WRONLY | O_TRUNC));
    REFUSED(creat(other, 0600));
    REFUSED(mkdir(other, 0700));
    REFUSED(write(fd, "x", 1));
    REFUSED(ftruncate(fd, 0));
    REFUSED(fork());
    VASSERT((*shared = 'x') == 'x');
    CHECK_EQ(*shared, 'k');
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
#define CASE(name, ...) if (strcmp(argv[1], #name) == 0) name(__VA_ARGS__)
    CASE(registers);
    CASE(thread_state);
    CASE(allocation);
    CASE(mappings);
    CASE(code);
    CASE(printing);
    CASE(files, argv[2]);
    puts("intact");
    return 0;
}
