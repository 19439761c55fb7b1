// Work on torch's own thread pool. Follows kernel.h.
#include <atomic>
#include <stdexcept>

namespace equi_export {

// Threads take the chunks as they come free, so a slow core holds nobody up.
template <class Body>
static void for_each_chunk(const Threads& threads, int64_t workers, int64_t chunks, Body body) {
  std::atomic<int64_t> taken{0};
  auto work = [&] {
    for (int64_t chunk; (chunk = taken++) < chunks;) body(chunk);
  };
  if (workers == 1) return work();
  const Task task = [](int64_t, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(); };
  if (threads.parallel_for(0, workers, 1, task, &work)) throw std::runtime_error("torch's thread pool failed");
}

}  // namespace equi_export
