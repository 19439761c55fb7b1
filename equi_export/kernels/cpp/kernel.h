// What a generated kernel and the runtime know of each other.
#include <stdint.h>

namespace equi_export {

constexpr int64_t PER_ROW = -1, SHARED = -2;

struct Operand {
  int64_t size;
  int64_t addressing;  // PER_ROW, SHARED or the number of an index
};

// A kernel makes one visit for each of its rows. `rows[i][visit]` is where operand i has the row of that visit.
using Rows = void* const* const*;
using Run = void (*)(Rows rows, int64_t visits);

struct Kernel {
  int64_t element_bytes, num_inputs, num_outputs;
  const Operand* operands;  // inputs, then outputs
  int64_t group;            // the addressing that rows are grouped by
  int64_t work;             // multiply-adds for one row
  Run run;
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

// The same as a step of a program. Its operands are the input, the classes, the weights, the plan and the output.
template <class T>
void multiply_step(Rows rows, int64_t visits);

// A program takes a tile of atoms, and the edges that they receive, through all its steps. program.py describes these.
constexpr int64_t NO_TENSOR = -1;

struct Place {
  int64_t tensor, row_bytes, addressing, offset;
};

struct Step {
  Run run;
  int64_t on_edges, num_inputs, num_operands;
  const Place* places;
};

struct Program {
  int64_t element_bytes, work, num_steps;
  const Step* steps;
  int64_t receivers, classes;      // tensors. There may be none of classes
  Place table;                     // the widest that a convolution reads, if there is any
  int64_t atom_bytes, edge_bytes;  // of the values that exist only in a tile
};

struct Tensors {
  int64_t edges, atoms;
  void* const* data;  // contiguous; inputs, then outputs
  const int64_t* bytes;
  Threads threads;
};

// Throws, before it touches any operand, if a size or an index is bad.
void launch(const Program& program, const Tensors& tensors);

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
