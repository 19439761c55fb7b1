// SPDX-License-Identifier: MIT
// Finds the pairs of atoms within a cutoff.
//
// LAMMPS's own lists leave out bonded and excluded pairs, for all styles of a hybrid alike. A many-body model that
// misses one neighbour is wrong on every atom near it, so the pair style searches the rank's atoms and ghosts itself.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace equi_export {

class NeighbourSearch {
 public:
  // Sorts these atoms into cubic bins. Returns false if a position is not finite.
  [[nodiscard]] bool bin(const double* const* x, const std::vector<int>& atoms, double distance) {
    cutoff = distance;
    Point highest = lowest = atoms.empty() ? Point{} : point(x[atoms[0]]);
    for (int i : atoms)
      for (int axis = 0; axis < 3; ++axis) {
        if (!std::isfinite(x[i][axis])) return false;
        lowest[axis] = std::min(lowest[axis], x[i][axis]), highest[axis] = std::max(highest[axis], x[i][axis]);
      }
    // Atoms that are far apart get wider bins, so that empty space costs little.
    const auto bins_along = [&](int axis) { return std::floor((highest[axis] - lowest[axis]) / width) + 1; };
    for (width = cutoff / 2; bins_along(0) * bins_along(1) * bins_along(2) > 8. * atoms.size() + 32768;) width *= 2;
    for (int axis = 0; axis < 3; ++axis) counts[axis] = bins_along(axis);

    starts.assign(size_t(counts[0]) * counts[1] * counts[2] + 1, 0);
    for (int i : atoms) ++starts[bin_of(x[i])];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    sorted.resize(atoms.size());
    for (int i : atoms) sorted[--starts[bin_of(x[i])]] = {point(x[i]), i};
    return true;
  }

  // Calls `visit(j, vector to j, its square)` for each other atom within the cutoff of atom `i`, which is at `x`.
  template <class Visit>
  void around(int i, const double* x, Visit visit) const {
    int first[3], last[3];
    for (int axis = 0; axis < 3; ++axis) first[axis] = layer(x[axis] - cutoff, axis), last[axis] = layer(x[axis] + cutoff, axis);
    for (int a = first[0]; a <= last[0]; ++a)
      for (int b = first[1]; b <= last[1]; ++b)
        for (int k = starts[bin_at(a, b, first[2])], end = starts[bin_at(a, b, last[2]) + 1]; k < end; ++k) {
          const auto& [there, j] = sorted[k];
          const Point r{there[0] - x[0], there[1] - x[1], there[2] - x[2]};
          const double square = r[0] * r[0] + r[1] * r[1] + r[2] * r[2];
          if (square < cutoff * cutoff && j != i) visit(j, r, square);
        }
  }

 private:
  using Point = std::array<double, 3>;
  double cutoff, width;
  Point lowest;
  int counts[3];
  std::vector<int> starts;  // of each bin's atoms in `sorted`
  std::vector<std::pair<Point, int>> sorted;

  static Point point(const double* x) { return {x[0], x[1], x[2]}; }
  int layer(double x, int axis) const { return std::clamp((x - lowest[axis]) / width, 0., counts[axis] - 1.); }
  size_t bin_at(size_t a, size_t b, size_t c) const { return (a * counts[1] + b) * counts[2] + c; }
  size_t bin_of(const double* x) const { return bin_at(layer(x[0], 0), layer(x[1], 1), layer(x[2], 2)); }
};

}  // namespace equi_export
