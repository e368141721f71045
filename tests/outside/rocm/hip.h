// The runtime's package has no headers, so the little that the programs need is declared here.
#include <stdio.h>
#include <stdlib.h>

#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __device__ __attribute__((device))
#define CHECK(call) check(call, #call)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipEvent_t *hipEvent_t;
enum { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost = 2, hipMemcpyDeviceToDevice = 3 };
extern "C" {
int __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, hipStream_t stream = 0);
int hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, hipStream_t stream);
int hipGetDeviceCount(int *count), hipGetLastError(), hipDeviceSynchronize();
int hipMalloc(void *result, size_t size), hipHostMalloc(void *result, size_t size, unsigned flags), hipFree(void *);
int hipMemcpy(void *to, const void *from, size_t size, int kind), hipMemset(void *to, int byte, size_t size);
int hipMemcpy2D(void *to, size_t pitch, const void *from, size_t from_pitch, size_t width, size_t height, int kind);
int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, hipStream_t stream);
int hipStreamCreate(hipStream_t *), hipStreamSynchronize(hipStream_t), hipStreamWaitEvent(hipStream_t, hipEvent_t, int);
int hipEventCreate(hipEvent_t *), hipEventRecord(hipEvent_t, hipStream_t);
const char *hipGetErrorName(int error);
}

constexpr int BLOCK = 256;

__device__ static unsigned thread() { return __builtin_amdgcn_workitem_id_x(); }
__device__ static int position() { return __builtin_amdgcn_workgroup_id_x() * BLOCK + thread(); }
__device__ static void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

static void check(int error, const char *call) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", call, hipGetErrorName(error));
  exit(2);
}
