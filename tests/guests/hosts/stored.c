/* Uses the end of a large file as soon as it has mapped it, while the recorder is still storing that. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tree/family.h"

static int fd;
static long len;

static volatile char *map_last(void) {
    struct stat status;
    CHECK_OK(fstat(fd = CHECK_OK(open("large", O_RDWR)), &status));
    len = status.st_size;
    return (char *)CHECK_OK(mmap(NULL, len, PROT_READ, MAP_PRIVATE, fd, 0)) + len - 1;
}

static void written(void) {
    volatile char *last = map_last();
    CHECK_EQ(*last, 1);
    CHECK_EQ(pwrite(fd, "\2", 1, len - 1), 1);
    CHECK_EQ(*last, 2);
}

static void stored_to(void) {
    volatile char *last = map_last();
    CHECK_EQ(*last, 1);
    ((volatile char *)CHECK_OK(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, fd, len - PAGE)))[PAGE - 1] = 2;
    CHECK_EQ(*last, 2);
}

static void private_stores(void) {
    volatile char *last = map_last();
    volatile char *own = CHECK_OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, len - PAGE));
    CHECK_EQ(own[0]++, 1);
    CHECK_OK(mprotect((char *)own, PAGE, PROT_READ));
    pid_t child = IN_CHILD(usleep(100000), CHECK(*last == 1 && own[0] == 2));
    CHECK_OK(mprotect((char *)last + 1 - PAGE, PAGE, PROT_READ | PROT_WRITE));
    CHECK(++*last == 2 && own[0] == 2 && own[1] == 1);
    CHECK_EQ(waitpid(child, NULL, 0), child);
}

/* An outsider writes to the file when it hears, and then answers. */
static void written_outside(void) {
    int answers = CHECK_OK(open("answers", O_RDONLY)), requests = CHECK_OK(open("requests", O_WRONLY));
    volatile char *last = map_last();
    char before = *last, answer;
    CHECK(write(requests, "", 1) == 1 && read(answers, &answer, 1) == 1);
    printf("%d then %d\n", before, *last);
}

MAIN(CASE(written), CASE(stored_to), CASE(private_stores), CASE(written_outside))
