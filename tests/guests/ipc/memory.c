/* Memory that processes share, and what fork does with each kind. */
#include <semaphore.h>

#include "common.h"

static int is_mapped(void *page) { return msync(page, PAGE, MS_ASYNC) == 0; }

static void fork_advice(void) {
    char *pages = map_anonymous(5 * PAGE, MAP_PRIVATE), *shared = map_anonymous(PAGE, MAP_SHARED);
    memset(pages, 'p', 5 * PAGE);
    CHECK_ERRNO(madvise(shared, PAGE, MADV_WIPEONFORK), EINVAL);
    CHECK_OK(madvise(pages, 2 * PAGE, MADV_WIPEONFORK));
    CHECK_OK(madvise(pages + PAGE, PAGE, MADV_KEEPONFORK));
    CHECK_OK(madvise(pages + 2 * PAGE, 3 * PAGE, MADV_DONTFORK));
    CHECK_OK(madvise(pages + 3 * PAGE, PAGE, MADV_DOFORK));
    /* A new mapping does not inherit the advice on the one that it replaces. */
    CHECK_OK(mmap(pages + 4 * PAGE, PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    CHECK_ENDS(IN_CHILD(CHECK(pages[0] == 0 && pages[PAGE] == 'p' && !is_mapped(pages + 2 * PAGE));
                        CHECK(pages[3 * PAGE] == 'p' && is_mapped(pages + 4 * PAGE));
                        pages[0] = shared[0] = 'c';
                        CHECK_ENDS(IN_CHILD(CHECK_EQ(pages[0], 0)), 0)),
               0);
    CHECK(pages[0] == 'p' && shared[0] == 'c');

    char *moved = CHECK_OK(mremap(pages, PAGE, 8 * PAGE, MREMAP_MAYMOVE));
    moved[7 * PAGE] = 'p';
    CHECK_ENDS(IN_CHILD(CHECK(moved[0] == 0 && moved[7 * PAGE] == 0)), 0);
}

static void removal(void) {
    int fd = CHECK_OK(memfd_create("holes", 0));
    CHECK_OK(ftruncate(fd, 2 * PAGE));
    char *views[] = {CHECK_OK(mmap(NULL, 2 * PAGE, READ_WRITE, MAP_SHARED, fd, 0)),
                     map_anonymous(2 * PAGE, MAP_SHARED)};
    for (int i = 0; i < 2; i++) {
        char *view = memset(views[i], 's', 2 * PAGE);
        CHECK_OK(madvise(view, 2 * PAGE, MADV_DONTNEED));
        CHECK_ENDS(IN_CHILD(mprotect(view, PAGE, PROT_NONE), CHECK_OK(madvise(view, PAGE, MADV_REMOVE))), 0);
        CHECK(view[PAGE - 1] == 0 && view[PAGE] == 's');
    }
    char byte;
    CHECK(pread(fd, &byte, 1, 0) == 1 && byte == 0);
    CHECK_ERRNO(madvise(map_anonymous(PAGE, MAP_PRIVATE), PAGE, MADV_REMOVE), EINVAL);
    CHECK_ERRNO(madvise(mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, fd, 0), PAGE, MADV_REMOVE), EACCES);
}

static void seals(void) {
    int fd = CHECK_OK(memfd_create("sealed", MFD_ALLOW_SEALING));
    CHECK_OK(ftruncate(fd, PAGE));
    char *view = strcpy(CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0)), "final");
    CHECK_ERRNO(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE), EBUSY);
    CHECK_OK(munmap(view, PAGE));
    CHECK_OK(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK));
    CHECK_EQ(fcntl(fd, F_GET_SEALS), F_SEAL_WRITE | F_SEAL_SHRINK);
    CHECK_ERRNO(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0), EPERM);
    CHECK_ERRNO(write(fd, "x", 1), EPERM);
    CHECK_ERRNO(ftruncate(fd, 0), EPERM);
    view = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, fd, 0));
    CHECK_STR(view, "final");

    fd = CHECK_OK(memfd_create("sealed later", MFD_ALLOW_SEALING));
    CHECK_OK(ftruncate(fd, PAGE));
    char *old = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0));
    CHECK_OK(fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE));
    view = CHECK_OK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0));
    CHECK_ERRNO(mprotect(view, PAGE, READ_WRITE), EACCES);
    CHECK_ENDS(IN_CHILD(old[0] = 'o'), 0);
    CHECK_EQ(view[0], 'o');
}

/* Each process opens and maps the objects for itself. */
static void named_objects(void) {
    char name[32];
    sprintf(name, "/hindsight-test-%d", getpid());
    int fd = CHECK_OK(shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0600));
    sem_t *done = sem_open(name, O_CREAT | O_EXCL, 0600, 0);
    CHECK(done != SEM_FAILED);
    CHECK_OK(ftruncate(fd, PAGE));
    char *view = CHECK_OK(mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, shm_open(name, O_RDONLY, 0), 0));
    pid_t child = IN_CHILD(
        sem_close(done), await_sleep(getppid()); int own = CHECK_OK(shm_open(name, O_RDWR, 0));
        strcpy(CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, own, 0)), "stored");
        CHECK_OK(pwrite(own, "written", 8, PAGE)); CHECK_OK(sem_post(sem_open(name, 0))));
    CHECK_OK(sem_wait(done));
    CHECK_ENDS(child, 0);
    CHECK(shm_unlink(name) == 0 && sem_unlink(name) == 0);
    CHECK_STR(view, "stored");
    CHECK_STR(view + PAGE, "written");
    CHECK_ERRNO(mprotect(view, PAGE, READ_WRITE), EACCES);

    CHECK_ENDS(IN_CHILD(CHECK_OK(ftruncate(fd, 3))), 0);
    CHECK_STR(view, "sto");
    CHECK_ENDS(IN_CHILD(_exit(view[PAGE])), SIGBUS);
    CHECK_ERRNO(write(fd, view + PAGE, 1), EFAULT);
    CHECK_OK(ftruncate(fd, 2 * PAGE));
    CHECK_EQ(view[PAGE], 0);
}

