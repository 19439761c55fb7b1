// Finding the edges that share a length and a pair of elements, as i->j and j->i do. Follows kernel.h.
#include <cstring>
#include <vector>

namespace equi_export {
namespace {

template <class Bits>
int64_t number_rows(const Distinct& call) {
  const Bits* lengths = static_cast<const Bits*>(call.lengths);
  Bits* kept_lengths = static_cast<Bits*>(call.kept_lengths);
  int shift = 63;
  while ((uint64_t(1) << (64 - shift)) < uint64_t(call.rows) * 2) --shift;
  std::vector<int64_t> slots(uint64_t(1) << (64 - shift), -1);
  int64_t count = 0;
  for (int64_t row = 0; row < call.rows; ++row) {
    const uint64_t key = lengths[row] + uint64_t(call.pairs[row]) * 0x632BE59BD9B4E019;
    uint64_t slot = key * 0x9E3779B97F4A7C15 >> shift;
    while (slots[slot] >= 0 &&
           (kept_lengths[slots[slot]] != lengths[row] || call.kept_pairs[slots[slot]] != call.pairs[row]))
      slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      kept_lengths[count] = lengths[row];
      call.kept_pairs[count] = call.pairs[row];
      slots[slot] = count++;
    }
    call.which[row] = slots[slot];
  }
  return count;
}

template <class T, class Bits>
int64_t padded(const Distinct& call) {
  int64_t count = number_rows<Bits>(call);
  for (const T length = 1; count < FEWEST_DISTINCT; ++count) {
    std::memcpy(static_cast<T*>(call.kept_lengths) + count, &length, sizeof(T));
    call.kept_pairs[count] = 0;
  }
  return count;
}

}  // namespace

int64_t find_distinct(const Distinct& call) {
  return call.element_bytes == sizeof(float) ? padded<float, uint32_t>(call) : padded<double, uint64_t>(call);
}

}  // namespace equi_export
