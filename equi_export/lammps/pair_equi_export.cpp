// SPDX-License-Identifier: MIT
// Copyright (c) the equi_export developers. This file is under the MIT licence, and not the project's Apache-2.0,
// because it is compiled with LAMMPS's headers, which are under GPL-2.
//
// `pair_style equi_export`. Each rank computes its own atoms' energies, and gets their neighbours' features in one of two ways.
// A package with exchanges asks the other ranks for them between layers. Any other package computes them itself, from a
// shell of ghost atoms that is layers x cutoff deep.
#include "aoti/host.h"
#include "lammps/compatibility.h"
#include "lammps/neighbours.h"
#include "lammps/package.h"
#include "lammps/placement.h"
#include "lammps/script.h"

#include "memory.h"
#include "pair.h"

#include <dlfcn.h>

using namespace LAMMPS_NS;
using equi_export::NO_ELEMENT, equi_export::SYMBOLS;

namespace {

// The order of a virial's components in LAMMPS. A symmetric one has only the first six.
constexpr int AXES[9][2] = {{0, 0}, {1, 1}, {2, 2}, {0, 1}, {0, 2}, {1, 2}, {1, 0}, {2, 0}, {2, 1}};

thread_local const equi_export::Host* active_host;

class PairEquiExport : public Pair {
 public:
  explicit PairEquiExport(LAMMPS* lmp) : Pair(lmp) {
    one_coeff = manybody_flag = no_virial_fdotr_compute = 1;
    single_enable = restartinfo = 0;
    centroidstressflag = CENTROID_AVAIL;
  }

  ~PairEquiExport() override {
    memory->destroy(setflag);
    memory->destroy(cutsq);
  }

  // The names of the model's extra inputs, each with its numbers: `total_charge 1 total_spin 2`.
  void settings(int count, char** words) override {
    inputs.clear();
    std::vector<double>* values = nullptr;
    for (int i = 0; i < count; ++i) {
      if (utils::is_double(words[i]) && values) values->push_back(utils::numeric(FLERR, words[i], false, lmp));
      else if (utils::is_double(words[i]) || inputs.count(words[i]))
        error->all(FLERR, "pair_style equi_export takes the names of the model's inputs, each once and before its numbers");
      else values = &inputs[words[i]];
    }
  }

  void coeff(int count, char** words) override {
    const int types = atom->ntypes;
    if (count != 3 + types)
      error->all(FLERR, "pair_style equi_export needs `pair_coeff * * MODEL.pt2` and an element for each of {} atom types", types);
    load(words[2]);
    if (!allocated) {
      memory->create(setflag, types + 1, types + 1, "pair:setflag");
      memory->create(cutsq, types + 1, types + 1, "pair:cutsq");
      allocated = 1;
    }
    number_of_type.assign(1, NO_ELEMENT);
    for (int type = 1; type <= types; ++type) number_of_type.push_back(atomic_number(words[2 + type], words[2]));
    for (int i = 1; i <= types; ++i)
      for (int j = i; j <= types; ++j) setflag[i][j] = number_of_type[i] != NO_ELEMENT && number_of_type[j] != NO_ELEMENT;
  }

  void init_style() override {
    if (!package) error->all(FLERR, "pair_style equi_export needs a pair_coeff command");
    try {
      package->set(inputs);
      if (flux_model) flux_model->set(inputs);
    } catch (const std::runtime_error& cause) {
      error->all(FLERR, "pair_style equi_export: the package {}", cause.what());
    }
    is_checked = false;
    given_pairs.clear();
    if (!package->has_exchanges) script.request_shell(package->layers * package->cutoff);
    // LAMMPS sizes its buffers by the top style, and `hybrid` asked this one before it had a package.
    comm_forward = comm_reverse = std::max(1, doubles_for(package->widest_exchange));  // a shell exchanges one number
    force->pair->comm_forward = std::max(force->pair->comm_forward, comm_forward);
    force->pair->comm_reverse = std::max(force->pair->comm_reverse, comm_reverse);
  }

  double init_one(int i, int j) override {
    given_pairs.emplace(i, j);
    return package->cutoff;
  }

  // LAMMPS would only warn, and the compute would report zeros.
  void add_tally_callback(Compute*) override {
    error->all(FLERR, Error::NOLASTLINE, "pair_style equi_export cannot serve a tally compute: a many-body energy has no term for one pair");
  }

