// The order in which a kernel visits its rows, and where it finds them. Follows kernel.h.
#include <algorithm>
#include <numeric>
#include <vector>

namespace equi_export {
namespace {

using Numbers = std::vector<int64_t>;
using Pointers = std::vector<void*>;

// A stable counting sort of the numbers below `count`.
template <class Key>
Numbers sorted_by(int64_t count, int64_t bound, Key key) {
  Numbers next(bound + 1), sorted(count);
  for (int64_t i = 0; i < count; ++i) ++next[key(i) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t i = 0; i < count; ++i) sorted[next[key(i)]++] = i;
  return sorted;
}

Numbers counting(int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// The row of each visit. Rows that are already grouped, as those of a neighbour list are, need no array.
struct Order {
  Numbers sorted;

  Order(const int64_t* group, int64_t rows) {
    int64_t signs = 0;  // a loop without a branch is vectorised
    for (int64_t row = 1; group && row < rows; ++row) signs |= group[row] - group[row - 1];
    if (signs < 0)
      sorted = sorted_by(rows, *std::max_element(group, group + rows) + 1, [=](int64_t row) { return group[row]; });
  }

  template <class Use>
  void each(int64_t begin, int64_t end, Use use) const {
    if (sorted.empty()) for (int64_t visit = begin; visit < end; ++visit) use(visit);
    else std::for_each(sorted.begin() + begin, sorted.begin() + end, use);
  }

  void append(int64_t begin, int64_t end, Numbers& rows) const {
    rows.resize(rows.size() + end - begin);
    each(begin, end, [to = rows.end() - (end - begin)](int64_t row) mutable { *to++ = row; });
  }
};

// Collects a kernel's `Rows`, one operand after the other.
class RowPointers {
 public:
  void start(int64_t operands, int64_t visits) {
    pointers.resize(std::max<size_t>(pointers.size(), operands * visits));
    starts.clear();
  }

  // With an index, a row is looked up in that first. With `targets`, its place is looked up there.
  void add(const Numbers& rows, void* data, int64_t row_bytes, const int64_t* index, const Pointers* targets = nullptr) {
    const int64_t visits = rows.size(), *row = rows.data();
    void** __restrict to = starts.emplace_back(pointers.data() + starts.size() * visits);
    char* const first = static_cast<char*>(data);
    if (targets) for (int64_t i = 0; i < visits; ++i) to[i] = (*targets)[index ? index[row[i]] : 0];
    else if (index) for (int64_t i = 0; i < visits; ++i) to[i] = first + index[row[i]] * row_bytes;
    else for (int64_t i = 0; i < visits; ++i) to[i] = first + row[i] * row_bytes;
  }

  Rows rows() const { return starts.data(); }

 private:
  Pointers pointers;
  std::vector<void**> starts;
};

}  // namespace
}  // namespace equi_export