/* What becomes of a store past the end depends on the file system, and replay must do the same. */
static void past_the_end(void) {
    int files[] = {CHECK_OK(memfd_create("short", 0)), CHECK_OK(open("short", O_CREAT | O_RDWR, 0600))};
    for (int i = 0; i < 2; i++) {
        CHECK_OK(ftruncate(files[i], 8));
        char *view = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, files[i], 0));
        view[100] = 'a';
        CHECK_OK(munmap(view, PAGE));
        view = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, files[i], 0));
        if (i == 0) CHECK_EQ(view[100], 'a');
        view[200] = 'b';
        CHECK_OK(pwrite(files[i], "c", 1, 300));
        view[400] = 'd';
        CHECK_OK(ftruncate(files[i], PAGE));
        printf("%d %d %d %d\n", view[100], view[200], view[300], view[400]);
    }
}

/* A file system on disk clears such a store when it writes the page back, for anyone who asks. */
static void written_back(void) {
    int file = CHECK_OK(open("short", O_CREAT | O_RDWR, 0600));
    CHECK_OK(ftruncate(file, 8));
    volatile char *view = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, file, 0));
    view[100] = 'a';
    CHECK_OK(msync((void *)view, PAGE, MS_SYNC));
    printf("%d\n", view[100]);
    view[200] = 'b';
    CHECK_ENDS(IN_CHILD(CHECK_OK(munmap((void *)view, PAGE)); CHECK_OK(fsync(file))), 0);
    printf("%d\n", view[200]);
    /* Only the last digest sees this one. */
    fflush(stdout);
    view[300] = 'c';
    CHECK_OK(fdatasync(file));
}

static void second_view(void) {
    char *first = map_anonymous(2 * PAGE, MAP_SHARED);
    char *second = CHECK_OK(mremap(first + PAGE, 0, PAGE, MREMAP_MAYMOVE));
    CHECK_OK(munmap(first, PAGE));
    CHECK_ENDS(IN_CHILD(second[1] = 'v'), 0);
    CHECK_EQ(first[PAGE + 1], 'v');

    char *ring = map_anonymous(2 * PAGE, MAP_SHARED);
    CHECK_OK(remap_file_pages(ring + PAGE, PAGE, 0, 0, 0));
    *(volatile char *)(ring + PAGE) = 'r';
    CHECK_EQ(*(volatile char *)ring, 'r');
}

static void reservations(void) {
    const size_t tebibyte = 1L << 40;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *reserved = CHECK_OK(mmap(NULL, 32 * tebibyte, PROT_NONE, flags, -1, 0));
    char *sparse = CHECK_OK(mmap(NULL, tebibyte, READ_WRITE, flags, -1, 0));
    for (size_t i = 0; i < 32; i += 8) {
        CHECK_OK(mprotect(reserved + i * tebibyte, PAGE, READ_WRITE));
        reserved[i * tebibyte] = sparse[i << 35] = i + 1;
    }
    CHECK_ENDS(IN_CHILD(CHECK(reserved[24 * tebibyte] == 25 && sparse[24L << 35] == 25)), 0);
    CHECK_ENDS(IN_CHILD(reserved[tebibyte] = 1), SIGSEGV);
    CHECK_OK(madvise(reserved, 16 * tebibyte, MADV_DONTNEED));
    CHECK(reserved[8 * tebibyte] == 0 && reserved[16 * tebibyte] == 17);
    CHECK_OK(munmap(reserved, 20 * tebibyte));
}

static void sparse_files(void) {
    const off_t len = 1L << 40;
    int files[] = {CHECK_OK(memfd_create("sparse", 0)), CHECK_OK(open("sparse", O_CREAT | O_RDWR, 0600))};
    for (int i = 0; i < 2; i++) {
        CHECK_OK(ftruncate(files[i], len));
        CHECK_OK(pwrite(files[i], "middle", 6, len / 2 - 3));
        char *whole = CHECK_OK(mmap(NULL, len, READ_WRITE, MAP_SHARED, files[i], 0));
        char *last = CHECK_OK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, files[i], len - PAGE));
        CHECK_STR(whole + len / 2 - 3, "middle");
        CHECK_ENDS(IN_CHILD(whole[len - 1] = 'e'), 0);
        CHECK_EQ(last[PAGE - 1], 'e');
        CHECK_EQ(lseek(files[i], 0, SEEK_CUR), 0);
    }
}

MAIN(CASE(fork_advice), CASE(removal), CASE(seals), CASE(named_objects), CASE(second_view),
     CASE(past_the_end), CASE(written_back), CASE(reservations), CASE(sparse_files))
