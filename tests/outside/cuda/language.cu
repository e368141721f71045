// The language: calls of every kind, parameters, memory spaces and barriers. Each kernel is one block of 64 threads.
#define KERNEL(name) extern "C" __global__ void name(int *out, const int *in)
#define CALLED __device__ __noinline__
#define T ((int)threadIdx.x)

CALLED int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
CALLED int is_odd(int n);
CALLED int is_even(int n) { return n ? 1 - 2 * (1 - is_odd(n - 1)) > 0 : 1; }
CALLED int is_odd(int n) { return n ? is_even(n - 1) : 0; }
KERNEL(recursion) { out[T] = fibonacci(T % 12) * 2 + is_even(T % 9); }

struct Link { int value; const Link *next; };
CALLED int chain(int n, const Link *rest) {
    Link own = {n * n, rest};
    if (n) return chain(n - 1, &own) + 1;
    int sum = 0;
    for (const Link *link = rest; link; link = link->next) sum += link->value;
    return sum;
}
KERNEL(frames) { out[T] = chain(T % 7, nullptr); }

CALLED int triple(int x) { return 3 * x; }
CALLED int negate(int x) { return -x; }
CALLED int square(int x) { return x * x; }
__device__ int (*table[2])(int) = {triple, negate};
__constant__ int (*constant_table[2])(int) = {negate, triple};
KERNEL(pointers) {
    int (*volatile own)(int) = T & 4 ? square : triple;
    out[T] = table[T & 1](T) + 100 * constant_table[T >> 1 & 1](T) + own(in[T]) + (own == table[0]);
}

struct Shape { int size; __device__ virtual int area() const { return size; } };
struct Square : Shape { __device__ int area() const override { return size * size; } };
struct Pair : Shape { const Shape *inner; __device__ int area() const override { return 2 * inner->area(); } };
KERNEL(virtuals) {
    Shape line; Square square; Pair pair;
    line.size = square.size = T; pair.inner = &square;
    const Shape *volatile shapes[] = {&line, &square, &pair};
    out[T] = shapes[T % 3]->area();
}

CALLED int sum_of_own(int n) {
    volatile int *words;  // NVRTC has no alloca(), so this is what nvcc makes of it.
    asm volatile("alloca.u64 %0, %1, 16; cvta.local.u64 %0, %0;" : "=l"(words) : "l"(4l * n));
    int sum = 0;
    for (int i = 0; i < n; i++) words[i] = i;
    for (int i = 0; i < n; i++) sum += words[n - 1 - i] * i;
    return sum;
}
KERNEL(stack) { out[T] = 0; for (int i = 0; i < 500; i++) out[T] += sum_of_own(1 + T % 20); }

struct Wide { char tag; short halves[5]; double weight; int words[6]; };
CALLED Wide changed(Wide given, int i) { given.words[i % 6] += given.halves[i % 5] + given.tag; return given; }
KERNEL(structures) {
    Wide wide = {(char)-T, {1, -2, 3, -4, 5}, 0.5, {10, 20, 30, 40, 50, 60}};
    wide = changed(wide, T);
    out[T] = wide.words[T % 6] / wide.weight;
}

struct Eight { int words[8]; };
CALLED int pick(const Eight &eight, int i) { return eight.words[i % 8]; }
extern "C" __global__ void grid_constant(int *out, const __grid_constant__ Eight eight) { out[T] = pick(eight, T); }

__constant__ short weights[4] = {1, -10, 100, -1000};
CALLED int through(const int *anywhere) { return *anywhere + __isShared(anywhere) + 2 * __isLocal(anywhere); }
KERNEL(spaces) {
    extern __shared__ int dynamic[];
    __shared__ int4 fixed[16];
    int own = T;
    dynamic[T] = in[T];
    if (T < 16) fixed[T] = __ldg((const int4 *)in + T);
    __syncthreads();
    out[T] = through(T & 1 ? &own : dynamic + 63 - T) + fixed[T / 4].z * weights[T % 4];
}

// Warp 0 produces and warp 1 consumes.
KERNEL(named_barriers) {
    __shared__ int box[32];
    int sum = 0;
    for (int round = 0; round < 5; round++) {
        if (T < 32) {
            box[T] = in[T] + round;
            asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            sum += box[63 - T];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
    out[T] = sum + __syncthreads_count(T % 3) * __syncthreads_or(T == 5);
}

KERNEL(copy) {
    __shared__ int words[64];
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"l"(__cvta_generic_to_shared(words + T)), "l"(in + T));
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    out[T] = words[63 - T];
}

KERNEL(lock) {
    __shared__ int held, total;
    if (!T) held = total = 0;
    __syncthreads();
    while (atomicCAS(&held, 0, 1)) __nanosleep(10);
    __threadfence_block();
    total += in[T];
    __threadfence_block();
    atomicExch(&held, 0);
    __syncthreads();
    out[T] = total;
}

CALLED int warp_sum(int x, int step) { return step ? warp_sum(x + __shfl_xor_sync(~0, x, step), step / 2) : x; }
KERNEL(lanes) {
    int x = T % 5 ? in[T] : fibonacci(T % 4) * 0 + in[T];
    out[T] = warp_sum(x, 16) + __popc(__match_any_sync(~0, T % 3)) + __fns(0xF0F0, 0, 1 + T % 8);
}

KERNEL(bytes) {
    unsigned a = in[T] * 0x01030507u, b = in[63 - T] * 0x0B0D1113u;
    out[T] = __vaddus4(a, b) ^ __vabsdiffu4(a, b) ^ __vmaxs2(a, b) ^ __vsadu4(a, b) ^ __vcmpgtu4(a, b) ^ __vavgu4(a, b);
}
