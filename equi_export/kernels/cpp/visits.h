// The order in which a kernel visits its rows. Follows kernel.h.
#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <vector>

namespace equi_export {
namespace {

using Numbers = std::vector<int64_t>;

struct Visits {
  Numbers order, groups;
};

// A stable counting sort.
template <class Key>
Numbers sorted_by(const Numbers& rows, int64_t bound, Key key) {
  Numbers next(bound + 1), sorted(rows.size());
  for (int64_t row : rows) ++next[key(row) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t row : rows) sorted[next[key(row)]++] = row;
  return sorted;
}

Numbers counting(int64_t count, int64_t first = 0) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

template <class Value>
std::vector<Value> gathered(const Value* values, const Numbers& rows) {
  std::vector<Value> found(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) found[i] = values[rows[i]];
  return found;
}

int64_t bound_of(const int64_t* index, int64_t rows) { return rows ? *std::max_element(index, index + rows) + 1 : 0; }

Visits with_groups(Numbers order, const int64_t* group) {
  Numbers groups = group ? gathered(group, order) : Numbers(order.size());
  return {std::move(order), std::move(groups)};
}

Visits by_group(const int64_t* group, int64_t rows) {
  if (!group || std::is_sorted(group, group + rows)) return with_groups(counting(rows), group);
  return with_groups(sorted_by(counting(rows), bound_of(group, rows), [=](int64_t row) { return group[row]; }), group);
}

// Keeps a table's rows in the cache. An atom's edges go in the order of their rows in the table, and atoms in that of
// their first rows, which puts those of one element together. Atoms move only within a window, so neighbours stay near.
Visits by_group_and_table(const int64_t* group, const int64_t* table, int64_t rows) {
  constexpr int64_t WINDOW = 512;
  const int64_t groups = bound_of(group, rows), bound = bound_of(table, rows);
  Numbers first(groups, bound), ranked = counting(groups), rank(groups);
  for (int64_t row = 0; row < rows; ++row) first[group[row]] = std::min(first[group[row]], table[row]);
  for (int64_t begin = 0; begin < groups; begin += WINDOW)
    std::stable_sort(ranked.begin() + begin, ranked.begin() + std::min(groups, begin + WINDOW),
                     [&](int64_t a, int64_t b) { return first[a] < first[b]; });
  for (int64_t i = 0; i < groups; ++i) rank[ranked[i]] = i;
  const Numbers by_table = sorted_by(counting(rows), bound, [=](int64_t row) { return table[row]; });
  return with_groups(sorted_by(by_table, groups, [&](int64_t row) { return rank[group[row]]; }), group);
}

// Every convolution of a call has the same two indices, so the last order is kept for as long as they are equal.
struct KeptVisits {
  Numbers group, table;
  Visits visits;
};
std::mutex kept_mutex;
std::shared_ptr<const KeptVisits> last_kept;

std::shared_ptr<const Visits> visits_of(const Kernel& kernel, const Arguments& arguments) {
  const int64_t rows = arguments.rows, *group = kernel.group < 0 ? nullptr : arguments.indices[kernel.group];
  if (!group || kernel.table < 0) return std::make_shared<Visits>(by_group(group, rows));
  const int64_t* table = arguments.indices[kernel.table];
  const auto equal = [=](const Numbers& kept, const int64_t* index) {
    return std::equal(kept.begin(), kept.end(), index, index + rows);
  };
  const std::lock_guard<std::mutex> lock(kept_mutex);
  if (!last_kept || !equal(last_kept->table, table) || !equal(last_kept->group, group))
    last_kept.reset(new KeptVisits{{group, group + rows}, {table, table + rows}, by_group_and_table(group, table, rows)});
  return {last_kept, &last_kept->visits};
}

}  // namespace
}  // namespace equi_export
