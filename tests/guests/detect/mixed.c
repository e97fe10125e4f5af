/* Findings on either side of an assertion that fails, with work between them for shards to divide. */
#include <stdlib.h>
#include <unistd.h>
#include <vassert.h>

static void work(void) {
    for (int turn = 0; turn < 200; turn++) {
        VASSERT(turn < 200);
        close(-1);
    }
}

static void *lose(void) { return malloc(7); } /* lost */

int main(int argc, char **argv) {
    volatile char *block = malloc(10);
    int sum = lose() != argv;
    work();
    for (int turn = 0; turn < 3 && argc > 1; turn++) sum += block[10]; /* before */
    work();
    VASSERT(sum < -1000); /* false */
    work();
    free((char *)block);
    return block[9] > 1000; /* after */
}
