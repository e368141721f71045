// Control flow, calls, every kind of memory, atomics, lanes, and what a kernel learns of its dispatch.

KERNEL collatz(GLOBAL u32 *x) {
  u32 steps = 0;
  for (u64 n = x[INDEX]; n != 1; steps++) {
    if (steps == 100) return;
    switch (n % 4) {
      case 0: n /= 4; steps++; break;
      case 2: n /= 2; break;
      default: n = 3 * n + 1;
    }
  }
  x[INDEX] = steps;
}

typedef struct { i64 sum; i16 low, high; f32 halves[9]; } Summary;

CALLED Summary summarise(const i16 *row, int count) {
  Summary s = {0, row[0], row[0]};
  for (int i = 0; i < count; i++) {
    s.sum += row[i];
    s.low = row[i] < s.low ? row[i] : s.low;
    s.high = row[i] > s.high ? row[i] : s.high;
    s.halves[i % 9] += 0.5f * row[i];
  }
  return s;
}

CALLED i64 digest(Summary s, int pick) { return s.sum + 3 * s.low + 5 * s.high + (i64)(2 * s.halves[pick]); }

// One function reads global, shared and private memory through a flat pointer, even within one wave.
KERNEL flat_calls(GLOBAL const i16 *rows, GLOBAL i64 *out) {
  SHARED i16 near[96][12];
  i16 own[12];
  for (int i = 0; i < 12; i++) own[i] = near[THREAD][i] = rows[INDEX * 12 + i];
  const i16 *row = THREAD % 3 == 0 ? (const i16 *)own : THREAD % 3 == 1 ? (const i16 *)near[THREAD] : rows + INDEX * 12;
  out[INDEX] = digest(summarise(row, 12), THREAD % 9);
}

KERNEL sort_privately(GLOBAL u8 *rows, int n) {
  u8 own[200];
  GLOBAL u8 *row = rows + INDEX * n;
  for (int i = 0; i < n; i++) {
    int j = i;
    for (; j > 0 && own[j - 1] > row[i]; j--) own[j] = own[j - 1];
    own[j] = row[i];
  }
  for (int i = 0; i < n; i++) row[i] = own[i];
}

CONSTANT f32 weights[] = {1, 4, 6, 4, 1, -2, 8, 3};

KERNEL index_registers(GLOBAL f32 *x, int uniform) {
  f32x16 v;
  for (int i = 0; i < 16; i++) v[i] = x[INDEX * 16 + i];
  v[uniform] = v[THREAD % 16] * weights[THREAD % 8];
  v[THREAD % 16] += weights[uniform];
  for (int i = 0; i < 16; i++) x[INDEX * 16 + i] = v[i];
}

KERNEL matmul(GLOBAL const f32 *a, GLOBAL const f32 *b, GLOBAL f32 *c, int n) {
  SHARED f32 left[16][16], right[16][16];
  int x = THREAD, y = __builtin_amdgcn_workitem_id_y();
  int column = GROUP * 16 + x, row = __builtin_amdgcn_workgroup_id_y() * 16 + y;
  f32 sum = 0;
  for (int k = 0; k < n; k += 16) {
    left[y][x] = row < n && k + x < n ? a[row * n + k + x] : 0;
    right[y][x] = column < n && k + y < n ? b[(k + y) * n + column] : 0;
    BARRIER;
    for (int j = 0; j < 16; j++) sum = __builtin_fmaf(left[y][j], right[j][x], sum);
    BARRIER;
  }
  if (row < n && column < n) c[row * n + column] = sum;
}

#define REVERSED(type) { \
  GLOBAL type *row = (GLOBAL type *)(bytes + 96 * 16 * at++); \
  type *kept = (type *)room; \
  kept[THREAD] = row[THREAD]; BARRIER; row[THREAD] = kept[95 - THREAD]; BARRIER; }

KERNEL reverse_each_width(GLOBAL u8 *bytes) {
  SHARED u32x4 room[96];
  int at = 0;
  REVERSED(i8) REVERSED(f16) REVERSED(u32) REVERSED(f64) REVERSED(u32x4)
}

#define UPDATE(cells, x) \
  ATOMIC(fetch_add, cells + 0, x); ATOMIC(fetch_sub, cells + 1, x); ATOMIC(fetch_min, cells + 2, x); \
  ATOMIC(fetch_max, cells + 3, x); ATOMIC(fetch_and, cells + 4, x | 0x5555); ATOMIC(fetch_or, cells + 5, x & 0x5555); \
  ATOMIC(fetch_xor, cells + 6, x)
#define ATOMICS(type) KERNEL atomics_##type(GLOBAL const type *in, GLOBAL type *cells, GLOBAL type *tickets) { \
  SHARED type near[8]; \
  if (THREAD < 8) near[THREAD] = 0; \
  BARRIER; \
  UPDATE(cells, in[INDEX]); UPDATE(near, in[INDEX]); \
  tickets[INDEX] = ATOMIC(fetch_add, cells + 7, 1); \
  BARRIER; \
  if (THREAD < 7) cells[8 + 7 * GROUP + THREAD] = near[THREAD]; }
ATOMICS(i32) ATOMICS(u32) ATOMICS(i64) ATOMICS(u64)

