/* Assertions for a program that runs inside a kernel, which maps its pages only as it touches them. */
#include <sys/mman.h>
#include <vassert.h>

static volatile int total;

int main(void) {
    volatile char *untouched = mmap(0, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* A body needs its stack to be there. */
    for (volatile char room[8192], *at = room; at < room + sizeof room; at++) *at = 0;
    total = 1;
    VASSERT(total == 1);
    VASSERT(untouched[1 << 19] == 0);
    total++;
    /* This one is false, and its message cannot be made. */
    VASSERT_MSG(total == 3, "%d", untouched[1 << 18]);
    return 0;
}
