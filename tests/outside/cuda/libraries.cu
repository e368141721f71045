// Cooperative groups, libcu++'s barriers and pipelines, and wmma. Each kernel is one block.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda_bf16.h>
#include <mma.h>

#define KERNEL(name) extern "C" __global__ void name(int *out, const int *in)
#define T ((int)threadIdx.x)
namespace cg = cooperative_groups;
using namespace nvcuda::wmma;

KERNEL(tiles) {
    auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    int x = cg::reduce(tile, in[T], cg::plus<int>());
    if (tile.meta_group_rank() % 2) x += cg::inclusive_scan(tile, in[T]);
    tile.sync();
    out[T] = x;
}

KERNEL(wide_tiles) { out[T] = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), in[T], cg::plus<int>()); }

KERNEL(partitions) {
    auto same = cg::labeled_partition(cg::tiled_partition<32>(cg::this_thread_block()), T % 3);
    out[T] = cg::reduce(same, in[T], cg::plus<int>()) + same.shfl(T, 1);
}

KERNEL(arrive_and_wait) {
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    __shared__ int words[64];
    if (!T) init(&barrier, 64);
    __syncthreads();
    int x = in[T];
    for (int round = 0; round < 3; round++) {
        words[T] = x;
        barrier.wait(barrier.arrive());
        x = words[(T + 33) % 64] + 1;
        barrier.arrive_and_wait();
    }
    out[T] = x;
}

KERNEL(pipeline) {
    __shared__ int stages[2][64];
    auto pipe = cuda::make_pipeline();
    int sum = 0;
    for (int step = 0; step <= 4; step++) {
        pipe.producer_acquire();
        if (step < 4) cuda::memcpy_async(&stages[step % 2][T], in + (T + step) % 64, cuda::aligned_size_t<4>(4), pipe);
        pipe.producer_commit();
        if (step) {
            cuda::pipeline_consumer_wait_prior<1>(pipe);
            sum += step * stages[1 - step % 2][T];
            pipe.consumer_release();
        }
    }
    out[T] = sum;
}

KERNEL(group_copy) {
    __shared__ __align__(16) int words[64];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, words, in, sizeof words);
    cg::wait(block);
    out[T] = words[63 - T];
}

// D = A B + C for matrices of 32 by 32, by one warp, with A in shared memory.
template <int M, int N, int K, class Stored, class Element, class Sum, class OrderA, class OrderB>
__device__ void multiply(Sum *d, const Stored *a, const Stored *b, layout_t order) {
    __shared__ __align__(32) Stored near[32 * 32];
    for (int i = T; i < 32 * 32; i += 32) near[i] = a[i];
    __syncthreads();
    auto at = [](bool by_rows, int row, int column) { return by_rows ? 32 * row + column : row + 32 * column; };
    for (int row = 0; row < 32; row += M) for (int column = 0; column < 32; column += N) {
        fragment<accumulator, M, N, K, Sum> sum;
        load_matrix_sync(sum, d + at(order == mem_row_major, row, column), 32, order);
        for (int k = 0; k < 32; k += K) {
            fragment<matrix_a, M, N, K, Element, OrderA> left;
            fragment<matrix_b, M, N, K, Element, OrderB> right;
            load_matrix_sync(left, near + at(cuda::std::is_same_v<OrderA, row_major>, row, k), 32);
            load_matrix_sync(right, b + at(cuda::std::is_same_v<OrderB, row_major>, k, column), 32);
            mma_sync(sum, left, right, sum);
        }
        store_matrix_sync(d + at(order == mem_row_major, row, column), sum, 32, order);
    }
}
#define GEMM(name, M, N, K, Stored, Element, Sum, A, B, C) \
    extern "C" __global__ void name##_##A##_##B##_##C(Sum *d, const Stored *a, const Stored *b) { \
        multiply<M, N, K, Stored, Element, Sum, A##_major, B##_major>(d, a, b, mem_##C##_major); }
GEMM(half, 16, 16, 16, half, half, float, row, row, row)
GEMM(half, 32, 8, 16, half, half, float, col, col, col)
GEMM(only_half, 8, 32, 16, half, half, half, row, col, col)
GEMM(bfloat, 16, 16, 16, __nv_bfloat16, __nv_bfloat16, float, row, col, row)
GEMM(tf32, 16, 16, 8, float, precision::tf32, float, col, row, row)
GEMM(int8, 16, 16, 16, signed char, signed char, int, row, row, row)
GEMM(double, 8, 8, 4, double, double, double, row, row, col)
