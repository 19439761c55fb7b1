// A convolution together with the linear layer on its messages, for a tile of receivers at a time. The messages, or
// their gradients, then stay in a core's cache and never exist for all atoms. Follows runtime.cpp and blocks.cpp.
#include <atomic>
#include <cstdlib>
#include <new>

namespace equi_export {
namespace {

struct Tiles {
  Numbers receivers, first_visits;  // in the order of the visits; the second has one more entry, for the end
  Numbers starts;                   // each tile's first receiver, and then their number
  Numbers first_tiles;              // of each chunk, and then their number
};

// A tile's receivers are of one class. It ends where one of `parts` equal shares of the visits does.
Tiles cut_into_tiles(const Numbers& groups, const Plan& plan, const int64_t* classes, int64_t workers, int64_t parts) {
  Tiles tiles;
  const int64_t visits = groups.size();
  for (int64_t visit = 0; visit < visits; ++visit) {
    if (visit && groups[visit] == groups[visit - 1]) continue;
    tiles.receivers.push_back(groups[visit]);
    tiles.first_visits.push_back(visit);
  }
  tiles.first_visits.push_back(visits);
  // A few atoms get smaller tiles, so that each thread has several.
  const int64_t count = tiles.receivers.size(), few = (count / (4 * workers * TILE_ROWS) + 1) * TILE_ROWS;
  const int64_t most = workers == 1 || parts > 1 ? BATCH_ROWS : std::min<int64_t>(few, BATCH_ROWS);
  for (int64_t i = 0, part = -1; i < count; ++i) {
    const int64_t kind = class_of(plan, classes, tiles.receivers[i]), own_part = tiles.first_visits[i] * parts / visits;
    const bool is_new_part = own_part != part;
    if (!is_new_part && i - tiles.starts.back() < most && kind == class_of(plan, classes, tiles.receivers[i - 1])) continue;
    if (is_new_part || (parts == 1 && workers > 1)) tiles.first_tiles.push_back(tiles.starts.size());
    tiles.starts.push_back(i);
    part = own_part;
  }
  tiles.first_tiles.push_back(tiles.starts.size());
  tiles.starts.push_back(count);
  return tiles;
}

template <class T>
void run_in_tiles(const Kernel& kernel, const Arguments& arguments, const Tiling& tiling) {
  const Plan& plan = plan_of(tiling.plan);
  const int64_t rows = arguments.rows, size = kernel.operands[tiling.operand].size;
  const int64_t output = tiling.operand - kernel.num_inputs;  // negative if the product comes first
  const int64_t workers = arguments.threads.worth(rows * kernel.work, rows);
  const auto visits = visits_of(kernel, arguments);
  const Numbers& order = visits->order;
  const Tiles tiles = cut_into_tiles(visits->groups, plan, tiling.classes, workers, scatters(kernel) ? workers : 1);
  Numbers cuts;
  for (int64_t tile : tiles.first_tiles) cuts.push_back(tiles.first_visits[tiles.starts[tile]]);
  if (cuts.size() == 1) cuts.push_back(0);  // with no edges, one empty chunk still has to clear the sums
  Sums<T> sums(kernel, arguments, order, cuts, output);

  T* const whole = static_cast<T*>(arguments.operands[tiling.operand]);
  const int64_t width = output < 0 ? plan.input_size : plan.output_size;
  std::vector<void*> targets(output < 0 ? 0 : rows);  // for each visit, its receiver's messages
  Numbers places(output < 0 ? rows : 0);              // for each edge, its receiver's row in the tile
  std::vector<const int64_t*> indices;
  for (int64_t i = 0; i < kernel.num_inputs + kernel.num_outputs; ++i)
    while (int64_t(indices.size()) <= kernel.operands[i].addressing) indices.push_back(arguments.indices[indices.size()]);
  if (output < 0) indices[kernel.group] = places.data();
  else {
    sums.targets[output] = targets.data();
    std::vector<bool> has_edges(arguments.operand_rows[tiling.operand]);
    for (int64_t receiver : tiles.receivers) has_edges[receiver] = true;
    for (size_t atom = 0; atom < has_edges.size(); ++atom)
      if (!has_edges[atom]) std::fill_n(whole + atom * width, width, T(0));
  }

  const int64_t room = (BATCH_ROWS * size * sizeof(T) / 64 + 1) * 64, chunks = cuts.size() - 1;
  const std::unique_ptr<char, decltype(&std::free)> memory(static_cast<char*>(std::aligned_alloc(64, workers * room)), std::free);
  if (!memory) throw std::bad_alloc();
  const auto run_tile = [&](int64_t tile, const Job& job, T* messages) {
    const int64_t first = tiles.starts[tile], count = tiles.starts[tile + 1] - first;
    T *in_tile[BATCH_ROWS], *in_whole[BATCH_ROWS];
    for (int64_t r = 0; r < count; ++r) {
      in_tile[r] = messages + r * size, in_whole[r] = whole + tiles.receivers[first + r] * width;
      for (int64_t visit = tiles.first_visits[first + r]; visit < tiles.first_visits[first + r + 1]; ++visit)
        if (output < 0) places[order[visit]] = r;
        else targets[visit] = in_tile[r];
    }
    const int64_t kind = class_of(plan, tiling.classes, tiles.receivers[first]);
    if (output < 0) multiply_rows<T>(plan, tiling.weights, kind, in_whole, in_tile, count);
    for (int64_t r = 0; r < count; ++r) {
      if (output >= 0) std::fill_n(in_tile[r], size, T(0));
      kernel.run(job, tiles.first_visits[first + r], tiles.first_visits[first + r + 1]);
    }
    if (output >= 0) multiply_rows<T>(plan, tiling.weights, kind, in_tile, in_whole, count);
  };
  std::atomic<int64_t> taken{0};
  for_each_chunk(arguments.threads, workers, workers, [&](int64_t worker) {
    T* const messages = reinterpret_cast<T*>(memory.get() + worker * room);
    std::vector<const void*> inputs(arguments.operands, arguments.operands + kernel.num_inputs);
    if (output < 0) inputs[tiling.operand] = messages;
    const Job job{inputs.data(),       indices.data(), arguments.operands + kernel.num_inputs,
                  sums.targets.data(), order.data(),   visits->groups.data()};
    for (int64_t chunk; (chunk = taken++) < chunks;) {
      sums.prepare(chunk);
      if (rows)
        for (int64_t tile = tiles.first_tiles[chunk]; tile < tiles.first_tiles[chunk + 1]; ++tile) run_tile(tile, job, messages);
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
