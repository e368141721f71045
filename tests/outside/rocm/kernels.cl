#define GROUP 64
#define LANE __builtin_amdgcn_workitem_id_x()
#define INDEX (__builtin_amdgcn_workgroup_id_x() * GROUP + LANE)

kernel void reverse_groups(global int *out, global const int *in) {
  local int tile[GROUP];
  tile[LANE] = in[INDEX];
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  out[INDEX] = tile[GROUP - 1 - LANE];
}

kernel void without_barrier(global int *out, global const int *in) {
  local int tile[GROUP];
  tile[LANE] = in[INDEX];
  out[INDEX] = tile[GROUP - 1 - LANE];
}

// The queue has no scratch memory at first, and must ask the runtime for it.
kernel void through_scratch(global int *out, global const int *in) {
  volatile int table[32];
  for (int i = 0; i < 32; i++) table[i] = in[INDEX] + i;
  out[INDEX] = table[INDEX % 32];
}

kernel void far_store(global int *out, global const int *in) { out[INDEX + (1L << 38)] = in[INDEX]; }