  void compute(int eflag, int vflag) override {
    if (!is_checked) script.check(package->has_flux), check_given_pairs();
    is_checked = true;
    script.rebuild_in_time();
    if (!package->has_exchanges) script.check_shell(package->layers * package->cutoff);
    ev_init(eflag, vflag);
    // LAMMPS lets centroid/stress/atom read any step that tallied stress/atom, and it must not find an earlier step's numbers.
    if (vflag_atom && !cvflag_atom && cvatom) std::fill_n(cvatom[0], 9 * size_t(maxcvatom), NAN);
    collect_graph();
    if (!package->has_exchanges && numbers.empty()) return;  // no other rank waits for this one
    const equi_export::Host host{[](void* self, void* rows, int64_t columns, int64_t element_bytes, bool reverse) {
                      static_cast<PairEquiExport*>(self)->exchange(rows, columns, element_bytes, reverse);
                    },
                    this};
    equi_export::Package::Result result;
    active_host = package->has_exchanges ? &host : nullptr;
    try {
      result = (cvflag_atom ? *flux_model : *package)(numbers, ends, vectors, owned);
    } catch (const std::exception& failure) {
      active_host = nullptr;
      error->one(FLERR, "pair_style equi_export: the package failed, for the cause printed above: {}", failure.what());
    }
    active_host = nullptr;
    tally(result.energies.data_ptr<double>(), result.edge_gradients.data_ptr<double>());
    if (cvflag_atom) tally_centroids(result.centroid_virials.data_ptr<double>());
  }

  // Rows travel as bytes in LAMMPS's buffers of doubles, so float32 takes half the room.
  int pack_forward_comm(int count, int* atoms, double* buffer, int, int*) override {
    for (int i = 0; i < count; ++i) std::memcpy(buffer + int64_t(i) * row_doubles, row(atoms[i]), row_bytes);
    return count * row_doubles;
  }

  void unpack_forward_comm(int count, int first, double* buffer) override {
    for (int i = 0; i < count; ++i) std::memcpy(row(first + i), buffer + int64_t(i) * row_doubles, row_bytes);
  }

  int pack_reverse_comm(int count, int first, double* buffer) override {
    for (int i = 0; i < count; ++i) std::memcpy(buffer + int64_t(i) * row_doubles, row(first + i), row_bytes);
    return count * row_doubles;
  }

  void unpack_reverse_comm(int count, int* atoms, double* buffer) override {
    for (int i = 0; i < count; ++i)
      (rows_are_float64 ? add_row<double> : add_row<float>)(row(atoms[i]), buffer + int64_t(i) * row_doubles, row_bytes);
  }

 private:
  std::unique_ptr<equi_export::Package> package, flux_model;  // the second runs only on steps that ask for centroid stresses
  equi_export::ExtraInputs inputs;
  std::vector<int64_t> number_of_type;
  // The package's inputs, and LAMMPS's indices of the two atoms of each edge.
  std::vector<int64_t> numbers, ends;
  std::vector<double> vectors;
  std::vector<uint8_t> owned;
  std::vector<std::pair<int, int>> edges;
  std::vector<int> atom_of_node;
  equi_export::NeighbourSearch search;
  const equi_export::Script script{lmp, number_of_type};
  std::set<std::pair<int, int>> given_pairs;  // of types, which LAMMPS has given this style for the run
  bool is_checked = false;
  // Of the exchange that is under way.
  char* rows = nullptr;
  int row_bytes = 0, row_doubles = 0;
  bool rows_are_float64 = false;

  static int doubles_for(int64_t bytes) { return (bytes + sizeof(double) - 1) / sizeof(double); }
  char* row(int64_t atom) const { return rows + atom * row_bytes; }

  template <class T>
  static void add_row(char* to, const void* from, int bytes) {
    T* __restrict sums = reinterpret_cast<T*>(to);
    for (size_t i = 0; i < bytes / sizeof(T); ++i) sums[i] += static_cast<const T*>(from)[i];
  }

  void exchange(void* data, int64_t columns, int64_t element_bytes, bool reverse) {
    rows = static_cast<char*>(data);
    row_bytes = columns * element_bytes, row_doubles = doubles_for(row_bytes), rows_are_float64 = element_bytes == 8;
    if (row_doubles > comm_forward) throw std::logic_error("an exchange is wider than the manifest says");
    reverse ? comm->reverse_comm(this, row_doubles) : comm->forward_comm(this, row_doubles);
  }

