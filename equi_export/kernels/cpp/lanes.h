// Vectors over channels, as wide as the target CPU allows. Follows kernel.h.
#include <utility>

#define EQUI_INLINE inline __attribute__((always_inline))

namespace equi_export {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

constexpr int lane_count(int channels, int widest) {
  return widest <= channels ? widest : lane_count(channels, widest / 2);
}

// One tile of channels. A last, partial tile moves back to end at the last channel, and the lanes
// that it shares with its neighbour are masked. So no access ever leaves a segment.
template <class T, int CHANNELS>
struct Lanes {
  static constexpr int WIDTH = lane_count(CHANNELS, VECTOR_BYTES / sizeof(T));
  static constexpr int COUNT = (CHANNELS + WIDTH - 1) / WIDTH;  // of tiles
  typedef T Vector __attribute__((vector_size(WIDTH * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(WIDTH * sizeof(T)), aligned(sizeof(T))));

  // How many tiles a loop takes at a time, if it keeps this many vectors for each, in 20 kB of the first-level cache.
  static constexpr int that_fit(int vectors) {
    const int loops = (COUNT * vectors * sizeof(Vector) - 1) / (20 << 10) + 1;
    return (COUNT - 1) / loops + 1;
  }

  int64_t first;
  Vector fresh;  // positive in the lanes that this tile answers for

  EQUI_INLINE explicit Lanes(int64_t tile) : first(tile + WIDTH > CHANNELS ? CHANNELS - WIDTH : tile), fresh{} {
    if (CHANNELS % WIDTH)
      for (int i = 0; i < WIDTH; ++i) fresh[i] = T(first + i - tile + 1);
  }

  EQUI_INLINE Vector masked(Vector value) const {
    if constexpr (CHANNELS % WIDTH == 0) return value;
    else return fresh > 0 ? value : Vector{};
  }

  // A compiler that saw through this sum would keep an address for each segment of a row, and run out of registers.
  template <int STRIDE, class Pointer>
  EQUI_INLINE Pointer start(Pointer row) const {
    row += first * STRIDE;
    asm("" : "+r"(row));
    return row;
  }

  template <int STRIDE, int RUN = 1>
  EQUI_INLINE Vector load(const T* row, int64_t offset) const {
    if constexpr (STRIDE == 1 || (RUN == WIDTH && CHANNELS % WIDTH == 0))
      return *reinterpret_cast<const Unaligned*>(start<STRIDE>(row) + offset);
    Vector value{};
    for (int i = 0; i < WIDTH; ++i) value[i] = row[offset + (first + i) / RUN * RUN * STRIDE + (first + i) % RUN];
    return value;
  }

  template <int STRIDE>
  EQUI_INLINE void store(T* row, int64_t offset, Vector value) const {
    if constexpr (STRIDE == 1) *reinterpret_cast<Unaligned*>(start<1>(row) + offset) = value;
    else for (int i = 0; i < WIDTH; ++i) row[offset + (first + i) * STRIDE] = value[i];
  }

  template <int STRIDE>
  EQUI_INLINE void add(T* row, int64_t offset, Vector value) const {
    store<STRIDE>(row, offset, load<STRIDE>(row, offset) + masked(value));
  }
};

template <class Vector, int... LANE>
EQUI_INLINE Vector sum_neighbours(Vector first, Vector second, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, 2 * LANE...) + __builtin_shufflevector(first, second, 2 * LANE + 1 ...);
#else
  using Picks = decltype(first < second);
  return __builtin_shuffle(first, second, Picks{2 * LANE...}) + __builtin_shuffle(first, second, Picks{2 * LANE + 1 ...});
#endif
}

// Leaves the sum over the lanes of vector i in element i of `values`, counted through all its vectors.
// Two vectors are folded into one at each step, which takes a third of the instructions of summing each alone.
template <class T, int COUNT, class Vector, int LANES = sizeof(Vector) / sizeof(T)>
EQUI_INLINE void sum_each(Vector* values) {
  constexpr int WIDTH = sizeof(Vector) / sizeof(T);
  if constexpr (LANES > 1) {
#pragma GCC unroll 16
    for (int i = 0; i < COUNT; i += 2)
      values[i / 2] = sum_neighbours(values[i], values[i + 1 < COUNT ? i + 1 : i], std::make_integer_sequence<int, WIDTH>());
    sum_each<T, (COUNT + 1) / 2, Vector, LANES / 2>(values);
  }
}

// Asks for a row from start to end. A kernel would jump about in it, and wait for each line.
template <class T>
EQUI_INLINE void prefetch(const T* row, int64_t size) {
  for (int64_t column = 0; column < size; column += 64 / sizeof(T)) __builtin_prefetch(row + column, 0, 2);
}

// Asks for one of SHARES equal parts of a row of SIZE values.
template <int SIZE, int SHARES, class T>
EQUI_INLINE void prefetch_share(const T* row, int64_t share) {
  constexpr int LINE = 64 / sizeof(T), LINES = (SIZE + LINE * SHARES - 1) / (LINE * SHARES);
  if (share * LINES * LINE >= SIZE) return;
#pragma GCC unroll 16
  for (int line = 0; line < LINES; ++line) __builtin_prefetch(row + (share * LINES + line) * LINE, 0, 2);
}

// The visit that comes DISTANCE after this one, or the chunk's last.
template <int DISTANCE>
EQUI_INLINE int64_t visit_ahead(int64_t visit, int64_t end) {
  return visit + DISTANCE < end ? visit + DISTANCE : end - 1;
}

// How many visits from `first` on have the same row of an operand, up to LIMIT.
template <int LIMIT>
EQUI_INLINE int block_length(void* const* rows, int64_t first, int64_t end) {
  int count = 1;
  while (count < LIMIT && first + count < end && rows[first + count] == rows[first]) ++count;
  return count;
}

}  // namespace equi_export