KERNEL float_atomics(GLOBAL const f32 *in, GLOBAL f32 *single, GLOBAL f64 *twice, GLOBAL u32 *product) {
  SHARED f32 near;
  SHARED f64 near_twice;
  if (THREAD == 0) near = near_twice = 0;
  BARRIER;
  f32 x = in[INDEX];
  ATOMIC(fetch_add, &near, x); ATOMIC(fetch_add, &near_twice, x);
  ATOMIC(fetch_min, single + 1, x); ATOMIC(fetch_max, twice + 1, x);
  u32 seen = 1;
  while (!__atomic_compare_exchange_n(product, &seen, seen * (2 * INDEX + 1), 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  BARRIER;
  if (THREAD == 0) { ATOMIC(fetch_add, single, near); ATOMIC(fetch_add, twice, near_twice); }
}

// The last workgroup to finish sums what the others wrote.
KERNEL last_one_sums(GLOBAL u32 *parts, GLOBAL u32 *count, GLOBAL u32 *total, u32 groups) {
  if (THREAD) return;
  parts[GROUP] = GROUP * GROUP;
  if (__atomic_fetch_add(count, 1, __ATOMIC_ACQ_REL) == groups - 1)
    for (u32 i = 0; i < groups; i++) *total += parts[i];
}

#if WAVE == 32
#define BALLOT __builtin_amdgcn_ballot_w32
#else
#define BALLOT __builtin_amdgcn_ballot_w64
#endif

KERNEL lanes(GLOBAL const i32 *in, GLOBAL i64 *all) {
  GLOBAL i64 *out = all + INDEX * 10;
  i32 x = in[INDEX];
  u64 odd = BALLOT(x & 1);
  out[0] = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  out[1] = odd;
  out[2] = __builtin_amdgcn_mbcnt_hi(odd >> 32, __builtin_amdgcn_mbcnt_lo(odd, 0));
  out[3] = (i32)__builtin_amdgcn_readlane(x, WAVE - 3);
  out[4] = __builtin_amdgcn_ds_bpermute((THREAD ^ 21) * 4, x);
  out[5] = __builtin_amdgcn_ds_permute((THREAD ^ 9) * 4, x);
  out[6] = __builtin_amdgcn_ds_swizzle(x, 0x1F | 5 << 10);
  out[7] = x + __builtin_amdgcn_update_dpp(0, x, 0x112, 15, 15, 0);  // row_shr:2
  out[8] = __builtin_amdgcn_mov_dpp(x, 0x1B, 15, 15, 1);  // Each four reversed
  if (THREAD % WAVE >= 7) out[9] = (i32)__builtin_amdgcn_readfirstlane(x);
}

// Accesses beyond a buffer resource's size read zero and write nothing.
KERNEL buffers(GLOBAL u32 *x, GLOBAL u32 *out, int bytes) {
#ifdef __GFX9__
  const int flags = 0x00020000;
#else
  const int flags = 0x31004000;
#endif
  __amdgpu_buffer_rsrc_t from = __builtin_amdgcn_make_buffer_rsrc((void *)x, 0, bytes, flags);
  __amdgpu_buffer_rsrc_t to = __builtin_amdgcn_make_buffer_rsrc((void *)out, 0, bytes / 2, flags);
  u32x2 pair = __builtin_amdgcn_raw_buffer_load_b64(from, INDEX * 16 + 8, 0, 0);
  u32 byte = __builtin_amdgcn_raw_buffer_load_b8(from, INDEX, 0, 0);
  __builtin_amdgcn_raw_buffer_store_b32(pair.x + pair.y + byte, to, INDEX * 4, 0, 0);
}

#define CONSTANT_WORDS(pointer) ((const __attribute__((address_space(4))) u32 *)(u64)(pointer))

KERNEL geometry(GLOBAL u32 *all, u8 small, u64 large) {
  u32 x = GROUP * __builtin_amdgcn_workgroup_size_x() + THREAD;
  u32 y = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_workitem_id_y();
  u32 z = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z() + __builtin_amdgcn_workitem_id_z();
  GLOBAL u32 *out = all + ((z * __builtin_amdgcn_grid_size_y() + y) * __builtin_amdgcn_grid_size_x() + x) * 10;
  out[0] = x + small; out[1] = y + (large >> 32); out[2] = z;
  for (int i = 0; i < 3; i++) out[3 + i] = CONSTANT_WORDS(__builtin_amdgcn_implicitarg_ptr())[i];
  for (int i = 0; i < 4; i++) out[6 + i] = CONSTANT_WORDS(__builtin_amdgcn_dispatch_ptr())[1 + i + (i > 0)];
}

#ifdef __HIP__
extern SHARED i32 sized_at_launch[];
KERNEL scan(i32 *x) {
  i32 *near = sized_at_launch;
#else
KERNEL scan(global i32 *x, local i32 *near) {
#endif
  near[THREAD] = x[INDEX];
  for (int step = 1; step < __builtin_amdgcn_workgroup_size_x(); step *= 2) {
    BARRIER;
    i32 other = THREAD >= step ? near[THREAD - step] : 0;
    BARRIER;
    near[THREAD] += other;
  }
  x[INDEX] = near[THREAD];
}

KERNEL transcendentals(GLOBAL const f32 *in, GLOBAL f32 *all) {
  GLOBAL f32 *out = all + INDEX * 6;
  f32 x = in[INDEX];
  out[0] = __builtin_expf(x); out[1] = __builtin_logf(x); out[2] = __builtin_exp2f(-x); out[3] = __builtin_log10f(x);
  out[4] = __builtin_amdgcn_sinf(x); out[5] = __builtin_amdgcn_rsqf(x);
}

#ifdef __HIP__
CALLED u32 fibonacci(u32 n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

struct Shape { virtual __attribute__((device)) u32 area(u32 x) const { return 0; } };
struct Square : Shape { __attribute__((device)) u32 area(u32 x) const override { return x * x; } };
struct Spiral : Shape { __attribute__((device)) u32 area(u32 x) const override { return fibonacci(x); } };

KERNEL virtual_calls(u32 *x) {
  Square square;
  Spiral spiral;
  const Shape *volatile shape = THREAD % 3 ? (const Shape *)&square : &spiral;
  x[INDEX] = shape->area(x[INDEX]);
}
#endif