  void load(const std::string& path) {
    at::set_num_threads(threads());
    std::unique_ptr<equi_export::Package> next, next_flux;
    on_every_rank(path, [&] {
      next = std::make_unique<equi_export::Package>(path, equi_export::MAIN_MODEL);
      if (next->has_flux) next_flux = std::make_unique<equi_export::Package>(path, equi_export::FLUX_MODEL);
    });
    const int place = next->needs_gpu ? equi_export::rank_on_node(lmp) : 0;
    on_every_rank(path, [&] {
      next->load(place);
      if (next_flux) next_flux->load(place);
    });
    package = std::move(next), flux_model = std::move(next_flux);
  }

  // torch and LAMMPS's /omp styles share OpenMP's number of threads, and a style that gets fewer than it expects skips
  // atoms. So `package omp` sets the number for both.
  int threads() const {
    if (modify->get_fix_by_id("package_omp")) return comm->nthreads;
    const char* variable = std::getenv("OMP_NUM_THREADS");
    return std::max(1, variable ? std::atoi(variable) : 1);
  }

  void on_every_rank(const std::string& path, auto step) {
    std::string failure;
    try {
      step();
    } catch (const std::exception& cause) {
      failure = "pair_style equi_export: " + path + " " + cause.what();
    }
    // In a mixed cluster only some ranks may fail, and the others must not be left waiting for them.
    int failed = !failure.empty(), failures;
    MPI_Allreduce(&failed, &failures, 1, MPI_INT, MPI_SUM, world);
    if (failures == comm->nprocs) error->all(FLERR, failure);
    if (failed) error->one(FLERR, failure);
  }

  // `symbol` may be in either case, or be the atomic number itself.
  int64_t atomic_number(const std::string& symbol, const char* path) {
    if (symbol == "NULL") return NO_ELEMENT;
    const int64_t number = utils::is_integer(symbol) ? std::atoll(symbol.c_str())
                                                     : std::ranges::find(SYMBOLS, utils::lowercase(symbol), utils::lowercase) - SYMBOLS.begin();
    if (package->elements.count(number)) return number;
    std::string known;
    for (int64_t element : package->elements) known += " " + SYMBOLS.at(element);
    error->all(FLERR, "pair_style equi_export: {} has no element {}. It has{}", path, symbol, known);
  }

  // Under `hybrid`, a later pair_coeff takes its pairs of types away from this style.
  void check_given_pairs() const {
    for (int i = 1; i <= atom->ntypes; ++i)
      for (int j = i; j <= atom->ntypes; ++j)
        if (setflag[i][j] && !given_pairs.count({i, j}))
          error->all(FLERR, Error::NOLASTLINE,
                     "pair_style equi_export needs all pairs of its types, and a later pair_coeff took {} {} away. Use "
                     "hybrid/overlay to add to the model, or the element NULL to leave a whole type to another style", i, j);
  }

  // A number for each atom and ghost, which the periodic images of one atom share. A script need not have atom IDs.
  std::vector<int64_t> identities() {
    std::vector<int64_t> found(atom->nlocal + atom->nghost);
    std::iota(found.begin(), found.begin() + atom->nlocal, int64_t(comm->me) << 32);
    exchange(found.data(), 1, sizeof(int64_t), false);
    return found;
  }

  // The graph starts with the edges of the rank's own atoms. With exchanges that is all, and its nodes are LAMMPS's atoms
  // and ghosts. In a shell, each further layer adds the edges of the ghosts that the last one reached. Periodic images
  // have the same features, so the first one reached stands for them all, and a single rank computes no ghost.
  void collect_graph() {
    const int local = atom->nlocal, all = local + atom->nghost, deleted = script.deleted_groups();
    const auto is_seen = [&](int i) { return number_of_type[atom->type[i]] != NO_ELEMENT && !(atom->mask[i] & deleted); };
    std::vector<int> seen;
    atom_of_node.resize(package->has_exchanges ? all : local);
    for (int i = 0; i < all; ++i)
      if (is_seen(i)) seen.push_back(i);
    if (!search.bin(atom->x, seen, package->cutoff)) error->one(FLERR, "pair_style equi_export: some positions are not finite");
    std::iota(atom_of_node.begin(), atom_of_node.end(), 0);

    const std::vector<int64_t> identity = package->has_exchanges ? std::vector<int64_t>() : identities();
    std::unordered_map<int64_t, int> node_of_identity;
    const auto node_of = [&](int j) -> int {
      if (package->has_exchanges) return j;
      if (identity[j] >> 32 == comm->me) return uint32_t(identity[j]);  // one of the rank's own atoms, or its image
      const auto [entry, is_new] = node_of_identity.try_emplace(identity[j], atom_of_node.size());
      if (is_new) atom_of_node.push_back(j);
      return entry->second;
    };

    std::vector<int64_t> neighbours;
    ends.clear(), edges.clear(), vectors.clear();
    // The margin is for float32, in which the package measures an edge again.
    const double shortest = std::pow(package->shortest_edge * (1 + 1e-5), 2);
    for (int layer = 0, node = 0; layer < (package->has_exchanges ? 1 : package->layers); ++layer)
      for (const int reached = layer ? atom_of_node.size() : local; node < reached; ++node) {
        const int i = atom_of_node[node];
        if (!is_seen(i)) continue;
        search.around(i, atom->x[i], [&](int j, const auto& r, double square) {
          if (square <= shortest) refuse_close_pair(i, j, std::sqrt(square));
          ends.push_back(node), neighbours.push_back(node_of(j));
          edges.emplace_back(i, j);
          vectors.insert(vectors.end(), r.begin(), r.end());
        });
      }
    ends.insert(ends.end(), neighbours.begin(), neighbours.end());

    numbers.clear();  // an atom that the model does not see has no edges, and any element will do for it
    for (int i : atom_of_node) numbers.push_back(is_seen(i) ? number_of_type[atom->type[i]] : *package->elements.begin());
    owned.assign(package->has_exchanges ? local : numbers.size(), false);
    for (int i = 0; i < local; ++i) owned[i] = is_seen(i);
  }

