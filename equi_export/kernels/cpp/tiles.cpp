// Running a program for one tile of atoms at a time. What passes between its steps then stays in a core's cache, and
// never exists for all atoms. Follows runtime.cpp and blocks.cpp.
#include <set>

#include <unistd.h>

namespace equi_export {
namespace {

// A full tile has as many atoms as half the cache holds, within these. With fewer, fetching the weights takes too long.
constexpr int64_t FEWEST_ATOMS = 18, MOST_ATOMS = 48;
// The steps on an atom take about as long as those on this many edges.
constexpr int64_t ATOM_IN_EDGES = 20;

// The bytes of a core's second-level cache, or 0 if it is too small for sweeps to pay.
int64_t roomy_cache() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes >= 1 << 20) return bytes;
#endif
  return 0;
}

const int64_t* index_of(const Tensors& tensors, int64_t tensor) {
  return tensor < 0 ? nullptr : static_cast<const int64_t*>(tensors.data[tensor]);
}

// Calls `use` with each step and each of its operands, and with whether that is an output.
template <class Use>
void each_place(const Program& program, Use use) {
  for (const Step* step = program.steps; step < program.steps + program.num_steps; ++step)
    for (int64_t i = 0; i < step->num_operands; ++i) use(*step, step->places[i], i >= step->num_inputs);
}

void check(const Program& program, const Tensors& tensors) {
  const auto expect = [&](int64_t tensor, int64_t bytes) {
    if (tensors.bytes[tensor] != bytes) throw std::invalid_argument("tensor " + std::to_string(tensor) + " of a program has the wrong size");
  };
  std::set<std::pair<int64_t, int64_t>> bounds{{program.receivers, tensors.atoms}};
  each_place(program, [&](const Step& step, const Place& place, bool is_output) {
    const int64_t rows = step.on_edges ? tensors.edges : tensors.atoms;
    if (place.addressing >= 0) expect(place.addressing, rows * sizeof(int64_t));
    if (place.tensor == NO_TENSOR) return;
    if (place.addressing < 0) expect(place.tensor, (place.addressing == SHARED ? 1 : rows) * place.row_bytes);
    else if (is_output && place.addressing == program.receivers) expect(place.tensor, tensors.atoms * place.row_bytes);
    else bounds.emplace(place.addressing, tensors.bytes[place.tensor] / place.row_bytes);
  });
  for (const auto& [index, bound] : bounds)
    check_index(index_of(tensors, index), tensors.bytes[index] / sizeof(int64_t), bound, [] { return std::string("an operand"); });
}

// The atoms in the order of the tiles, and the edges that each receives.
struct Atoms {
  Order edges;
  Numbers first_visits;  // by atom, and then their end
  Numbers order;

  // Atoms of one element go together, since they share weights and rows of the table. A program that knows no elements
  // tells them by the first row that they read, if the table is long enough to be of several pairs of elements.
  // Atoms move only within a window, so that neighbours stay near.
  Atoms(const Program& program, const Tensors& tensors)
      : edges(index_of(tensors, program.receivers), tensors.edges), first_visits(tensors.atoms + 1), order(counting(tensors.atoms)) {
    constexpr int64_t WINDOW = 512, MOST_ROWS_OF_A_PAIR = 256;
    const int64_t *receivers = index_of(tensors, program.receivers), *classes = index_of(tensors, program.classes);
    const int64_t* table = index_of(tensors, program.table.addressing);
    const bool has_pairs = table && tensors.bytes[program.table.tensor] > MOST_ROWS_OF_A_PAIR * program.table.row_bytes;
    int64_t visits = 0, *__restrict ends = first_visits.data() + 1;
    edges.each(0, tensors.edges, [&](int64_t edge) { ends[receivers[edge]] = ++visits; });
    Numbers kinds(tensors.atoms);
    for (int64_t atom = 0; atom < tensors.atoms; ++atom) {
      first_visits[atom + 1] = std::max(first_visits[atom + 1], first_visits[atom]);
      int64_t kind = classes ? classes[atom] : INT64_MAX;
      if (!classes && has_pairs) each_edge(atom, [&](int64_t edge) { kind = std::min(kind, table[edge]); });
      kinds[atom] = kind;
    }
    for (int64_t begin = 0; begin < tensors.atoms; begin += WINDOW)
      std::stable_sort(order.begin() + begin, order.begin() + std::min(tensors.atoms, begin + WINDOW),
                       [&](int64_t a, int64_t b) { return kinds[a] < kinds[b]; });
  }

