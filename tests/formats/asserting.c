/* Every kind of site, and every hypercall. */
#include <vassert.h>

#include "bare.h"

static volatile int counter, culprit;

/* The messages here have no conversions. */
int snprintf(char *buffer, unsigned long size, const char *format, ...) {
    unsigned long len = 0;
    for (; format[len] && len < size; len++) buffer[len] = format[len];
    return (int)len;
}

int run(void) {
    VASSERT(++counter == 1);
    VASSERT_LOG("logged");
    VASSERT_SOMETIMES(counter == 0, "undone");
    VASSERT_SOMETIMES(counter != 0, "never");
    VASSERT_MSG(counter != 0, "a message");
    culprit = 1;
    VASSERT_AT(counter != 0, &culprit, sizeof culprit);
    SAY("asserted");
    return 0;
}
