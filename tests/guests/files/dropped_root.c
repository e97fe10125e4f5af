/* A guest that drops root loses its rights over files and sockets. Without root it has none to lose. */
#include <grp.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common.h"

enum { USER = 65534, GROUP = 65533, EXTRA_GROUP = 4242 };

int main(void) {
    if (geteuid() != 0) {
        CHECK_ERRNO(fchown(file_with("own", ""), 0, 0), EPERM);
        return 0;
    }
    CHECK_OK(chmod(".", 0777));
    int secret = file_with("secret", "root's"), team = file_with("team", "the group's");
    CHECK_OK(fchmod(secret, 0600));
    CHECK_OK(fchown(team, 0, EXTRA_GROUP));
    CHECK_OK(fchmod(team, 0640));
    CHECK_OK(mkdir("closed", 0700));
    CHECK_OK(setgroups(1, &(gid_t){EXTRA_GROUP}));
    CHECK_OK(setgid(GROUP));

    CHECK_OK(seteuid(USER));
    CHECK_ERRNO(open("secret", O_RDONLY), EACCES);
    CHECK_OK(access("secret", R_OK));
    CHECK_ERRNO(faccessat(AT_FDCWD, "secret", R_OK, AT_EACCESS), EACCES);
    CHECK_OK(seteuid(0));
    CHECK_OK(open("secret", O_RDONLY));

    /* Neither of two processes gets the other's rights, though they only ever look up paths. */
    int status, child = CHECK_OK(fork());
    if (child == 0) CHECK_OK(setuid(USER));
    for (int turn = 0; turn < 2000; turn++) {
        CHECK_ERRNO(open("closed/absent", O_RDONLY), child == 0 ? EACCES : ENOENT);
    }
    if (child == 0) *(volatile int *)0 = 0;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(WTERMSIG(status), SIGSEGV);

    CHECK_OK(setuid(USER));
    CHECK_ERRNO(open("secret", O_RDONLY), EACCES);
    CHECK_ERRNO(access("secret", R_OK), EACCES);
    CHECK_ERRNO(fchmod(secret, 0666), EPERM);
    CHECK_ERRNO(chdir("closed"), EACCES);
    CHECK_ERRNO(socket(AF_INET, SOCK_RAW, 1), EPERM);
    CHECK_READS(secret, "root's");
    CHECK_READS(CHECK_OK(open("team", O_RDONLY)), "the group's");

    /* The recorder, which must store a mapped file, is still root. */
    int own = file_with("own", "mine");
    CHECK_STR(CHECK_OK(mmap(NULL, 5, PROT_READ, MAP_PRIVATE, own, 0)), "mine");
    CHECK_EQ(status_of("own").st_uid, USER);
    CHECK_EQ(status_of("own").st_gid, GROUP);
    CHECK_ERRNO(chown("own", 0, -1), EPERM);
}
