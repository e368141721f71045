// What only a C program can do to `mock run`: RTLD_NEXT, ioctls in a signal handler, and fork on a pinned stack.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int kfd;
static volatile int handled;

static void call_in_handler(int number) {
  struct kfd_ioctl_get_version_args version;
  handled += !ioctl(kfd, AMDKFD_IOC_GET_VERSION, &version);
}

static void fork_with_pinned_stack(unsigned gpu) {
  volatile char local = 1;
  struct kfd_ioctl_alloc_memory_of_gpu_args pin = {
      .va_addr = 1 << 20, .size = 4096, .gpu_id = gpu, .mmap_offset = (uintptr_t)&local & -4096,
      .flags = KFD_IOC_ALLOC_MEM_FLAGS_USERPTR | KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE};
  int status;
  assert(!ioctl(kfd, AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, &pin));
  if (!fork()) _exit(local++ != 1);
  assert(wait(&status) > 0 && !status);
  assert(!ioctl(kfd, AMDKFD_IOC_FREE_MEMORY_OF_GPU, &pin.handle) && local == 1);
}

int main(void) {
  struct kfd_ioctl_acquire_vm_args vm = {.drm_fd = open("/dev/dri/renderD128", O_RDWR)};
  struct itimerval often = {{0, 5000}, {0, 5000}};
  assert(dlsym(RTLD_NEXT, "open") == open);  // The shim comes next after this program, but not after itself.
  kfd = open("/dev/kfd", O_RDWR);
  assert(fscanf(fopen("/sys/class/kfd/kfd/topology/nodes/1/gpu_id", "r"), "%u", &vm.gpu_id) == 1);
  assert(!ioctl(kfd, AMDKFD_IOC_ACQUIRE_VM, &vm));
  signal(SIGALRM, call_in_handler);
  setitimer(ITIMER_REAL, &often, NULL);
  while (handled < 50) fork_with_pinned_stack(vm.gpu_id);
  puts("done");
}
