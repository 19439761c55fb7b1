// A convolution together with the linear layer on its messages, for a tile of receivers at a time. The messages, or
// their gradients, then stay in a core's cache and never exist for all atoms. Follows runtime.cpp and blocks.cpp.
#include <atomic>

#include <unistd.h>

namespace equi_export {
namespace {

constexpr int64_t MOST_RECEIVERS = 48;

// The bytes of a core's second-level cache, or 0 if it is too small for sweeps to pay.
int64_t roomy_cache() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes >= 1 << 20) return bytes;
#endif
  return 0;
}

struct Tiles {
  Numbers receivers, first_visits;  // in the order of the visits; the second has one more entry, for the end
  Numbers starts;                   // each tile's first receiver, and then their number
  Numbers first_tiles;              // of each chunk, and then their number
};

// A tile's receivers are of one class. It ends where one of `parts` equal shares of the visits does.
Tiles cut_into_tiles(const Numbers& groups, const Plan& plan, const int64_t* classes, int64_t most, int64_t workers, int64_t parts) {
  Tiles tiles;
  const int64_t visits = groups.size();
  for (int64_t visit = 0; visit < visits; ++visit) {
    if (visit && groups[visit] == groups[visit - 1]) continue;
    tiles.receivers.push_back(groups[visit]);
    tiles.first_visits.push_back(visit);
  }
  tiles.first_visits.push_back(visits);
  const int64_t count = tiles.receivers.size();
  for (int64_t i = 0, part = -1; i < count; ++i) {
    const int64_t kind = class_of(plan, classes, tiles.receivers[i]), own_part = tiles.first_visits[i] * parts / visits;
    const bool is_new_part = own_part != part;
    if (!is_new_part && i - tiles.starts.back() < most && kind == class_of(plan, classes, tiles.receivers[i - 1])) continue;
    if (is_new_part || (parts == 1 && workers > 1)) tiles.first_tiles.push_back(tiles.starts.size());
    tiles.starts.push_back(i);
    part = own_part;
    // The last tiles that threads take are smaller, so that all finish together.
    if (parts == 1 && workers > 1) most = std::min(most, ((count - i) / (2 * workers * TILE_ROWS) + 1) * TILE_ROWS);
  }
  tiles.first_tiles.push_back(tiles.starts.size());
  tiles.starts.push_back(count);
  return tiles;
}

// A tile's visits, from `begin` to `end`. If the rows that they read of the kernel's table overflow the cache, the tile is
// swept several times, each time for a range of those rows. All its receivers then share each fetch of a row.
Numbers swept(const Kernel& kernel, const Arguments& arguments, const Numbers& order, int64_t begin, int64_t end, int64_t receivers) {
  constexpr int64_t FEWEST_VISITS = 5;  // of a receiver in a sweep, on average
  Numbers visits = counting(end - begin, begin);
  if (kernel.table < 0 || !roomy_cache()) return visits;
  const Operand& table = *std::find_if(kernel.operands, kernel.operands + kernel.num_inputs,
                                       [&](const Operand& input) { return input.addressing == kernel.table; });
  const int64_t rows = arguments.operand_rows[&table - kernel.operands];
  if (rows > 4 * (end - begin)) return visits;  // few would be read twice
  const auto row = [&](int64_t visit) { return arguments.indices[kernel.table][order[visit]]; };
  Numbers rank(rows + 1);
  for (int64_t visit : visits) rank[row(visit) + 1] = 1;
  std::partial_sum(rank.begin(), rank.end(), rank.begin());
  const int64_t wanted = 3 * rank[rows] * table.size * kernel.element_bytes / roomy_cache() + 1;
  const int64_t sweeps = std::min(wanted, (end - begin) / (receivers * FEWEST_VISITS));
  if (sweeps < 2) return visits;
  return sorted_by(visits, sweeps, [&](int64_t visit) { return rank[row(visit)] * sweeps / rank[rows]; });
}

