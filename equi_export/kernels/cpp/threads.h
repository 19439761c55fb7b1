// Work on torch's own thread pool. Follows kernel.h.
#include <stdexcept>

namespace equi_export {

template <class Body>
static void for_each_chunk(const Threads& threads, int64_t chunks, Body body) {
  if (chunks == 1) return body(0);
  const Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t chunk = begin; chunk < end; ++chunk) (*static_cast<Body*>(context))(chunk);
  };
  if (threads.parallel_for(0, chunks, 1, task, &body)) throw std::runtime_error("torch's thread pool failed");
}

}  // namespace equi_export
