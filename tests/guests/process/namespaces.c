/* Namespaces, as sandboxes make them. Where the host forbids a user namespace, each case says so. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "cases.h"

static int put(const char *path, const char *text) {
    int file = open(path, O_WRONLY);
    return file >= 0 && write(file, text, strlen(text)) > 0 && close(file) == 0;
}

static void enter(int flags) {
    char users[32], groups[32];
    sprintf(users, "0 %d 1", geteuid());
    sprintf(groups, "0 %d 1", getegid());
    if (unshare(CLONE_NEWUSER | flags) != 0 || !put("/proc/self/setgroups", "deny") || !put("/proc/self/uid_map", users))
        puts("this host forbids user namespaces"), exit(0);
    CHECK(put("/proc/self/gid_map", groups) && getuid() == 0);
}

static int status_of(pid_t child) {
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    return status;
}

static void mounts(void) {
    enter(CLONE_NEWNS);
    CHECK_OK(mount("none", "/tmp", "tmpfs", 0, "size=1m"));
    CHECK_OK(chdir("/tmp"));
    CHECK_OK(mkdir("old", 0700));
    for (const char **name = (const char *[]){"usr", "lib", "lib64", "bin", NULL}; *name; name++) {
        char source[16];
        sprintf(source, "/%s", *name);
        CHECK(access(source, F_OK) != 0 || (mkdir(*name, 0700) == 0 && mount(source, *name, NULL, MS_BIND | MS_REC, NULL) == 0));
    }
    int proc = CHECK_OK(open("/proc", O_PATH));
    CHECK_OK(syscall(SYS_pivot_root, ".", "old"));
    CHECK_OK(umount2("/old", MNT_DETACH));
    CHECK_ERRNO(open("/proc/self/stat", O_RDONLY), ENOENT);
    CHECK_OK(openat(proc, "self/stat", O_RDONLY));
    CHECK_OK(openat(proc, "self/uid_map", O_RDONLY));
    CHECK_OK(symlink("/bin/ls", "/list"));
    CHECK_OK(execl("/list", "ls", "-d", "/old", "/usr", NULL));
}

static void names_and_network(void) {
    struct utsname names;
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct sockaddr_in address = {AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}, {0}};
    enter(CLONE_NEWUTS | CLONE_NEWNET);
    CHECK(sethostname("inside", 6) == 0 && uname(&names) == 0);
    CHECK_STR(names.nodename, "inside");
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_ERRNO(connect(client, (void *)&address, sizeof address), ENETUNREACH);
    CHECK_OK(ioctl(server, SIOCSIFFLAGS, &loopback));
    CHECK(bind(server, (void *)&address, sizeof address) == 0 && listen(server, 1) == 0);
    CHECK_OK(connect(client, (void *)&address, sizeof address));
}

static void segments(void) {
    enter(CLONE_NEWIPC);
    CHECK_EQ(shmget(IPC_PRIVATE, PAGE, 0600), 0);
    volatile int *word = CHECK_OK(shmat(0, NULL, 0));
    CHECK_EQ(*word, 0);
    pid_t child = CHECK_OK(fork());
    if (!child) *(int *)CHECK_OK(shmat(0, NULL, 0)) = 7, _exit(0);
    CHECK(status_of(child) == 0 && *word == 7);
    CHECK(shmctl(0, IPC_RMID, NULL) == 0 && shmdt((void *)word) == 0);
}

static void *own_id(void *unused) { return (void *)(long)gettid() + (long)unused; }

static int listed_pids(void) {
    int count = 0;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(proc));) count += atoi(entry->d_name) != 0;
    return count;
}

static void be_init(pid_t outside) {
    pthread_t thread;
    void *id;
    siginfo_t info;
    sigset_t set;
    char link[8] = "";
    CHECK(getpid() == 1 && getppid() == 0);
    CHECK(outside == 1 || kill(outside, 0) == -1);
    CHECK(kill(1, SIGTERM) == 0 && kill(1, SIGKILL) == 0);
    CHECK(pthread_create(&thread, NULL, own_id, NULL) == 0 && pthread_join(thread, &id) == 0);
    CHECK_EQ(id, 2);
    sigfillset(&set);
    sigprocmask(SIG_BLOCK, &set, NULL);
    if (!CHECK_OK(fork())) {
        if (!fork()) _exit(9);
        kill(getppid(), SIGUSR1), _exit(0);
    }
    CHECK(status_of(3) == 0 && status_of(4) == 9 << 8);
    sigdelset(&set, SIGCHLD);
    CHECK(sigwaitinfo(&set, &info) == SIGUSR1 && info.si_pid == 3);
    /* A container may hide parts of its /proc, and no other can then be mounted. */
    if (mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) == 0)
        CHECK(listed_pids() == 1 && readlink("/proc/self", link, 7) == 1 && link[0] == '1' && access("/proc/1/status", R_OK) == 0);
    if (!CHECK_OK(fork())) pause();
    _exit(6);
}

static void pids(void) {
    int ends[2];
    char byte;
    pid_t outside = getpid();
    enter(CLONE_NEWPID | CLONE_NEWNS);
    CHECK(pipe(ends) == 0 && getpid() == outside);
    pid_t init = CHECK_OK(fork());
    if (!init) be_init(outside);
    close(ends[1]);
    CHECK_EQ(status_of(init), 6 << 8);
    CHECK_EQ(read(ends[0], &byte, 1), 0);
    CHECK_ERRNO(fork(), ENOMEM);
}

static void joining(void) {
    struct utsname names;
    char path[64];
    enter(0);
    pid_t init = CHECK_OK(syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWUTS | SIGCHLD, 0, 0, 0, 0));
    if (!init) pause();
    for (const char **kind = (const char *[]){"uts", "pid", NULL}; *kind; kind++) {
        sprintf(path, "/proc/%d/ns/%s", init, *kind);
        CHECK_OK(setns(CHECK_OK(open(path, O_RDONLY)), 0));
    }
    CHECK_OK(sethostname("joined", 6));
    pid_t second = CHECK_OK(fork());
    if (!second) _exit(uname(&names) == 0 && strcmp(names.nodename, "joined") == 0 ? getpid() : 0);
    CHECK_EQ(status_of(second), 2 << 8);
    CHECK_OK(kill(init, SIGKILL));
    CHECK_EQ(status_of(init), SIGKILL);
}

MAIN(CASE(mounts), CASE(names_and_network), CASE(segments), CASE(pids), CASE(joining))
