// Each atom's sums over its partners. layout.py explains the rods. Follows kernel.h, lanes.h, threads.h and the definitions in cpp.py.
#include <algorithm>
#include <cmath>

namespace equi_export {

using Tile = Lanes<T, 64>;
using Vector = Tile::Vector;
using Integers = decltype(Vector{} < Vector{});
constexpr int WIDTH = Tile::WIDTH;

struct PairSums {
  int64_t atoms, slot_count;
  const T *positions, *bricks, *slots, *own, *other;
  const int64_t *systems, *order, *grids, *starts, *kinds;
  double* sums;
  Threads threads;
};

EQUI_INLINE Vector load(const T* from) { return *reinterpret_cast<const Tile::Unaligned*>(from); }

EQUI_INLINE Vector masked(Integers mask, Vector x) { return (Vector)((Integers)x & mask); }

EQUI_INLINE Vector sqrt(Vector x) {
  Vector root;
  for (int i = 0; i < WIDTH; ++i) root[i] = std::sqrt(x[i]);
  return root;
}

// For x up to 16, which is all that D3 needs. The C library has a vector form only on some platforms.
EQUI_INLINE Vector exp(Vector x) {
  constexpr int MANTISSA = sizeof(T) == 4 ? 23 : 52, DEGREE = sizeof(T) == 4 ? 7 : 12;
  constexpr T ROUNDER = T(3) * T(int64_t(1) << (MANTISSA - 1));  // adding it leaves an integer in the lowest bits
  x = x > -60 ? x : Vector{} - 60;
  const Vector shifted = x * T(M_LOG2E) + ROUNDER, rest = x - (shifted - ROUNDER) * T(M_LN2);
  Vector series = Vector{} + 1;
  T factorial = 1;
#pragma GCC unroll 16
  for (int n = DEGREE; n > 0; --n) series = series * rest + (factorial *= n);
  return (Vector)((Integers)(series * (1 / factorial)) + ((Integers)shifted << MANTISSA));
}

template <class Terms>
void sum_for_atom(const PairSums& call, int64_t atom) {
  const T *brick = call.bricks + 11 * call.systems[atom], *at = call.positions + 3 * atom;
  const T ax = brick[0], bx = brick[1], by = brick[2], cx = brick[3], cy = brick[4], cz = brick[5], far = brick[6];
  const T hy = brick[9], hz = brick[10], per_hx = 1 / brick[8], per_ax = 1 / ax;
  const int64_t *grid = call.grids + 4 * call.systems[atom], nx = grid[0], ny = grid[1], nz = grid[2];
  const T per_ny = T(1) / ny, limit = brick[Terms::CUTOFF], reach = limit + MARGIN;
  const int64_t count = call.slot_count;
  const T* other = call.other + call.kinds[atom] * Terms::OTHER * count;
  const T* own = call.own + atom * Terms::OWN;
  Integers lane;
  for (int i = 0; i < WIDTH; ++i) lane[i] = i;

  for (T kz = std::floor((at[2] - reach) / hz); kz * hz < at[2] + reach; ++kz) {
    const T nc = std::floor((kz + T(0.5)) / nz), y1 = at[1] - nc * cy, z = at[2] - nc * cz;
    const T gap_z = std::max({kz * hz - at[2], at[2] - (kz + 1) * hz, T(0)});
    const T across2 = std::max(reach * reach - gap_z * gap_z, T(0)), across = std::sqrt(across2);
    Vector sums[Terms::SUMS] = {};  // of one layer of rods, because a float would lose the far pairs in a longer sum
    for (T ky = std::floor((y1 - across) / hy); ky * hy < y1 + across; ++ky) {
      const T nb = std::floor((ky + T(0.5)) * per_ny), x1 = at[0] - nc * cx - nb * bx;
      const T x = x1 - std::floor(x1 * per_ax) * ax, y = y1 - nb * by;
      const T gap_y = std::max({ky * hy - y1, y1 - (ky + 1) * hy, T(0)});
      const T along = std::sqrt(std::max(across2 - gap_y * gap_y, T(0))), middle = x + far + 2 * MARGIN;
      const int64_t* rod = call.starts + grid[3] + (int64_t(kz - nc * nz) * ny + int64_t(ky - nb * ny)) * nx;
      const int64_t end = rod[std::min(int64_t((middle + along) * per_hx) + 1, nx)];
      int64_t slot = rod[std::clamp(int64_t((middle - along) * per_hx), int64_t(0), nx)];
      for (Integers left = int32_t(end - slot) - lane; slot < end; slot += ABREAST * WIDTH, left -= ABREAST * WIDTH)
        Terms::add(sums, own, call.slots + slot, other + slot, count, x, y, z, limit * limit, left);
    }
    sum_each<T, Terms::SUMS>(sums);
    for (int k = 0; k < Terms::SUMS; ++k) call.sums[atom * Terms::SUMS + k] += sums[k / WIDTH][k % WIDTH];
  }
}

// Each pair is visited from both ends, so no two threads write to one atom, and the result never depends on them.
template <class Terms>
int sum_for_all(const PairSums& call) try {
  constexpr int64_t CHUNK = 2;
  const int64_t chunks = (call.atoms + CHUNK - 1) / CHUNK;
  for_each_chunk(call.threads, std::min(call.threads.count, chunks), chunks, [&](int64_t chunk) {
    for (int64_t visit = chunk * CHUNK; visit < std::min((chunk + 1) * CHUNK, call.atoms); ++visit)
      sum_for_atom<Terms>(call, call.order[visit]);
  });
  return 0;
} catch (const std::exception&) {
  return 1;
}

}  // namespace equi_export
