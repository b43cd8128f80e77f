#include "cli/resources.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <string_view>

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

// The folders of the process's cgroup and of its ancestors, in v2 and in v1's hierarchy for
// `controller`. In a container the lower ones may not exist, its own group being mounted as the
// top.
std::vector<fs::path> CgroupFolders(const fs::path& root, std::string_view controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      const std::string list = fmt::format(",{},", controllers);
      if (list.find(fmt::format(",{},", controller)) == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

// The number at `index` in a file. A missing file, and "max", give 0.
int64_t ReadNumber(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file ? number : 0;
}

}  // namespace

int64_t UsableMemoryBytes(const fs::path& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const int64_t limit = ReadNumber(folder / name); limit > 0)
        bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

std::vector<int> AllowedCpus() {
  std::vector<int> cpus;
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

int32_t UsableCores(std::span<const int> cpus, const fs::path& root) {
  std::set<std::string> physical;
  for (const int cpu : cpus) {
    std::string siblings = std::to_string(cpu);  // Where the topology is hidden.
    std::ifstream(root /
                  fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        siblings;
    physical.insert(siblings);
  }
  // Rounding up would get steps throttled, which stops all threads until the next period.
  int64_t cores = std::ssize(physical);
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  };
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    limit(ReadNumber(folder / "cpu.max"), ReadNumber(folder / "cpu.max", 1));
    limit(ReadNumber(folder / "cpu.cfs_quota_us"), ReadNumber(folder / "cpu.cfs_period_us"));
  }
  return std::max<int64_t>(cores, 1);
}

int64_t DefaultKvCacheBytes(int64_t memory_bytes, int64_t weight_bytes) {
  constexpr int64_t kMiB = 1 << 20;
  constexpr int64_t kProgramBytes = 256 * kMiB;
  const int64_t half_mib = (memory_bytes - weight_bytes - kProgramBytes) / 2 / kMiB;
  return std::clamp<int64_t>(half_mib, 16, 4096) * kMiB;
}

void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 16384));
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace kvkeep