template <class T>
void run_in_tiles(const Kernel& kernel, const Arguments& arguments, const Tiling& tiling) {
  const Plan& plan = plan_of(tiling.plan);
  const int64_t rows = arguments.rows, size = kernel.operands[tiling.operand].size;
  const int64_t output = tiling.operand - kernel.num_inputs;  // negative if the product comes first
  const int64_t workers = arguments.threads.worth(rows * kernel.work, rows);
  const auto visits = visits_of(kernel, arguments);
  const Numbers& order = visits->order;
  const int64_t fitting = roomy_cache() * 2 / 3 / (size * sizeof(T) * BATCH_ROWS + 1) * BATCH_ROWS;
  const int64_t most = std::clamp<int64_t>(fitting, BATCH_ROWS, MOST_RECEIVERS);
  const Tiles tiles = cut_into_tiles(visits->groups, plan, tiling.classes, most, workers, scatters(kernel) ? workers : 1);
  Numbers cuts;
  for (int64_t tile : tiles.first_tiles) cuts.push_back(tiles.first_visits[tiles.starts[tile]]);
  if (cuts.size() == 1) cuts.push_back(0);  // with no edges, one empty chunk still has to clear the sums
  Sums<T> sums(kernel, arguments, order, cuts, output);

  T* const whole = static_cast<T*>(arguments.operands[tiling.operand]);
  const int64_t width = output < 0 ? plan.input_size : plan.output_size;
  Numbers place(arguments.operand_rows[tiling.operand], -1);  // for each receiver, its row in its tile
  Numbers places(output < 0 ? rows : 0);                      // the same for each edge
  for (size_t tile = 0; tile + 1 < tiles.starts.size(); ++tile)
    for (int64_t i = tiles.starts[tile]; i < tiles.starts[tile + 1]; ++i) place[tiles.receivers[i]] = i - tiles.starts[tile];
  for (size_t atom = 0; output >= 0 && atom < place.size(); ++atom)
    if (place[atom] < 0) std::fill_n(whole + atom * width, width, T(0));
  std::vector<const int64_t*> indices;
  for (int64_t i = 0; i < kernel.num_inputs + kernel.num_outputs; ++i)
    while (int64_t(indices.size()) <= kernel.operands[i].addressing) indices.push_back(arguments.indices[indices.size()]);
  if (output < 0) indices[kernel.group] = places.data();

  const auto run_tile = [&](int64_t tile, T* messages) {
    const int64_t first = tiles.starts[tile], count = tiles.starts[tile + 1] - first;
    const Numbers own = swept(kernel, arguments, order, tiles.first_visits[first], tiles.first_visits[first + count], count);
    const Numbers edges = gathered(order.data(), own), groups = gathered(visits->groups.data(), own);
    std::vector<std::vector<void*>> own_targets(kernel.num_outputs);
    std::vector<void* const*> targets;
    for (int64_t i = 0; i < kernel.num_outputs; ++i) {
      if (sums.targets[i]) own_targets[i] = gathered(sums.targets[i], own);
      if (i == output) {
        own_targets[i].resize(own.size());
        for (size_t visit = 0; visit < own.size(); ++visit) own_targets[i][visit] = messages + place[groups[visit]] * size;
      }
      targets.push_back(own_targets[i].data());
    }
    std::vector<const void*> inputs(arguments.operands, arguments.operands + kernel.num_inputs);
    T *in_tile[MOST_RECEIVERS], *in_whole[MOST_RECEIVERS];
    for (int64_t r = 0; r < count; ++r) in_tile[r] = messages + r * size, in_whole[r] = whole + tiles.receivers[first + r] * width;
    const int64_t kind = class_of(plan, tiling.classes, tiles.receivers[first]);
    if (output < 0) {
      inputs[tiling.operand] = messages;
      for (size_t visit = 0; visit < own.size(); ++visit) places[edges[visit]] = place[groups[visit]];
      multiply_rows<T>(plan, tiling.weights, kind, in_whole, in_tile, count);
    } else {
      std::fill_n(messages, count * size, T(0));
    }
    const Job job{inputs.data(), indices.data(), arguments.operands + kernel.num_inputs, targets.data(), edges.data(), groups.data()};
    kernel.run(job, 0, own.size());
    if (output >= 0) multiply_rows<T>(plan, tiling.weights, kind, in_tile, in_whole, count);
  };

  const int64_t room = (std::min<int64_t>(most, tiles.receivers.size()) * size * sizeof(T) / 64 + 1) * 64, chunks = cuts.size() - 1;
  // Aligned by hand: glibc often cannot reuse the blocks of aligned_alloc, and the heap then grows from call to call.
  const std::unique_ptr<char[]> memory(new char[workers * room + 64]);
  char* const aligned = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64;
  std::atomic<int64_t> taken{0};
  for_each_chunk(arguments.threads, workers, workers, [&](int64_t worker) {
    for (int64_t chunk; (chunk = taken++) < chunks;) {
      sums.prepare(chunk);
      if (rows)
        for (int64_t tile = tiles.first_tiles[chunk]; tile < tiles.first_tiles[chunk + 1]; ++tile)
          run_tile(tile, reinterpret_cast<T*>(aligned + worker * room));
    }
  });
  sums.merge(arguments.threads, workers);
}

}  // namespace

void launch(const Kernel& kernel, const Arguments& arguments, const Tiling& tiling) {
  check_indices(kernel, arguments);
  (kernel.element_bytes == sizeof(float) ? run_in_tiles<float> : run_in_tiles<double>)(kernel, arguments, tiling);
}

}  // namespace equi_export
