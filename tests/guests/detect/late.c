/* Prints for a long while, and only then does what its argument names. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vassert.h>

static volatile char *block;

static void assertion(void) { VASSERT(block == NULL); }
static void overflow(void) { block[10] = 1; }
static void nothing(void) {}

int main(int argc, char **argv) {
    void (*volatile ending)(void) = nothing;
    if (strcmp(argv[1], "assertion") == 0) ending = assertion;
    if (strcmp(argv[1], "overflow") == 0) ending = overflow;
    block = malloc(10);
    for (int line = 0; line < 50; line++) {
        printf("line %d\n", line);
        fflush(stdout);
        for (int turn = 0; turn < 2000000; turn++) block[turn % 10]++;
    }
    ending();
    puts("done");
    return argc + 1;
}