  void refuse_close_pair(int i, int j, double distance) const {
    const bool is_random = !modify->get_fix_by_style("^gcmc").empty() || !modify->get_fix_by_style("^widom").empty();
    error->one(FLERR, "pair_style equi_export: atoms {} and {} are {:.3g} Angstrom apart, and the package needs more than {}{}",
               atom->tag ? atom->tag[i] : i, atom->tag ? atom->tag[j] : j, distance, package->shortest_edge,
               is_random ? ". For random insertions, export the model again, without --tabulate" : "");
  }

  void tally(const double* energies, const double* gradients) {
    const double unit = script.electronvolt();
    double check = 0;
    for (int i = 0; i < atom->nlocal; ++i) {
      check += energies[i];
      if (eflag_global) eng_vdwl += unit * energies[i];
      if (eflag_atom) eatom[i] += unit * energies[i];
    }
    for (size_t edge = 0; edge < edges.size(); ++edge) {
      const auto [i, j] = edges[edge];
      const double g[] = {unit * gradients[3 * edge], unit * gradients[3 * edge + 1], unit * gradients[3 * edge + 2]};
      const double* r = &vectors[3 * edge];
      for (int axis = 0; axis < 3; ++axis) atom->f[i][axis] += g[axis], atom->f[j][axis] -= g[axis], check += g[axis];
      if (!vflag_either) continue;
      for (int k = 0; k < 6; ++k) {
        const auto [a, b] = AXES[k];
        const double term = -(r[a] * g[b] + r[b] * g[a]) / 2;
        if (vflag_global) virial[k] += term;
        if (vflag_atom) vatom[i][k] += term / 2, vatom[j][k] += term / 2;  // half to each end, as MACE and LAMMPS do
      }
    }
    if (!std::isfinite(check)) error->one(FLERR, "pair_style equi_export: the model's energies or forces are not finite");
  }

  // LAMMPS adds the ghosts' to their owners'.
  void tally_centroids(const double* virials) {
    const double unit = script.electronvolt();
    for (size_t node = 0; node < atom_of_node.size(); ++node)
      for (int k = 0; k < 9; ++k) cvatom[atom_of_node[node]][k] += unit * virials[9 * node + 3 * AXES[k][0] + AXES[k][1]];
  }
};

// The record of LAMMPS's lammpsplugin.h, which its wheel lacks.
struct PluginRecord {
  const char *version, *style, *name, *info, *author;
  void* (*create)(void*);
  void* handle;
};

}  // namespace

extern "C" const equi_export::Host* equi_export_host_v1() { return active_host; }

extern "C" void lammpsplugin_init(void* lmp, void* handle, void (*add)(PluginRecord*, void*)) {
  equi_export::refuse_another_build(lmp);
  // Packages look this library's symbol up, and torch cannot be unloaded, so it stays for the life of the process.
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(equi_export_host_v1), &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
  const auto create = [](void* lmp) -> void* { return new PairEquiExport(static_cast<LAMMPS*>(lmp)); };
  PluginRecord record{EQUI_LAMMPS_DATE, "pair", "equi_export", "A package of equi_export", "equi_export", create, handle};
  add(&record, lmp);
}
