// Rows times a frozen block matrix. Follows lanes.h and threads.h; block_plan.py writes the plan and packs the weights.
//
// Blocks read and write their columns in place, with any stride, so no layout is ever transposed.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace equi_export {
namespace {

struct Step {
  int64_t read, read_stride, depth, write, write_stride, width, weights, class_stride, accumulate;
};

struct Plan {
  int64_t panel_bytes, input_size, output_size, classes, clear, work, num_steps;
};

// TILE_ROWS rows by one panel of two vectors: twelve sums, which fit the registers of every target.
constexpr int TILE_ROWS = 6, BATCH_ROWS = 24;

template <class T, int ROWS>
void multiply(const Step& step, const T* weights, const T* const* inputs, T* const* outputs) {
  using Tile = Lanes<T, VECTOR_BYTES / sizeof(T)>;
  using Unaligned = typename Tile::Unaligned;
  constexpr int WIDTH = Tile::WIDTH;
  for (int64_t column = 0; column < step.width; column += 2 * WIDTH) {
    typename Tile::Vector sums[ROWS][2];
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) sums[r][0] = sums[r][1] = typename Tile::Vector{};
    for (int64_t k = 0, at = step.read; k < step.depth; ++k, at += step.read_stride, weights += 2 * WIDTH) {
      const auto left = reinterpret_cast<const Unaligned*>(weights)[0];
      const auto right = reinterpret_cast<const Unaligned*>(weights)[1];
#pragma GCC unroll 6
      for (int r = 0; r < ROWS; ++r) {
        sums[r][0] += left * inputs[r][at];
        sums[r][1] += right * inputs[r][at];
      }
    }
    const int64_t count = std::min<int64_t>(2 * WIDTH, step.width - column);
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
      T* to = outputs[r] + step.write + column * step.write_stride;
      if (step.write_stride == 1 && count == 2 * WIDTH) {
        Unaligned* pair = reinterpret_cast<Unaligned*>(to);
        pair[0] = step.accumulate ? pair[0] + sums[r][0] : sums[r][0];
        pair[1] = step.accumulate ? pair[1] + sums[r][1] : sums[r][1];
        continue;
      }
      T values[2 * WIDTH];
      reinterpret_cast<Unaligned*>(values)[0] = sums[r][0];
      reinterpret_cast<Unaligned*>(values)[1] = sums[r][1];
      for (int64_t i = 0; i < count; ++i, to += step.write_stride) *to = step.accumulate ? *to + values[i] : values[i];
    }
  }
}

template <class T>
void multiply_batch(const BlockProduct& call, const int64_t* rows, int count, int64_t kind) {
  constexpr decltype(&multiply<T, 1>) by_rows[] = {multiply<T, 1>, multiply<T, 2>, multiply<T, 3>,
                                                   multiply<T, 4>, multiply<T, 5>, multiply<T, 6>};
  const Plan& plan = *reinterpret_cast<const Plan*>(call.plan);
  const T* inputs[BATCH_ROWS];
  T* outputs[BATCH_ROWS];
  for (int r = 0; r < count; ++r) {
    inputs[r] = static_cast<const T*>(call.input) + rows[r] * plan.input_size;
    outputs[r] = static_cast<T*>(call.output) + rows[r] * plan.output_size;
    if (plan.clear) std::memset(outputs[r], 0, sizeof(T) * plan.output_size);
  }
  const Step* steps = reinterpret_cast<const Step*>(&plan + 1);
  for (const Step* step = steps; step < steps + plan.num_steps; ++step) {
    const T* weights = static_cast<const T*>(call.weights) + step->weights + kind * step->class_stride;
    for (int r = 0; r < count; r += TILE_ROWS)
      by_rows[std::min(TILE_ROWS, count - r) - 1](*step, weights, inputs + r, outputs + r);
  }
}

}  // namespace

void multiply_blocks(const BlockProduct& call) {
  const Plan& plan = *reinterpret_cast<const Plan*>(call.plan);
  if (plan.panel_bytes != 2 * VECTOR_BYTES) throw std::logic_error("the weights were packed for another CPU");
  const auto kind = [&](int64_t row) { return plan.classes > 1 ? call.classes[row] : 0; };
  std::vector<int64_t> next(plan.classes + 1), order(call.rows), starts;
  for (int64_t row = 0; row < call.rows; ++row) {
    if (kind(row) < 0 || kind(row) >= plan.classes) throw std::out_of_range("a row's element is out of range");
    ++next[kind(row) + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t i = 0; i < plan.classes; ++i)
    for (int64_t start = next[i]; start < next[i + 1]; start += BATCH_ROWS) starts.push_back(start);
  for (int64_t row = 0; row < call.rows; ++row) order[next[kind(row)]++] = row;
  const int64_t batches = starts.size();
  starts.push_back(call.rows);

  for_each_chunk(call.threads, call.threads.worth(call.rows * plan.work, batches), batches, [&](int64_t i) {
    (call.element_bytes == sizeof(float) ? multiply_batch<float> : multiply_batch<double>)(
        call, &order[starts[i]], starts[i + 1] - starts[i], kind(order[starts[i]]));
  });
}

}  // namespace equi_export