  template <class Use>
  void each_edge(int64_t atom, Use use) const {
    edges.each(first_visits[atom], first_visits[atom + 1], use);
  }
};

// A thread takes a chunk of tiles at a time. Both lists end with the number of what they point into.
struct Cuts {
  Numbers first_atoms;  // of each tile, in `Atoms::order`
  Numbers first_tiles;  // of each chunk
};

// Chunks that scatter need copies of their output, so each thread then gets one share of the work. Otherwise each tile is a chunk.
Cuts cut_into_tiles(const Program& program, const Atoms& atoms, int64_t workers, bool scatters) {
  const int64_t count = atoms.order.size(), work = atoms.first_visits[count] + ATOM_IN_EDGES * count;
  const int64_t fitting = roomy_cache() / 2 / (program.atom_bytes * TILE_ROWS + 1) * TILE_ROWS;
  int64_t most = std::clamp(fitting, FEWEST_ATOMS, MOST_ATOMS);
  Cuts cuts;
  for (int64_t i = 0, done = 0, share = -1; i < count; ++i) {
    const int64_t atom = atoms.order[i], own_work = atoms.first_visits[atom + 1] - atoms.first_visits[atom] + ATOM_IN_EDGES;
    const int64_t own_share = scatters ? (done + own_work / 2) * workers / work : 0, size = i ? i - cuts.first_atoms.back() : 0;
    done += own_work;
    if (own_share == share && size < most) continue;
    if (own_share != share || !scatters) cuts.first_tiles.push_back(cuts.first_atoms.size());
    cuts.first_atoms.push_back(i);
    share = own_share;
    // The last tiles that threads take are smaller, so that all finish together.
    if (!scatters && workers > 1) most = std::min(most, ((count - i) / (2 * workers * TILE_ROWS) + 1) * TILE_ROWS);
  }
  if (!count) cuts.first_tiles.push_back(0);  // one empty chunk still has to clear the sums
  cuts.first_tiles.push_back(cuts.first_atoms.size());
  cuts.first_atoms.push_back(count);
  return cuts;
}

// One tile at a time. Each thread keeps its own, because fresh pages would cost more than filling them.
class Tile {
 public:
  void take(const Program& program, const Tensors& tensors, const Atoms& all, int64_t begin, int64_t end) {
    atoms.assign(all.order.begin() + begin, all.order.begin() + end);
    edges.clear(), receivers.clear();
    for (size_t i = 0; i < atoms.size(); ++i) {
      all.edges.append(all.first_visits[atoms[i]], all.first_visits[atoms[i] + 1], edges);
      receivers.resize(edges.size(), i);
    }
    if (const Place& table = program.table; table.tensor != NO_TENSOR)
      follow_table(index_of(tensors, table.addressing), tensors.bytes[table.tensor] / table.row_bytes, table.row_bytes);
    own_atoms = counting(atoms.size()), own_edges = counting(edges.size());
    const size_t lines = (program.atom_bytes * atoms.size() + program.edge_bytes * edges.size()) / sizeof(Line);
    if (lines > memory.size()) memory = std::vector<Line>(lines + lines / 8);
  }

