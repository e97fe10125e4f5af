/* Rewrites all of a 32 MiB heap between one system call and the next. */
#include "check.h"

int main(void) {
    const long len = 32 << 20;
    volatile char *heap = malloc(len);
    for (int pass = 1; pass <= 8; pass++) {
        for (long at = 0; at < len; at += 64) heap[at] = pass;
        getppid();
    }
}
