// An ordinary HIP program.
#include "hip.h"

constexpr int COUNT = (1 << 19) + 77;  // Enough for hipMemcpy to pin malloc's memory.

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
