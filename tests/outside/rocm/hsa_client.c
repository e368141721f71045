// Lists the GPUs through ROCr. On each it loads the code object argv[1], and runs the kernels that follow.
#include <fcntl.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT 4096
#define GROUP 64
#define CHECK(call) check(call, #call)

static hsa_agent_t cpu, gpus[16];
static int gpu_count;

static void check(hsa_status_t status, const char *call) {
  const char *text = "?";
  if (status == HSA_STATUS_SUCCESS || status == HSA_STATUS_INFO_BREAK) return;
  hsa_status_string(status, &text);
  fprintf(stderr, "%s: %s\n", call, text);
  exit(2);
}

static hsa_status_t note_agent(hsa_agent_t agent, void *unused) {
  hsa_device_type_t type;
  CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
  if (type == HSA_DEVICE_TYPE_GPU) gpus[gpu_count++] = agent;
  else cpu = agent;
  return HSA_STATUS_SUCCESS;
}

struct search { uint32_t flag; hsa_amd_memory_pool_t pool; };

static hsa_status_t match_pool(hsa_amd_memory_pool_t pool, void *data) {
  struct search *search = data;
  hsa_amd_segment_t segment;
  uint32_t flags = 0;
  CHECK(hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT, &segment));
  if (segment == HSA_AMD_SEGMENT_GLOBAL)
    CHECK(hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags));
  search->pool = pool;
  return flags & search->flag ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
}

static void *allocate(hsa_agent_t owner, uint32_t flag, size_t size, hsa_agent_t gpu) {
  struct search search = {flag};
  void *memory;
  CHECK(hsa_amd_agent_iterate_memory_pools(owner, match_pool, &search));
  CHECK(hsa_amd_memory_pool_allocate(search.pool, size, 0, &memory));
  CHECK(hsa_amd_agents_allow_access(1, &gpu, NULL, memory));
  return memory;
}

static void await(hsa_signal_t signal) {
  while (hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_BLOCKED)) {}
  hsa_signal_store_relaxed(signal, 1);
}

static hsa_kernel_dispatch_packet_t load(hsa_agent_t gpu, const char *path, const char *kernel) {
  hsa_code_object_reader_t reader;
  hsa_executable_t executable;
  hsa_executable_symbol_t symbol;
  hsa_kernel_dispatch_packet_t packet = {
      .setup = 1, .workgroup_size_x = GROUP, .workgroup_size_y = 1, .workgroup_size_z = 1,
      .grid_size_x = COUNT, .grid_size_y = 1, .grid_size_z = 1};
  char name[64];
  snprintf(name, sizeof name, "%s.kd", kernel);
  CHECK(hsa_code_object_reader_create_from_file(open(path, O_RDONLY), &reader));
  CHECK(hsa_executable_create_alt(HSA_PROFILE_FULL, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, NULL, &executable));
  CHECK(hsa_executable_load_agent_code_object(executable, gpu, reader, NULL, NULL));
  CHECK(hsa_executable_freeze(executable, NULL));
  CHECK(hsa_executable_get_symbol_by_name(executable, name, &gpu, &symbol));
  CHECK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, &packet.kernel_object));
  CHECK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_GROUP_SEGMENT_SIZE,
                                       &packet.group_segment_size));
  CHECK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_PRIVATE_SEGMENT_SIZE,
                                       &packet.private_segment_size));
  return packet;
}

static void submit(hsa_queue_t *queue, hsa_kernel_dispatch_packet_t packet) {
  uint64_t index = hsa_queue_add_write_index_relaxed(queue, 1);
  hsa_kernel_dispatch_packet_t *slot = (hsa_kernel_dispatch_packet_t *)queue->base_address + index % queue->size;
  uint16_t header = HSA_PACKET_TYPE_KERNEL_DISPATCH | 1 << HSA_PACKET_HEADER_BARRIER |
                    HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE |
                    HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;
  packet.header = HSA_PACKET_TYPE_INVALID;
  *slot = packet;
  __atomic_store_n(&slot->header, header, __ATOMIC_RELEASE);
  hsa_signal_store_screlease(queue->doorbell_signal, index);
}

// The input goes to VRAM through the copy engine. The output is malloc's memory, which ROCr pins.
static void compute(hsa_agent_t gpu, const char *path, const char *kernel) {
  size_t bytes = COUNT * sizeof(int);
  int *input = allocate(cpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED, bytes, gpu);
  int *vram = allocate(gpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED, bytes, gpu);
  void **arguments = allocate(cpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT, 4096, gpu);
  int *output = calloc(1, bytes);
  hsa_kernel_dispatch_packet_t packet = load(gpu, path, kernel);
  hsa_queue_t *queue;
  CHECK(hsa_signal_create(1, 0, NULL, &packet.completion_signal));
  CHECK(hsa_queue_create(gpu, 64, HSA_QUEUE_TYPE_MULTI, NULL, NULL, UINT32_MAX, UINT32_MAX, &queue));

  for (int i = 0; i < COUNT; i++) input[i] = 7 * i;
  CHECK(hsa_amd_memory_async_copy(vram, gpu, input, cpu, bytes, 0, NULL, packet.completion_signal));
  await(packet.completion_signal);
  CHECK(hsa_amd_memory_lock(output, bytes, &gpu, 1, &arguments[0]));
  arguments[1] = vram;
  packet.kernarg_address = arguments;
  submit(queue, packet);
  await(packet.completion_signal);
  CHECK(hsa_amd_memory_unlock(output));

  for (int i = 0; i < COUNT; i++) printf("%d%c", output[i], i + 1 < COUNT ? ' ' : '\n');
  CHECK(hsa_queue_destroy(queue));
  CHECK(hsa_amd_memory_pool_free(vram));
  free(output);
}

int main(int count, char **words) {
  CHECK(hsa_init());
  CHECK(hsa_iterate_agents(note_agent, NULL));
  for (int i = 0; i < gpu_count; i++) {
    char name[64];
    uint32_t units;
    CHECK(hsa_agent_get_info(gpus[i], HSA_AGENT_INFO_NAME, name));
    CHECK(hsa_agent_get_info(gpus[i], (hsa_agent_info_t)HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT, &units));
    printf("%s with %u compute units\n", name, units);
    for (int word = 2; word < count; word++) compute(gpus[i], words[1], words[word]);
  }
  CHECK(hsa_shut_down());
}
