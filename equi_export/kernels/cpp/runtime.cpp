// What every kernel needs around its arithmetic: index checks, grouping and threads. Follows threads.h and visits.h.
//
// No sum is atomic. Rows are cut into fixed chunks, and a chunk that adds to an output
// row which an earlier chunk owns gets a private copy of it. Copies are added in chunk order, so
// a result depends on the thread count but never on timing.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace equi_export {
namespace {

// Enough to pay for a call of the kernel, and few enough for their pointers to stay in the cache.
constexpr int64_t VISITS_AT_A_TIME = 1024;

// `name` gives the words for the operand, and is called only for an error.
template <class Name>
void check_index(const int64_t* index, int64_t entries, int64_t bound, Name name) {
  int64_t signs = 0;  // a loop without a branch is vectorised
  for (int64_t i = 0; i < entries; ++i) signs |= index[i] | (uint64_t(bound) - 1 - index[i]);
  for (int64_t i = 0; signs < 0; ++i)
    if (index[i] < 0 || index[i] >= bound)
      throw std::out_of_range("the index of " + name() + " is out of range: entry " + std::to_string(i) + " is " +
                              std::to_string(index[i]) + ", and there are " + std::to_string(bound) + " rows");
}

// An output that several chunks may add to.
template <class T>
struct SummedOutput {
  T* data;
  int64_t rows, size, chunks;
  Numbers owner, copied_rows, first_copy;  // by row, by copy and by chunk
  std::unique_ptr<T[]> copies;

  // `each_row(chunk, f)` calls f with each of the kernel's rows in that chunk.
  template <class EachRow>
  SummedOutput(void* data, int64_t rows, int64_t size, const int64_t* index, int64_t chunks, EachRow each_row)
      : data(static_cast<T*>(data)), rows(rows), size(size), chunks(chunks), owner(rows, -1) {
    Numbers last_chunk(rows, -1);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      first_copy.push_back(copied_rows.size());
      if (chunks > 1)
        each_row(chunk, [&](int64_t of_kernel) {
          const int64_t row = index ? index[of_kernel] : 0;
          if (last_chunk[row] == chunk) return;
          last_chunk[row] = chunk;
          if (owner[row] < 0) owner[row] = chunk;
          else copied_rows.push_back(row);
        });
    }
    first_copy.push_back(copied_rows.size());
    copies.reset(new T[copied_rows.size() * size]);
  }

  // Returns where a chunk adds to each row. Those places are zeroed by the thread that uses them, to be in its cache.
  Pointers prepare(int64_t chunk) {
    Pointers targets(rows);
    for (int64_t row = 0; row < rows; ++row)
      if ((owner[row] < 0 ? row * chunks / rows : owner[row]) == chunk) targets[row] = data + row * size;
    for (int64_t copy = first_copy[chunk]; copy < first_copy[chunk + 1]; ++copy)
      targets[copied_rows[copy]] = copies.get() + copy * size;
    for (void* row : targets)
      if (row) std::memset(row, 0, size * sizeof(T));
    return targets;
  }

  void merge(int64_t chunk) {
    for (size_t copy = 0; copy < copied_rows.size(); ++copy) {
      if (copied_rows[copy] % chunks != chunk) continue;
      T* __restrict to = data + copied_rows[copy] * size;
      const T* __restrict from = copies.get() + copy * size;
      for (int64_t i = 0; i < size; ++i) to[i] += from[i];
    }
  }
};

// All the summed outputs of a call, by their numbers among its operands.
template <class T>
struct Sums {
  std::map<int64_t, SummedOutput<T>> outputs;

  struct Targets : std::map<int64_t, Pointers> {
    const Pointers* of(int64_t operand) const { return count(operand) ? &at(operand) : nullptr; }
  };

  Targets prepare(int64_t chunk) {
    Targets targets;
    for (auto& [operand, output] : outputs) targets[operand] = output.prepare(chunk);
    return targets;
  }

  void merge(const Threads& threads, int64_t workers, int64_t chunks) {
    int64_t copied = 0;
    for (const auto& [_, output] : outputs) copied += output.copied_rows.size() * output.size;
    // Adding a value that another core wrote takes about as long as eight multiply-adds.
    for_each_chunk(threads, threads.worth(8 * copied, workers), chunks, [&](int64_t chunk) {
      for (auto& [_, output] : outputs) output.merge(chunk);
    });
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
  const auto cut = [&](int64_t chunk) { return rows * chunk / chunks; };
  const auto index_of = [&](int64_t addressing) { return addressing < 0 ? nullptr : arguments.indices[addressing]; };
  const Order order(index_of(kernel.group), rows);
  const auto each_row = [&](int64_t chunk, auto use) { order.each(cut(chunk), cut(chunk + 1), use); };
  const int64_t operands = kernel.num_inputs + kernel.num_outputs;
  Sums<T> sums;
  for (int64_t i = kernel.num_inputs; i < operands; ++i)
    if (const auto [size, addressing] = kernel.operands[i]; addressing != PER_ROW)
      sums.outputs.try_emplace(i, arguments.operands[i], arguments.operand_rows[i], size, index_of(addressing), chunks, each_row);

  for_each_chunk(arguments.threads, workers, chunks, [&](int64_t chunk) {
    const auto targets = sums.prepare(chunk);
    RowPointers pointers;
    Numbers visited;
    for (int64_t first = cut(chunk), end = cut(chunk + 1); first < end; first += VISITS_AT_A_TIME) {
      visited.clear();
      order.append(first, std::min(first + VISITS_AT_A_TIME, end), visited);
      pointers.start(operands, visited.size());
      for (int64_t i = 0; i < operands; ++i) {
        const auto [size, addressing] = kernel.operands[i];
        pointers.add(visited, arguments.operands[i], addressing == SHARED ? 0 : size * sizeof(T), index_of(addressing), targets.of(i));
      }
      kernel.run(pointers.rows(), visited.size());
    }
  });
  sums.merge(arguments.threads, workers, chunks);
}

}  // namespace

void launch(const Kernel& kernel, const Arguments& arguments) {
  for (int64_t i = 0, inputs = kernel.num_inputs; i < inputs + kernel.num_outputs; ++i) {
    const auto name = [&] { return i < inputs ? "input " + std::to_string(i) : "output " + std::to_string(i - inputs); };
    if (const int64_t k = kernel.operands[i].addressing; k >= 0)
      check_index(arguments.indices[k], arguments.rows, arguments.operand_rows[i], name);
  }
  kernel.element_bytes == sizeof(float) ? run<float>(kernel, arguments) : run<double>(kernel, arguments);
}

}  // namespace equi_export
