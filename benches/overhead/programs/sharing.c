/* Uses memory that no outsider can write, through a "shared" or a "private" mapping.
 * `sharing anonymous HOW ROUNDS` updates it beside a child that waits. `sharing cache HOW` reads glibc's small file. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORDS = 1 << 16 };

static int update(int how, long rounds) {
    unsigned *words = mmap(NULL, WORDS * sizeof *words, PROT_READ | PROT_WRITE, how | MAP_ANONYMOUS, -1, 0), state = 1;
    int ends[2];
    if (words == MAP_FAILED || pipe(ends) != 0) return perror("sharing"), 1;
    if (fork() == 0) return close(ends[1]), read(ends[0], &state, 1);
    while (rounds--) state = state * 69069 + words[state >> 16]++ + 1;
    close(ends[1]), wait(NULL);
    return printf("%x\n", state) < 0;
}

static int read_cache(int how) {
    int file = open("/usr/lib/x86_64-linux-gnu/gconv/gconv-modules.cache", O_RDONLY);
    long len = lseek(file, 0, SEEK_END), sum = 0;
    const unsigned char *bytes = mmap(NULL, len, PROT_READ, how, file, 0);
    if (bytes == MAP_FAILED) return perror("gconv-modules.cache"), 1;
    for (long at = 0; at < len; at += 16) sum += bytes[at];
    return sum == 0;
}

int main(int argc, char **argv) {
    int how = strcmp(argv[2], "shared") == 0 ? MAP_SHARED : MAP_PRIVATE;
    return strcmp(argv[1], "anonymous") == 0 ? update(how, atol(argv[3])) : read_cache(how);
}
