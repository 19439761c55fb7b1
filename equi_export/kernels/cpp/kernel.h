// What a generated kernel and the runtime know of each other.
#include <stdint.h>

namespace equi_export {

constexpr int64_t PER_ROW = -1, SHARED = -2;

struct Operand {
  int64_t size;
  int64_t addressing;  // PER_ROW, SHARED or the number of an index
};

// Rows are visited in the order `order`, and `targets` and `groups` follow that order.
struct Job {
  const void* const* inputs;
  const int64_t* const* indices;
  void* const* outputs;
  void* const* const* targets;  // for a summed output: the row that each visit adds to
  const int64_t* order;
  const int64_t* groups;
};

struct Kernel {
  int64_t element_bytes, num_inputs, num_outputs;
  const Operand* operands;  // inputs, then outputs
  int64_t group;            // the addressing that rows are grouped by
  int64_t table;            // that of an input whose rows are large, and read for many rows; or PER_ROW
  int64_t work;             // multiply-adds for one row
  void (*run)(const Job& job, int64_t begin, int64_t end);
};

using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

struct Threads {
  int64_t count;
  ParallelFor parallel_for;

  // How many to wake. Below 2^17 multiply-adds, a thread costs more than it saves.
  int64_t worth(int64_t work, int64_t pieces) const {
    const int64_t most = count < pieces ? count : pieces;
    return most < 2 || work >> 17 < 2 ? 1 : work >> 17 < most ? work >> 17 : most;
  }
};

struct Arguments {
  int64_t rows;
  void* const* operands;  // contiguous; inputs, then outputs
  const int64_t* operand_rows;
  const int64_t* const* indices;
  Threads threads;
};

// Throws std::out_of_range, before it touches any operand, if an index is bad.
void launch(const Kernel& kernel, const Arguments& arguments);

struct BlockProduct {
  int64_t element_bytes, rows;
  const void* input;
  const int64_t* classes;
  const void* weights;
  const int64_t* plan;
  void* output;
  Threads threads;
};

void multiply_blocks(const BlockProduct& call);

// A block product that one operand of a convolution goes through: an input before it is read, or an output once it is
// summed. It is the only operand with the index that the kernel groups by. `Arguments` has the product's other side.
struct Tiling {
  int64_t operand;
  const int64_t* classes;
  const void* weights;
  const int64_t* plan;
};

void launch(const Kernel& kernel, const Arguments& arguments, const Tiling& tiling);

// A tracer takes sizes 0 and 1 for special cases, so results are padded to this many.
constexpr int64_t FEWEST_DISTINCT = 2;

struct Distinct {
  int64_t element_bytes, rows;
  const void* lengths;
  const int64_t* pairs;
  void* kept_lengths;  // this and the next have room for `rows` or FEWEST_DISTINCT, whichever is more
  int64_t* kept_pairs;
  int64_t* which;
};

// Returns how many were kept.
int64_t find_distinct(const Distinct& call);

}  // namespace equi_export
