/* Prints the FNV-1a hash of a file, which it reads byte by byte through a shared mapping. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

int main(int argc, char **argv) {
    struct stat status;
    int fd = argc == 2 ? open(argv[1], O_RDONLY) : -1;
    if (fstat(fd, &status) != 0) return perror("scan"), 1;
    const unsigned char *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) return perror("scan"), 1;
    uint64_t hash = 0xcbf29ce484222325;
    for (off_t i = 0; i < status.st_size; i++) hash = (hash ^ bytes[i]) * 0x100000001b3;
    printf("%lx\n", hash);
}
