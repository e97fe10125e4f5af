/* /proc/self and /dev/fd describe the guest, by whatever way they are reached. */
#include <dirent.h>

#include "common.h"

static int count_entries(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    CHECK_OK(closedir(directory));
    return count;
}

static void descriptors(void) {
    char path[4096], expected[4096];
    struct stat status;
    CHECK_EQ(count_entries("/proc/self/fd"), 4);
    for (int fd = 3; fd < 40; fd++) {
        sprintf(path, "/dev/fd/%d", fd);
        CHECK_ERRNO(open(path, O_RDONLY), ENOENT);
        CHECK_ERRNO(lstat(path, &status), ENOENT);
    }
    CHECK_OK(dup2(file_with("file", "content"), 0));
    CHECK(realpath("file", expected));
    CHECK_OK(symlink("/dev/stdin", "alias"));
    CHECK_OK(symlink("/dev/fd", "numbers"));
    sprintf(path, "/proc/%d/task/%d/fd/0", getpid(), gettid());
    const char *names[] = {"/dev/stdin", "/dev/fd/0", "//proc/./self/../self/fd/0", "/proc/thread-self/fd/0", "alias", "numbers/0", path};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char resolved[4096];
        CHECK_READS(CHECK_OK(open(names[i], O_RDONLY)), "content");
        CHECK_OK(stat(names[i], &status));
        CHECK_EQ(status.st_ino, status_of("file").st_ino);
        CHECK(realpath(names[i], resolved));
        CHECK_STR(resolved, expected);
    }
    CHECK_LINK("/proc/self/fd/0", expected);
    CHECK(S_ISLNK(status_of("/proc/self/fd/0").st_mode));
    CHECK_ERRNO(open("/proc/self/fd/0/", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(open("/proc/self/fd/00", O_RDONLY), ENOENT);
    CHECK_OK(chmod("alias", 0604));
    CHECK_EQ(status_of("file").st_mode & 0777, 0604);

    int proc = CHECK_OK(open("/proc", O_DIRECTORY));
    int self = CHECK_OK(openat(proc, "self", O_DIRECTORY));
    CHECK_READS(CHECK_OK(openat(self, "fd/0", O_RDONLY)), "content");
    CHECK_OK(faccessat(self, "../meminfo", R_OK, 0));
    CHECK_OK(unlink("file"));
    CHECK_READS(CHECK_OK(open("/dev/stdin", O_RDONLY)), "content");

    int ends[2];
    CHECK_OK(pipe(ends));
    put(ends[1], "piped");
    CHECK_OK(close(ends[1]));
    sprintf(path, "/dev/fd/%d", ends[0]);
    CHECK_READS(CHECK_OK(open(path, O_RDONLY)), "piped");
    CHECK_READS(CHECK_OK(open(path, O_RDONLY)), "");
}

static void directory_and_program(const char *program) {
    char path[4096];
    CHECK(realpath(program, path));
    CHECK_LINK("/proc/self/exe", path);
    CHECK_OK(mkdir("inner", 0700));
    CHECK_OK(chdir("inner"));
    CHECK(getcwd(path, sizeof path));
    CHECK_LINK("/proc/self/cwd", path);
    CHECK_OK(mkdir("/proc/self/cwd/made/", 0700));
    CHECK(S_ISDIR(status_of("made").st_mode));
    CHECK_OK(access("/proc/self/root/proc/self/cwd/made", F_OK));
    CHECK_OK(access("/proc/self/mounts", R_OK));
    CHECK_OK(access("/proc/net/dev", R_OK));
    CHECK_ERRNO(access("/proc/self/nonsense", F_OK), ENOENT);
    CHECK_EQ(count_entries("/proc/self/task"), 1);
    struct stat tasks;
    CHECK_OK(fstat(CHECK_OK(open("/proc/self/task", O_DIRECTORY)), &tasks));
    CHECK_EQ(tasks.st_ino, status_of("/proc/self/task").st_ino);
    CHECK(tasks.st_ino != status_of("/proc/self/fd").st_ino);

    int name = CHECK_OK(open("/proc/self/comm", O_RDONLY));
    CHECK_READS(name, "proc\n");
    CHECK_READS(name, "");
    CHECK_EQ(pthread_setname_np(pthread_self(), "renamed"), 0);
    CHECK_EQ(lseek(name, 0, SEEK_SET), 0);
    CHECK_READS(name, "renamed\n");
    CHECK_OK(chdir("/proc/self"));
    char here[32];
    CHECK(getcwd(here, sizeof here) && atoi(here + strlen("/proc/")) == getpid());
    CHECK_READS(CHECK_OK(open("comm", O_RDONLY)), "renamed\n");
}

static void *wait_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

static void naming_another_thread(void) {
    char name[16];
    pthread_t other = start(wait_for_ever, 0);
    CHECK_EQ(pthread_setname_np(other, "other"), 0);
    CHECK_EQ(pthread_getname_np(other, name, sizeof name), 0);
    CHECK_STR(name, "other");
    CHECK_EQ(count_entries("/proc/self/task"), 2);
}

int main(int argc, char **argv) {
    CHECK_EQ(argc, 1);
    CHECK_OK(syscall(SYS_close_range, 3, ~0u, 0));
    descriptors();
    directory_and_program(argv[0]);
    naming_another_thread();
}
