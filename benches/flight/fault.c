/* A fault to plant in any server with LD_PRELOAD. One request causes it, and a later one notices. A third has the server fork. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vassert.h>

static volatile long balance = 1;

__attribute__((noinline)) static void overdraw(void) { balance = -1; }

static void time_fork(void) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    pid_t child = fork();
    if (child == 0) _exit(0);
    clock_gettime(CLOCK_MONOTONIC, &end);
    waitpid(child, NULL, 0);
    dprintf(2, "fork=%f\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
}

ssize_t read(int descriptor, void *buffer, size_t room) {
    ssize_t count = syscall(SYS_read, descriptor, buffer, room);
    if (count > 0 && count < 64 && memmem(buffer, count, "OVERDRAW", 8)) overdraw();
    if (count > 0 && count < 64 && memmem(buffer, count, "AUDIT", 5)) VASSERT(balance >= 0);
    if (count > 0 && count < 64 && memmem(buffer, count, "FORK", 4)) time_fork();
    return count;
}
