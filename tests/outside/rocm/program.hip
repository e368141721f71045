// An ordinary HIP program. The runtime's package has no headers, so the little that it needs is declared here.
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
constexpr int COUNT = (1 << 19) + 77;  // Enough for hipMemcpy to pin malloc's memory.

__device__ static unsigned thread() { return __builtin_amdgcn_workitem_id_x(); }
__device__ static int position() { return __builtin_amdgcn_workgroup_id_x() * BLOCK + thread(); }
__device__ static void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__global__ void saxpy(float a, const float *x, float *y, int count) {
  if (int i = position(); i < count) y[i] += a * x[i];
}

__global__ void add_up(const float *values, int count, unsigned *total) {
  __shared__ unsigned sums[BLOCK];
  sums[thread()] = position() < count ? values[position()] : 0;
  for (unsigned step = BLOCK / 2; step; step /= 2) {
    barrier();
    if (thread() < step) sums[thread()] += sums[thread() + step];
  }
  if (!thread()) __atomic_fetch_add(total, sums[0], __ATOMIC_RELAXED);
}

static void check(int error, const char *call) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", call, hipGetErrorName(error));
  exit(2);
}

int main() {
  size_t bytes = COUNT * sizeof(float);
  float *host = (float *)malloc(bytes), *x, *y;
  unsigned *total, *answer;
  int devices, wrong = 0, blocks = (COUNT + BLOCK - 1) / BLOCK;
  hipStream_t stream;
  hipEvent_t ready;
  CHECK(hipGetDeviceCount(&devices));
  CHECK(hipMalloc(&x, bytes));
  CHECK(hipMalloc(&y, bytes));
  CHECK(hipMalloc(&total, sizeof *total));
  CHECK(hipHostMalloc(&answer, sizeof *answer, 0));
  CHECK(hipStreamCreate(&stream));
  CHECK(hipEventCreate(&ready));

  for (int i = 0; i < COUNT; i++) host[i] = i % 100;
  CHECK(hipMemcpy(x, host, bytes, hipMemcpyHostToDevice));
  CHECK(hipMemcpy(y, x, bytes, hipMemcpyDeviceToDevice));
  CHECK(hipMemset(total, 0, sizeof *total));
  saxpy<<<blocks, BLOCK>>>(2, x, y, COUNT);
  CHECK(hipEventRecord(ready, 0));
  CHECK(hipStreamWaitEvent(stream, ready, 0));
  add_up<<<blocks, BLOCK, 0, stream>>>(y, COUNT, total);
  CHECK(hipGetLastError());
  CHECK(hipMemcpyAsync(answer, total, sizeof *total, hipMemcpyDeviceToHost, stream));
  CHECK(hipStreamSynchronize(stream));
  CHECK(hipMemcpy(host, y, bytes, hipMemcpyDeviceToHost));

  for (int i = 0; i < COUNT; i++) wrong += host[i] != 3 * (i % 100);

  float box[3][5] = {};  // Its first four columns come from rows of 110 values.
  CHECK(hipMemcpy2D(box, sizeof box[0], x + 1, 110 * sizeof *x, 4 * sizeof *x, 3, hipMemcpyDeviceToHost));
  for (int i = 0; i < 15; i++) wrong += box[i / 5][i % 5] != (i % 5 < 4 ? 1 + i / 5 * 10 + i % 5 : 0);
  printf("%d devices, %d wrong, total %u\n", devices, wrong, *answer);
  CHECK(hipFree(x));
  CHECK(hipFree(y));
  free(host);
}