  template <class Targets>
  void run(const Program& program, const Tensors& tensors, const Step& step, const Targets& targets) {
    const Numbers& rows = step.on_edges ? edges : atoms;
    pointers.start(step.num_operands, rows.size());
    for (int64_t i = 0; i < step.num_operands; ++i) {
      const Place& place = step.places[i];
      const bool is_whole = place.tensor != NO_TENSOR, is_output = i >= step.num_inputs;
      const bool by_receiver = place.addressing == program.receivers, of_atoms = by_receiver || !step.on_edges;
      char* const data = is_whole ? static_cast<char*>(tensors.data[place.tensor]) : own_memory(program, place, of_atoms);
      if (is_output && by_receiver)
        for (int64_t row : is_whole ? atoms : own_atoms) std::memset(data + row * place.row_bytes, 0, place.row_bytes);
      if (is_whole)
        pointers.add(rows, data, place.addressing == SHARED ? 0 : place.row_bytes, index_of(tensors, place.addressing), targets.of(place.tensor));
      else
        pointers.add(by_receiver ? receivers : of_atoms ? own_atoms : own_edges, data, place.row_bytes, nullptr);
    }
    if (!rows.empty()) step.run(pointers.rows(), rows.size());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  char* own_memory(const Program& program, const Place& place, bool of_atoms) {
    char* const first = reinterpret_cast<char*>(memory.data());
    return of_atoms ? first + place.offset * atoms.size() : first + program.atom_bytes * atoms.size() + place.offset * edges.size();
  }

  // Puts each atom's edges in the order of their rows in the table. If the rows that they read overflow the cache, the
  // tile is swept several times, each time for a range of those rows. All its atoms then share each fetch of a row.
  void follow_table(const int64_t* table, int64_t rows, int64_t row_bytes) {
    constexpr int64_t FEWEST_VISITS = 8;  // of an atom in a sweep, on average
    const int64_t visits = edges.size(), count = atoms.size();
    if (!visits || rows > 8 * visits) return;  // few would be read twice
    Numbers sweep_of(rows);
    for (int64_t edge : edges) sweep_of[table[edge]] = 1;
    const int64_t used = std::accumulate(sweep_of.begin(), sweep_of.end(), int64_t(0));
    if (used * row_bytes < roomy_cache() * 2 / 3) return;  // they stay in the cache in any order
    const int64_t wanted = roomy_cache() ? 3 * used * row_bytes / roomy_cache() + 1 : 1;
    const int64_t sweeps = std::max<int64_t>(1, std::min(wanted, visits / (count * FEWEST_VISITS)));
    for (int64_t row = 0, rank = 0; row < rows; ++row)
      if (sweep_of[row]) sweep_of[row] = rank++ * sweeps / used;

    const Numbers by_row = sorted_by(visits, rows, [&](int64_t visit) { return table[edges[visit]]; });
    const auto key = [&](int64_t i) { return sweep_of[table[edges[by_row[i]]]] * count + receivers[by_row[i]]; };
    const Numbers order = sorted_by(visits, sweeps * count, key);
    for (Numbers* numbers : {&edges, &receivers}) {
      const Numbers before = *numbers;
      for (int64_t i = 0; i < visits; ++i) (*numbers)[i] = before[by_row[order[i]]];
    }
  }

  Numbers atoms, edges;                     // their rows in whole tensors
  Numbers own_atoms, own_edges, receivers;  // and in the tile's memory. The last has one for each edge
  std::vector<Line> memory;
  RowPointers pointers;
};

Tile& tile_of_this_thread() {
  thread_local Tile tile;
  return tile;
}

template <class T>
void run(const Program& program, const Tensors& tensors) {
  const int64_t workers = tensors.threads.worth((tensors.edges + ATOM_IN_EDGES * tensors.atoms) * program.work, tensors.atoms);
  std::vector<Place> scattered;
  each_place(program, [&](const Step&, const Place& place, bool is_output) {
    if (is_output && place.addressing != PER_ROW && place.addressing != program.receivers) scattered.push_back(place);
  });
  const Atoms atoms(program, tensors);
  const Cuts cuts = cut_into_tiles(program, atoms, workers, !scattered.empty());
  const int64_t chunks = cuts.first_tiles.size() - 1;
  const auto each_edge = [&](int64_t chunk, auto use) {
    const auto first = [&](int64_t chunk) { return cuts.first_atoms[cuts.first_tiles[chunk]]; };
    for (int64_t i = first(chunk); i < first(chunk + 1); ++i) atoms.each_edge(atoms.order[i], use);
  };
  Sums<T> sums;
  for (const Place& place : scattered)
    sums.outputs.try_emplace(place.tensor, tensors.data[place.tensor], tensors.bytes[place.tensor] / place.row_bytes,
                             place.row_bytes / sizeof(T), index_of(tensors, place.addressing), chunks, each_edge);

  for_each_chunk(tensors.threads, workers, chunks, [&](int64_t chunk) {
    Tile& tile = tile_of_this_thread();
    const auto targets = sums.prepare(chunk);
    for (int64_t i = cuts.first_tiles[chunk]; i < cuts.first_tiles[chunk + 1]; ++i) {
      tile.take(program, tensors, atoms, cuts.first_atoms[i], cuts.first_atoms[i + 1]);
      for (int64_t step = 0; step < program.num_steps; ++step) tile.run(program, tensors, program.steps[step], targets);
    }
  });
  sums.merge(tensors.threads, workers, chunks);
}

}  // namespace

void launch(const Program& program, const Tensors& tensors) {
  check(program, tensors);
  program.element_bytes == sizeof(float) ? run<float>(program, tensors) : run<double>(program, tensors);
}

}  // namespace equi_export
