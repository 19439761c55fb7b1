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

struct Block {
  int64_t read, read_stride, depth, write, write_stride, width, weights, class_stride, accumulate;
};

struct Plan {
  int64_t panel_bytes, input_size, output_size, classes, clear, work, num_blocks;
};

// TILE_ROWS rows by one panel of two vectors are twelve sums, which fit the registers of every target.
// With 32 registers, two panels at a time need fewer loads for each product.
constexpr int TILE_ROWS = 6, MOST_PANELS = VECTOR_BYTES == 64 ? 2 : 1, BATCH_ROWS = 24 / MOST_PANELS;

template <class T, int ROWS, int PANELS>
EQUI_INLINE void multiply_panels(const Block& block, int64_t column, const T* weights, const T* const* inputs,
                                 T* const* outputs) {
  using Tile = Lanes<T, VECTOR_BYTES / sizeof(T)>;
  using Unaligned = typename Tile::Unaligned;
  constexpr int WIDTH = Tile::WIDTH, VECTORS = 2 * PANELS;
  typename Tile::Vector sums[ROWS][VECTORS], factors[VECTORS];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * VECTORS; ++i) sums[i / VECTORS][i % VECTORS] = typename Tile::Vector{};
  weights += column * block.depth;
  for (int64_t k = 0, at = block.read; k < block.depth; ++k, at += block.read_stride, weights += 2 * WIDTH) {
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) factors[v] = reinterpret_cast<const Unaligned*>(weights)[v / 2 * 2 * block.depth + v % 2];
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; ++i) sums[i / VECTORS][i % VECTORS] += factors[i % VECTORS] * inputs[i / VECTORS][at];
  }
  const int64_t count = std::min<int64_t>(VECTORS * WIDTH, block.width - column);
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r) {
    T* to = outputs[r] + block.write + column * block.write_stride;
    T values[VECTORS * WIDTH];
    const bool whole = block.write_stride == 1 && count == VECTORS * WIDTH;
    Unaligned* vectors = reinterpret_cast<Unaligned*>(whole ? to : values);
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) vectors[v] = whole && block.accumulate ? vectors[v] + sums[r][v] : sums[r][v];
    for (int64_t i = 0; !whole && i < count; ++i, to += block.write_stride) *to = block.accumulate ? *to + values[i] : values[i];
  }
}

template <class T, int ROWS>
void multiply(const Block& block, const T* weights, const T* const* inputs, T* const* outputs) {
  constexpr int PANEL = 2 * VECTOR_BYTES / sizeof(T);
  int64_t column = 0;
  for (; MOST_PANELS > 1 && column + MOST_PANELS * PANEL <= block.width; column += MOST_PANELS * PANEL)
    multiply_panels<T, ROWS, MOST_PANELS>(block, column, weights, inputs, outputs);
  for (; column < block.width; column += PANEL) multiply_panels<T, ROWS, 1>(block, column, weights, inputs, outputs);
}

const Plan& plan_of(const int64_t* numbers) {
  const Plan& plan = *reinterpret_cast<const Plan*>(numbers);
  if (plan.panel_bytes != 2 * VECTOR_BYTES) throw std::logic_error("the weights were packed for another CPU");
  return plan;
}

int64_t class_of(const Plan& plan, const int64_t* classes, int64_t row) {
  const int64_t kind = plan.classes > 1 ? classes[row] : 0;
  if (kind < 0 || kind >= plan.classes) throw std::out_of_range("a row's element is out of range");
  return kind;
}

// For rows that are all of the class `kind`.
template <class T>
void multiply_rows(const Plan& plan, const void* packed, int64_t kind, const T* const* inputs, T* const* outputs, int count) {
  constexpr decltype(&multiply<T, 1>) by_rows[] = {multiply<T, 1>, multiply<T, 2>, multiply<T, 3>,
                                                   multiply<T, 4>, multiply<T, 5>, multiply<T, 6>};
  for (int r = 0; plan.clear && r < count; ++r) std::memset(outputs[r], 0, sizeof(T) * plan.output_size);
  const Block* blocks = reinterpret_cast<const Block*>(&plan + 1);
  for (const Block* block = blocks; block < blocks + plan.num_blocks; ++block) {
    const T* weights = static_cast<const T*>(packed) + block->weights + kind * block->class_stride;
    for (int r = 0; r < count; r += TILE_ROWS)
      by_rows[std::min(TILE_ROWS, count - r) - 1](*block, weights, inputs + r, outputs + r);
  }
}

template <class T>
void multiply_batch(const BlockProduct& call, const int64_t* rows, int count, int64_t kind) {
  const Plan& plan = plan_of(call.plan);
  const T* inputs[BATCH_ROWS];
  T* outputs[BATCH_ROWS];
  for (int r = 0; r < count; ++r) {
    inputs[r] = static_cast<const T*>(call.input) + rows[r] * plan.input_size;
    outputs[r] = static_cast<T*>(call.output) + rows[r] * plan.output_size;
  }
  multiply_rows<T>(plan, call.weights, kind, inputs, outputs, count);
}

}  // namespace

template <class T>
void multiply_step(Rows rows, int64_t visits) {
  const Plan& plan = plan_of(static_cast<const int64_t*>(rows[3][0]));
  const auto kind = [&](int64_t visit) { return class_of(plan, static_cast<const int64_t*>(rows[1][visit]), 0); };
  for (int64_t first = 0, end = 0; first < visits; first = end) {
    while (end < visits && kind(end) == kind(first)) ++end;
    multiply_rows<T>(plan, rows[2][0], kind(first), reinterpret_cast<T* const*>(rows[0]) + first,
                     reinterpret_cast<T* const*>(rows[4]) + first, end - first);
  }
}
template void multiply_step<float>(Rows, int64_t);
template void multiply_step<double>(Rows, int64_t);

void multiply_blocks(const BlockProduct& call) {
  const Plan& plan = plan_of(call.plan);
  const auto kind = [&](int64_t row) { return class_of(plan, call.classes, row); };
  std::vector<int64_t> next(plan.classes + 1), order(call.rows), starts;
  for (int64_t row = 0; row < call.rows; ++row) ++next[kind(row) + 1];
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
