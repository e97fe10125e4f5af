/* Fails for one of 64 sequences of choices, unless it is given an argument. */
#include <stdio.h>
#include <vassert.h>

int main(int argc, char **argv) {
    (void)argv;
    unsigned code = 0;
    for (int digit = 0; digit < 3; digit++) code = code * 10 + vassert_choose(4);
    VASSERT_SOMETIMES(code == 0, "all zeros");
    VASSERT_SOMETIMES(code % 10 == 4, "a four");
    printf("%03u\n", code);
    return argc == 1 && code == 231;
}
