// Launches kernels that each have one bug, or their mended twins if it is given an argument.
#include "hip.h"

constexpr int COUNT = 1024;  // A whole page

extern "C" __global__ void overrun(int *out, int last) { out[last - thread()] = 1; }

extern "C" __global__ void after_free(int *out) { out[thread()] = 1; }

extern "C" __global__ void count_groups(int *total, bool mended) {
  if (thread()) return;
  if (mended) __atomic_fetch_add(total, 1, __ATOMIC_RELAXED);
  else *total += 1;
}

__global__ void reverse(int *out, bool mended) {
  __shared__ int values[BLOCK];
  values[thread()] = thread();
  if (mended) barrier();
  out[thread()] = values[BLOCK - 1 - thread()];
}

extern "C" __global__ void shared_overrun(int *out, int last) {
  extern __shared__ int dynamic[];
  if (!thread()) dynamic[last] = 1;
  barrier();
  out[thread()] = dynamic[last];
}

int main(int words, char **) {
  bool mended = words > 1;
  int *live, *freed;
  CHECK(hipMalloc(&live, COUNT * sizeof(int)));
  CHECK(hipMalloc(&freed, COUNT * sizeof(int)));
  CHECK(hipMemset(live, 0, BLOCK * sizeof(int)));
  overrun<<<1, BLOCK>>>(live, COUNT - mended);
  count_groups<<<2, BLOCK>>>(live, mended);
  reverse<<<1, BLOCK>>>(live, mended);
  shared_overrun<<<1, BLOCK, 10 * sizeof(int)>>>(live, 10 - mended);
  if (!mended) CHECK(hipFree(freed));
  after_free<<<1, BLOCK>>>(freed);
  CHECK(hipDeviceSynchronize());
  puts("done");
}
