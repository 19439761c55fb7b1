// What every kernel needs around its arithmetic: index checks, grouping and threads. Follows threads.h and visits.h.
//
// No sum is atomic. Rows are cut into fixed chunks, and a chunk that adds to an output
// row which an earlier chunk owns gets a private copy of it. Copies are added in chunk order, so
// a result depends on the thread count but never on timing.
#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace equi_export {
namespace {

void check_indices(const Kernel& kernel, const Arguments& arguments) {
  for (int64_t i = 0; i < kernel.num_inputs + kernel.num_outputs; ++i) {
    if (kernel.operands[i].addressing < 0) continue;
    const int64_t* index = arguments.indices[kernel.operands[i].addressing];
    const int64_t bound = arguments.operand_rows[i];
    int64_t signs = 0;  // a loop without a branch is vectorised
    for (int64_t row = 0; row < arguments.rows; ++row) signs |= index[row] | (uint64_t(bound) - 1 - index[row]);
    for (int64_t row = 0; signs < 0; ++row) {
      if (index[row] >= 0 && index[row] < bound) continue;
      const std::string operand =
          i < kernel.num_inputs ? "input " + std::to_string(i) : "output " + std::to_string(i - kernel.num_inputs);
      throw std::out_of_range("the index of " + operand + " is out of range: entry " + std::to_string(row) + " is " +
                              std::to_string(index[row]) + ", and there are " + std::to_string(bound) + " rows");
    }
  }
}

// An output that several rows add to. A chunk has the visits from its entry of `cuts` to the next.
template <class T>
struct SummedOutput {
  T* data;
  int64_t rows, size;
  const int64_t* index;
  std::vector<void*> targets;
  std::vector<int64_t> owner, copied_rows, first_copy;  // by row, by copy and by chunk
  std::unique_ptr<T[]> copies;

  SummedOutput(T* data, int64_t rows, int64_t size, const int64_t* index, const Numbers& order, const Numbers& cuts)
      : data(data), rows(rows), size(size), index(index), targets(order.size()), owner(rows, -1) {
    const int64_t chunks = cuts.size() - 1;
    std::vector<int64_t> last_chunk(rows, -1);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      first_copy.push_back(copied_rows.size());
      for (int64_t visit = cuts[chunk]; visit < cuts[chunk + 1]; ++visit) {
        const int64_t row = index ? index[order[visit]] : 0;
        if (last_chunk[row] == chunk) continue;
        last_chunk[row] = chunk;
        if (owner[row] < 0) owner[row] = chunk;
        else copied_rows.push_back(row);
      }
    }
    first_copy.push_back(copied_rows.size());
    copies.reset(new T[copied_rows.size() * size]);
  }

  // Zero this chunk's output rows on the thread that will add to them, so that they are in its cache.
  void prepare(int64_t chunk, const Numbers& order, const Numbers& cuts) {
    const int64_t chunks = cuts.size() - 1;
    std::vector<T*> target(rows);
    for (int64_t row = 0; row < rows; ++row)
      if ((owner[row] < 0 ? row * chunks / rows : owner[row]) == chunk) target[row] = data + row * size;
    for (int64_t copy = first_copy[chunk]; copy < first_copy[chunk + 1]; ++copy)
      target[copied_rows[copy]] = copies.get() + copy * size;
    for (T* row : target)
      if (row) std::fill(row, row + size, T(0));
    for (int64_t visit = cuts[chunk]; visit < cuts[chunk + 1]; ++visit)
      targets[visit] = target[index ? index[order[visit]] : 0];
  }

  void merge(int64_t chunk, int64_t chunks) {
    for (size_t copy = 0; copy < copied_rows.size(); ++copy) {
      if (copied_rows[copy] % chunks != chunk) continue;
      T* __restrict to = data + copied_rows[copy] * size;
      const T* __restrict from = copies.get() + copy * size;
      for (int64_t i = 0; i < size; ++i) to[i] += from[i];
    }
  }
};

// All the summed outputs of a call, but for the one numbered `skipped`.
template <class T>
struct Sums {
  const Numbers &order, &cuts;
  std::vector<SummedOutput<T>> outputs;
  std::vector<void* const*> targets;  // as a Job has them

  Sums(const Kernel& kernel, const Arguments& arguments, const Numbers& order, const Numbers& cuts, int64_t skipped = -1)
      : order(order), cuts(cuts), targets(kernel.num_outputs) {
    outputs.reserve(kernel.num_outputs);
    for (int64_t output = 0; output < kernel.num_outputs; ++output) {
      const int64_t i = kernel.num_inputs + output, addressing = kernel.operands[i].addressing;
      if (addressing == PER_ROW || output == skipped) continue;
      outputs.emplace_back(static_cast<T*>(arguments.operands[i]), arguments.operand_rows[i], kernel.operands[i].size,
                           addressing == SHARED ? nullptr : arguments.indices[addressing], order, cuts);
      targets[output] = outputs.back().targets.data();
    }
  }

  void prepare(int64_t chunk) {
    for (auto& output : outputs) output.prepare(chunk, order, cuts);
  }

  void merge(const Threads& threads, int64_t workers) {
    const int64_t chunks = cuts.size() - 1;
    if (outputs.empty() || chunks == 1) return;
    for_each_chunk(threads, workers, chunks, [&](int64_t chunk) { for (auto& output : outputs) output.merge(chunk, chunks); });
  }
};

// Whether rows add to an output outside their own group. Each chunk then needs its own copy of most rows of that.
bool scatters(const Kernel& kernel) {
  const Operand* outputs = kernel.operands + kernel.num_inputs;
  return std::any_of(outputs, outputs + kernel.num_outputs, [&](const Operand& output) {
    return output.addressing != PER_ROW && (output.addressing != kernel.group || kernel.group == SHARED);
  });
}

template <class T>
void run(const Kernel& kernel, const Arguments& arguments) {
  const int64_t rows = arguments.rows, workers = arguments.threads.worth(rows * kernel.work, rows);
  // Spare chunks even out the threads.
  const int64_t spare = scatters(kernel) ? 1 : std::min({rows * kernel.work >> 20, rows, 16 * workers}) / workers;
  const int64_t chunks = workers == 1 ? 1 : workers * std::max<int64_t>(spare, 1);
  Numbers cuts = counting(chunks + 1);
  for (int64_t& cut : cuts) cut = rows * cut / chunks;
  const auto visits = visits_of(kernel, arguments);
  Sums<T> sums(kernel, arguments, visits->order, cuts);
  const Job job{arguments.operands,  arguments.indices,    arguments.operands + kernel.num_inputs,
                sums.targets.data(), visits->order.data(), visits->groups.data()};
  for_each_chunk(arguments.threads, workers, chunks, [&](int64_t chunk) {
    sums.prepare(chunk);
    kernel.run(job, cuts[chunk], cuts[chunk + 1]);
  });
  sums.merge(arguments.threads, workers);
}

}  // namespace

void launch(const Kernel& kernel, const Arguments& arguments) {
  check_indices(kernel, arguments);
  kernel.element_bytes == sizeof(float) ? run<float>(kernel, arguments) : run<double>(kernel, arguments);
}

}  // namespace equi_export
