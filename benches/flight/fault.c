/* A fault to plant in any server with LD_PRELOAD. One request causes it, and a later one notices. */
#define _GNU_SOURCE
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <vassert.h>

static volatile long balance = 1;

__attribute__((noinline)) static void overdraw(void) { balance = -1; }

ssize_t read(int descriptor, void *buffer, size_t room) {
    ssize_t count = syscall(SYS_read, descriptor, buffer, room);
    if (count > 0 && count < 64 && memmem(buffer, count, "OVERDRAW", 8)) overdraw();
    if (count > 0 && count < 64 && memmem(buffer, count, "AUDIT", 5)) VASSERT(balance >= 0);
    return count;
}
