/* A library with an assertion, and a check of the same. */
#include <vassert.h>

int twice(int number) {
    VASSERT(number < 5);
    return 2 * number;
}

int is_small(int number) { return number < 3; }
