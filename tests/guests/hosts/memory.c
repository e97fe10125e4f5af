/* Uses of the address space that a host's limits get in the way of. */
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <fcntl.h>

#include "process/cases.h"

#define MIB (1L << 20)
#define GIB (1L << 30)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

/* More than a VM has slots for on any host. */
enum { CHUNKS = 1400 };

/* As V8 does, it puts each in a GiB of its own. */
static long *chunk(long number) { return (long *)(0x100000000000 + number * (GIB + 64 * PAGE)); }

static void map_chunk(long number) {
    CHECK_OK(mmap(chunk(number), PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    *chunk(number) = number;
}

static void expect_success(pid_t child) {
    int status;
    CHECK_OK(waitpid(child, &status, 0));
    CHECK_EQ(status, 0);
}

/* The chunks that stay must not be mistaken for those that get their slots. */
static void scattered_in_turn(void) {
    for (long i = 0; i < CHUNKS; i++) {
        map_chunk(i);
        if (i % 100) CHECK_OK(munmap(chunk(i), PAGE));
    }
    for (long i = 0; i < CHUNKS; i += 100) CHECK_EQ(*chunk(i), i);
}

/* The sum stays in a vector register all along. */
static void scattered_at_once(void) {
    enum { PASSES = 200 };
    for (long i = 0; i < CHUNKS; i++) map_chunk(i);
    double sum = 0;
    for (int pass = 0; pass < PASSES; pass++)
        for (long i = 0; i < CHUNKS; i++) sum += *(volatile long *)chunk(i);
    CHECK_EQ(sum, PASSES * (CHUNKS - 1L) * CHUNKS / 2);
    pid_t child = CHECK_OK(fork());
    if (child == 0) _exit(*chunk(7) != 7);
    expect_success(child);
}

static void many_processes(void) {
    int ends[2];
    CHECK_OK(pipe(ends));
    pid_t children[40];
    for (int i = 0; i < 40; i++)
        if ((children[i] = CHECK_OK(fork())) == 0) _exit(close(ends[1]) || read(ends[0], ends, 1));
    close(ends[1]);
    for (int i = 0; i < 40; i++) expect_success(children[i]);
}

static long descend(long frames) {
    volatile char frame[MIB / 2];
    frame[0] = 1;
    return frames ? descend(frames - 1) + frame[0] : 0;
}

static void read_far_down(long depth) {
    char buffer[depth];
    int zeros = CHECK_OK(open("/dev/zero", O_RDONLY));
    CHECK_EQ(read(zeros, buffer, 16), 16);
    CHECK_EQ(buffer[15], 0);
}

/* Needs a stack with no limit, and leaves room for it in 1 GiB of addresses. */
static void deep_stack(void) {
    CHECK_EQ(descend(100), 100);
    read_far_down(100 * MIB);
    pid_t child = CHECK_OK(fork());
    if (child == 0) _exit(descend(300) != 300);
    expect_success(child);
    char *heap = CHECK_OK(mmap(NULL, 700 * MIB, READ_WRITE, ANONYMOUS, -1, 0));
    heap[0] = 1;
}

/* Code that has not run before must still run when no address is left. */
static void exhaustion(void) {
    char *code = CHECK_OK(mmap(NULL, MIB, READ_WRITE, ANONYMOUS, -1, 0));
    memset(code, 0xf8, MIB - 1); /* clc */
    code[MIB - 1] = 0xc3;
    CHECK_OK(mprotect(code, MIB, PROT_READ | PROT_EXEC));
    for (long len = 64 * MIB; len >= PAGE; len /= 2)
        while (mmap(NULL, len, PROT_NONE, ANONYMOUS, -1, 0) != MAP_FAILED) {}
    CHECK_EQ(errno, ENOMEM);
    ((void (*)(void))code)();
}

MAIN(CASE(scattered_in_turn), CASE(scattered_at_once), CASE(many_processes), CASE(deep_stack),
     CASE(exhaustion))
