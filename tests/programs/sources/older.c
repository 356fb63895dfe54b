/* older FEATURE[,FEATURE] PROGRAM...: runs PROGRAM with the answers that an older kernel or a container
 * gives about each FEATURE. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ANY = -1 };

static const struct {
	const char *feature;
	int call, third_argument, error;
} refusals[] = {
	{"populate", SYS_madvise, 22, EINVAL}, /* before 5.14 */
	{"populate", SYS_madvise, 23, EINVAL},
	{"pwait2", SYS_epoll_pwait2, ANY, ENOSYS},   /* before 5.11 */
	{"rtomax", SYS_setsockopt, 44, ENOPROTOOPT}, /* before 6.15 */
	{"vm", SYS_process_vm_readv, ANY, EPERM},
	{"vm", SYS_process_vm_writev, ANY, EPERM},
	{"membarrier", SYS_membarrier, ANY, EPERM},
	{"memfd", SYS_memfd_create, ANY, EPERM},
	{"wx", SYS_mprotect, PROT_READ | PROT_WRITE | PROT_EXEC, EPERM}, /* MemoryDenyWriteExecute */
	{"poke", SYS_pwrite64, 16, EIO}, /* the first write of code through /proc */
};

static struct sock_filter rules[128];
static unsigned short count;

#define ADD(...) (rules[count++] = (struct sock_filter)__VA_ARGS__)

static void refuse(int call, int third_argument, int error)
{
	ADD(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)));
	ADD(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, third_argument == ANY ? 1 : 3));
	if (third_argument != ANY) {
		ADD(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])));
		ADD(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, third_argument, 0, 1));
	}
	ADD(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error));
}

int main(int argc, char **argv)
{
	if (argc < 3)
		return 2;
	for (size_t i = 0; i < sizeof refusals / sizeof refusals[0]; i++)
		if (strstr(argv[1], refusals[i].feature))
			refuse(refusals[i].call, refusals[i].third_argument, refusals[i].error);
	ADD(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
	    !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){count, rules}))
		execvp(argv[2], argv + 2);
	perror(argv[2]);
	return 127;
}
