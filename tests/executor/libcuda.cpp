// The part of the CUDA driver that Triton calls. A launch runs to its end on the calling thread.
#include <cstdlib>
#include <mutex>

#include "warp.h"

namespace {

const int SUCCESS = 0, LAUNCH_FAILED = 719;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
};

Kernel* loading;
Checker checker;
std::mutex one_launch;
thread_local std::string last_error;
thread_local std::vector<std::pair<u64, u64>> next_bounds;
void (*listener)(const char*, const Counts*);

bool is_set(const char* variable, const char* value) {
  const char* found = getenv(variable);
  return found && !strcmp(found, value);
}

// Each warp in turn runs up to the barrier, so a missing one puts a whole interval's accesses out of order.
void run_program(Launch& launch, std::vector<Warp>& warps, unsigned program) {
  if (launch.checker) checker.start_program();
  std::fill(launch.shared_memory.begin(), launch.shared_memory.end(), 0xA5);
  for (Warp& warp : warps) warp.start(program);
  while (true) {
    int barrier = warps[0].run();
    for (size_t i = 1; i < warps.size(); i++)
      if (int other = warps[i].run(); other != barrier)
        throw Fault{"a barrier that only some warps reach", launch.kernel.code[std::max(barrier, other)].line};
    if (barrier == Warp::FINISHED) return;
    if (launch.checker) checker.pass_barrier();
    launch.counts.barriers++;
  }
}

Counts run_grid(const LaunchConfig& config, const Kernel& kernel, void** parameters) {
  if (config.grid[1] * config.grid[2] != 1) throw Fault{"a grid of several dimensions, which is not implemented", 0};
  std::lock_guard<std::mutex> lock(one_launch);
  bool check = is_set("EXECUTOR_MODE", "check"), reverse = is_set("EXECUTOR_ORDER", "reverse");
  Launch launch{kernel, parameters, std::vector<char>(config.shared_bytes), check ? &checker : nullptr,
                is_set("EXECUTOR_BARRIERS", "skip"), {}};
  checker.bounds = std::move(next_bounds);
  checker.start_launch();
  unsigned programs = launch.counts.programs = config.grid[0], count = config.block[0] / 32;
  std::vector<Warp> warps;
  for (unsigned i = 0; i < count; i++) warps.emplace_back(launch, reverse ? count - 1 - i : i, programs);
  for (unsigned i = 0; i < programs; i++) run_program(launch, warps, reverse ? programs - 1 - i : i);
  return launch.counts;
}

}  // namespace

extern "C" {

// What the executor's Python calls.

void executor_load(const char* name, Instruction* code, int instructions, u64* initial_values, int registers,
                   const char** lines, int line_count) {
  loading = new Kernel{
      name, {code, code + instructions}, {initial_values, initial_values + registers}, {lines, lines + line_count}};
}

void executor_set_bounds(u64* bounds, int count) {
  next_bounds.clear();
  for (int i = 0; i < count; i++) next_bounds.push_back({bounds[2 * i], bounds[2 * i + 1]});
}

void executor_listen(void (*function)(const char*, const Counts*)) { listener = function; }

// What Triton calls. It raises RuntimeError, with the error's string, if a launch fails.

int cuLaunchKernelEx(LaunchConfig* config, Kernel* kernel, void** parameters, void**) {
  Counts counts{config->grid[0]};
  try {
    if (!is_set("EXECUTOR_MODE", "stub")) counts = run_grid(*config, *kernel, parameters);
  } catch (const Fault& fault) {
    last_error = "The kernel " + kernel->name + " has " + fault.what + " at " + kernel->lines[fault.line];
    if (fault.earlier_line >= 0) last_error += ", with " + kernel->lines[fault.earlier_line];
    return LAUNCH_FAILED;
  }
  if (listener) listener(kernel->name.c_str(), &counts);
  return SUCCESS;
}

int cuGetErrorString(int, const char** text) { return *text = last_error.c_str(), SUCCESS; }
int cuModuleLoadData(Kernel** module, void*) { return *module = loading, SUCCESS; }
int cuModuleGetFunction(Kernel** function, Kernel* module, char*) { return *function = module, SUCCESS; }
int cuPointerGetAttribute(u64* on_device, int, u64 pointer) { return *on_device = pointer, SUCCESS; }
int cuCtxGetCurrent(void** context) { return *context = &checker, SUCCESS; }

// Of the attributes, only two matter: a program's most threads (number 0), and an H100's shared memory.
int cuFuncGetAttribute(int* value, int attribute, void*) { return *value = attribute == 0 ? 1024 : 0, SUCCESS; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 232448, SUCCESS; }

int cuCtxGetDevice(int* device) { return *device = 0, SUCCESS; }
int cuStreamIsCapturing(void*, int* status) { return *status = 0, SUCCESS; }
int cuCtxGetLimit() { return SUCCESS; }
int cuCtxSetCurrent() { return SUCCESS; }
int cuCtxSetLimit() { return SUCCESS; }
int cuDeviceGet() { return SUCCESS; }
int cuDevicePrimaryCtxRetain() { return SUCCESS; }
int cuDriverGetVersion() { return SUCCESS; }
int cuFuncSetAttribute() { return SUCCESS; }
int cuFuncSetCacheConfig() { return SUCCESS; }
int cuModuleUnload() { return SUCCESS; }
}
