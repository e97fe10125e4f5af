/* Runs its arguments without the rights that Docker withholds by default and a recorder might use. */
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "check.h"

#define REFUSE(call, error) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)

int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(SYS_kcmp, EPERM),
        REFUSE(SYS_pidfd_getfd, EPERM),
        REFUSE(SYS_unshare, EPERM),
        REFUSE(SYS_clone3, ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    int withheld[] = {CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_SYS_RESOURCE, CAP_SYS_NICE, CAP_IPC_OWNER,
                      CAP_DAC_READ_SEARCH, CAP_CHECKPOINT_RESTORE};
    CHECK(argc > 1);
    for (size_t i = 0; geteuid() == 0 && i < sizeof withheld / sizeof *withheld; i++)
        CHECK_OK(prctl(PR_CAPBSET_DROP, withheld[i]));
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    CHECK_OK(execv(argv[1], argv + 1));
}
