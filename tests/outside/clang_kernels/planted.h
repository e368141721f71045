// Each kernel has a bug if BUG is 1, and is correct if it is 0. All run as 4 workgroups of 128 threads.
// `out` and `in` have 512 words, and `in` holds 0, 1, 2... Nothing has written `out`, and `zeros` is as its name says.
#define CASE(name) KERNEL name(GLOBAL u32 *out, GLOBAL u32 *in, GLOBAL u32 *zeros)
#define BYTES(pointer) ((GLOBAL u8 *)(pointer))
#define TILE SHARED u32 tile[128]; tile[THREAD] = in[INDEX]

// Kind: out-of-bounds access
CASE(byte_past) { BYTES(out)[1536 + INDEX + BUG] = 1; }
CASE(byte_before) { out[INDEX] = BYTES(in)[(long)INDEX - BUG]; }
CASE(uniform_past) { out[INDEX] = in[511 + BUG]; }
CASE(uniform_byte_past) { out[INDEX] = BYTES(in)[2047 + BUG]; }
CASE(atomic_past) { ADD(zeros + INDEX + BUG, 1); }
CASE(shared_past) { SHARED u8 tile[129]; tile[in[THREAD] + 1 + BUG] = THREAD; BARRIER; out[INDEX] = tile[in[5] + 9]; }
CASE(shared_before) { SHARED u8 tile[128]; tile[(int)in[THREAD] - BUG] = THREAD; BARRIER; out[INDEX] = tile[in[5]]; }
CASE(dynamic_past) { DYNAMIC u8 tile[]; tile[THREAD + 3 + BUG] = THREAD; BARRIER; out[INDEX] = tile[9]; }
CASE(dynamic_before) { DYNAMIC u8 tile[]; tile[(int)in[THREAD] - BUG] = THREAD; BARRIER; out[INDEX] = tile[9]; }
#define OWN volatile u32 own[32]; for (u32 i = 0; i < 32; i++) own[i] = i
CASE(private_past) { OWN; out[INDEX] = own[in[31] + 4000 * BUG]; }
CASE(private_before) { OWN; out[INDEX] = own[(int)in[0] - 4000 * BUG]; }

// Kind: uninitialized read
CASE(accumulates) { if (!BUG) out[INDEX] = 0; out[INDEX] += in[INDEX]; }
CASE(atomic_accumulates) { ADD(BUG ? out : zeros, 1); }
CASE(half_a_tile) {
  SHARED u32 tile[128];
  if (THREAD < 64 || !BUG) tile[THREAD] = THREAD;
  BARRIER;
  out[INDEX] = tile[127 - THREAD];
}
CASE(histogram) {
  SHARED u32 bins[8];
  if (THREAD < 8 && !BUG) bins[THREAD] = 0;
  BARRIER; ADD(bins + THREAD % 8, 1); BARRIER;
  if (THREAD < 8) ADD(zeros + THREAD, bins[THREAD]);
}
CASE(tile_of_the_first_group) {
  SHARED u32 tile[128];
  if (GROUP == 0 || !BUG) tile[THREAD] = THREAD;
  BARRIER;
  out[INDEX] = tile[127 - THREAD];
}

// Kind: race
CASE(shared_lanes) { SHARED u32 tile[128]; tile[THREAD >> BUG] = THREAD; BARRIER; out[INDEX] = tile[in[1]]; }
CASE(global_lanes) { out[INDEX >> BUG] = INDEX; }
CASE(shared_waves) { TILE; if (!BUG) BARRIER; out[INDEX] = tile[127 - THREAD]; }
CASE(global_waves) { zeros[INDEX] = INDEX; if (!BUG) BARRIER; out[INDEX] = zeros[INDEX ^ 64]; }
CASE(second_barrier) {
  SHARED u32 tile[128];
  u32 sum = 0;
  for (u32 i = 0; i < in[3]; i++) { tile[THREAD] = THREAD + i; BARRIER; sum += tile[127 - THREAD]; if (!BUG) BARRIER; }
  out[INDEX] = sum;
}
CASE(reduction) {
  TILE; BARRIER;
  for (u32 step = 1; step < 128; step *= 2) {
    if (THREAD % (2 * step) == 0) tile[THREAD] += tile[THREAD + step];
    if (!BUG) BARRIER;
  }
  if (THREAD == 0) out[GROUP] = tile[0];
}
CASE(scan) {
  TILE; BARRIER;
  for (u32 step = 1; step < 128; step *= 2) {
    u32 other = THREAD >= step ? tile[THREAD - step] : 0;
    if (!BUG) BARRIER;
    tile[THREAD] += other; BARRIER;
  }
  out[INDEX] = tile[THREAD];
}
CASE(counter) { if (THREAD == 0) { if (BUG) zeros[0] += 1; else ADD(zeros, 1); } }
CASE(same_result) { if (THREAD == 0) out[BUG ? 0 : GROUP] = GROUP; }
CASE(same_result_after_barrier) { TILE; BARRIER; if (THREAD == 0) out[BUG ? 0 : GROUP] = tile[127]; }
CASE(reset_beside_atomics) { if (BUG && INDEX == 0) zeros[0] = 0; ADD(zeros, in[INDEX]); }
CASE(reset_for_a_grid) {
  if (THREAD == 0 && (GROUP == 0 || !BUG)) zeros[GROUP] = 0;
  BARRIER;
  ADD(zeros + GROUP * !BUG, in[INDEX]);
}
CASE(reset_beside_shared_atomics) {
  SHARED u32 total;
  if (THREAD == 0) total = 0;
  if (!BUG) BARRIER;
  ADD(&total, in[INDEX]); BARRIER; out[INDEX] = total;
}
CASE(total_too_early) {
  SHARED u32 total;
  if (THREAD == 0) total = 0;
  BARRIER; ADD(&total, in[INDEX]);
  if (!BUG) BARRIER;
  out[INDEX] = total;
}
CASE(tile_beside_atomics) { TILE; ADD(zeros, 1); if (!BUG) BARRIER; out[INDEX] = tile[127 - THREAD]; }
CASE(in_place) { u32 next = in[(INDEX + 128) % 512]; (BUG ? in : out)[INDEX] = next; }
CASE(barrier_for_a_grid) { zeros[INDEX] = INDEX; BARRIER; out[INDEX] = zeros[INDEX ^ (BUG ? 128 : 64)]; }
CASE(last_group) {
  if (THREAD == 0) {
    out[GROUP] = GROUP;
    if (!BUG) FENCE;
    if (ADD(zeros, 1) == 3) { if (!BUG) FENCE; out[4] = out[0] + out[1] + out[2] + out[3]; }
  }
}

// Kind: divergent barrier
CASE(some_lanes) { TILE; if (THREAD % 4 || !BUG) BARRIER; out[INDEX] = tile[in[THREAD]]; }
CASE(some_waves) { TILE; if (THREAD < 64 || !BUG) BARRIER; out[INDEX] = tile[in[THREAD]]; }
CASE(uneven_loop) { for (u32 i = THREAD; i < (BUG ? 192 : 256); i += 128) { out[INDEX] = i; BARRIER; } }
