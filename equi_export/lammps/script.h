// SPDX-License-Identifier: MIT
// What the rest of an input script means for a many-body model: each setting is made harmless, or is an error.
#include "lammps/package.h"

#include "atom.h"
#include "comm.h"
#include "compute.h"
#include "error.h"
#include "force.h"
#include "group.h"
#include "modify.h"
#include "neighbor.h"
#include "update.h"

#include <cstring>

namespace equi_export {

using namespace LAMMPS_NS;

constexpr int64_t NO_ELEMENT = -1;  // of a type that `hybrid` leaves to another style
constexpr double EV_IN_KCAL_PER_MOL = 1.602176634e-19 * 6.02214076e23 / 4184;
constexpr double MASSES[] = {EQUI_MASSES};
constexpr double MASS_MARGIN = 0.6;  // a mass this near fits an element, even if it was rounded to a whole number
const std::vector<std::string> SYMBOLS = split_words(EQUI_SYMBOLS);

class Script : protected Pointers {
 public:
  Script(LAMMPS* lmp, const std::vector<int64_t>& number_of_type) : Pointers(lmp), number_of_type(number_of_type) {}

  // All ranks call this together, once LAMMPS has set up the fixes of a run.
  void check(bool has_flux) const {
    if (std::strcmp(update->unit_style, "metal") && std::strcmp(update->unit_style, "real"))
      refuse(fmt::format("needs `units metal` or `units real`, not `units {}`", update->unit_style));
    if (!force->newton_pair) refuse("needs `newton on`");
    check_flux(has_flux);
    if (neighbor->includegroup) refuse("needs all atoms, and `neigh_modify include` follows only a group. Remove it");
    if (comm->*CommSettings::border_group) refuse("needs all ghost atoms, and `comm_modify group` sends only some. Remove it");
    if (comm->*CommSettings::reduces) refuse("needs all ghost atoms, and `comm_modify reduce/multi` sends only some. Remove it");
    check_masses();
    check_exclusions();
  }

  // One eV in the script's unit of energy. Both unit styles measure lengths in Angstrom.
  double electronvolt() const { return std::strcmp(update->unit_style, "real") ? 1 : EV_IN_KCAL_PER_MOL; }

  // LAMMPS picks the ghosts anew only when it rebuilds its lists. Were that late, a neighbour could be missing.
  void rebuild_in_time() const {
    if (neighbor->every == 1 && neighbor->delay <= 1 && !neighbor->build_once) return;
    warn("uses `neigh_modify every 1 delay 0 once no`, so that the model misses no neighbour");
    neighbor->every = 1, neighbor->delay = neighbor->build_once = 0;
  }

  // Asks for ghosts within `reach`. A pair cutoff that long would also do, but would swell the lists of other styles and computes.
  void request_shell(double reach) const {
    if (comm->cutghostuser >= reach + neighbor->skin) return;
    comm->cutghostuser = reach + neighbor->skin;
    warn(fmt::format("uses `comm_modify cutoff {:.6g}`, because this package cannot exchange features between ranks", comm->cutghostuser));
  }

  void check_shell(double reach) const {
    if (comm->mode != Comm::SINGLE) refuse("needs `comm_modify mode single` for this package's shell of ghost atoms");
    if (comm->cutghostuser < reach + neighbor->skin) refuse("needs a run without `pre no` after a change of the skin or of `comm_modify cutoff`");
  }

  // To try a deletion, fix gcmc and fix charge/regulation leave the atom in place, and move it to a group of their own
  // that is excluded from all pairs. Returns the bits of those groups.
  int deleted_groups() const {
    int bits = 0;
    for (int rule = 0; rule < neighbor->nex_group; ++rule)
      if (is_for_deletions(rule)) bits |= group->bitmask[neighbor->ex1_group[rule]];
    return bits;
  }

 private:
  const std::vector<int64_t>& number_of_type;

  // LAMMPS has no other way to read these two.
  struct CommSettings : Comm {
    static constexpr int Comm::*border_group = &CommSettings::bordergroup;
    static constexpr int Comm::*reduces = &CommSettings::multi_reduce;
  };

  // LAMMPS does not say which stress a `compute heat/flux` reads. This is the layout of its class.
  struct HeatFlux : Compute {
    char* names[3];
    Compute *kinetic_energy, *potential_energy, *stress;
  };

  void check_flux(bool has_flux) const {
    const std::vector<Compute*> centroids = modify->get_compute_by_style("^centroid/stress/atom$");
    for (Compute* flux : modify->get_compute_by_style("^heat/flux$"))
      if (!std::ranges::count(centroids, static_cast<HeatFlux*>(flux)->stress))
        refuse("needs centroid/stress/atom in `compute heat/flux`. From stress/atom the flux of a many-body model is wrong");
    if (!centroids.empty() && !has_flux)
      refuse("cannot serve `compute centroid/stress/atom` with this package. Make it again with `equi-export compile --heat-flux`");
  }

  void refuse(const std::string& cause) const { error->all(FLERR, Error::NOLASTLINE, "pair_style equi_export " + cause); }

  void warn(const std::string& text) const {
    if (comm->me == 0) error->warning(FLERR, "pair_style equi_export " + text);
  }

  bool is_modelled(int type) const { return type >= 1 && type <= atom->ntypes && number_of_type[type] != NO_ELEMENT; }

  bool is_for_deletions(int rule) const {
    const char* name = group->names[neighbor->ex1_group[rule]];
    return name && utils::strmatch(name, "^Fix.*exclusion_group:");
  }

  // A rule within one set of atoms saves time on a frozen or rigid body, and the model does without it. A rule between
  // two sets is meant to switch their interaction off, and a many-body energy has no such term.
  void check_exclusions() const {
    const auto holds_some = [&](int index) {  // of the model's atoms, on any rank
      int here = 0, anywhere;
      for (int i = 0; i < atom->nlocal; ++i) here |= is_modelled(atom->type[i]) && atom->mask[i] & group->bitmask[index];
      MPI_Allreduce(&here, &anywhere, 1, MPI_INT, MPI_MAX, world);
      return anywhere;
    };
    bool is_ignored = false;
    const auto judge = [&](bool is_within_one_set, const std::string& rule) {
      if (!is_within_one_set)
        refuse("cannot obey `neigh_modify exclude " + rule + "`: a many-body energy has no term for one pair to switch off. Remove it");
      is_ignored = true;
    };
    for (int rule = 0; rule < neighbor->nex_type; ++rule)
      if (const int a = neighbor->ex1_type[rule], b = neighbor->ex2_type[rule]; is_modelled(a) && is_modelled(b))
        judge(a == b, fmt::format("type {} {}", a, b));
    for (int rule = 0; rule < neighbor->nex_group; ++rule)
      if (const int a = neighbor->ex1_group[rule], b = neighbor->ex2_group[rule]; holds_some(a) && holds_some(b) && !is_for_deletions(rule))
        judge(a == b, fmt::format("group {} {}", group->names[a], group->names[b]));
    for (int rule = 0; rule < neighbor->nex_mol; ++rule)
      if (const int a = neighbor->ex_mol_group[rule]; holds_some(a))
        judge(neighbor->ex_mol_intra[rule], fmt::format("molecule/inter {}", group->names[a]));
    if (is_ignored) warn("gives the model every pair. `neigh_modify exclude` applies to other styles alone");
  }

  // The named element whose mass is nearest to this type's, or the type's own if none is near.
  int64_t element_by_mass(int type) const {
    int64_t best = number_of_type[type];
    const auto miss = [&](int64_t number) { return std::abs(MASSES[number] - atom->mass[type]); };
    for (int64_t number : number_of_type)
      if (number != NO_ELEMENT && miss(number) < std::min(miss(best), MASS_MARGIN)) best = number;
    return best;
  }

  // One odd mass may be an isotope. It takes a ring to show a wrong order: H has the mass of O, and O that of H.
  void check_masses() const {
    std::set<std::pair<int64_t, int64_t>> links;  // from a named element to the one that its mass fits
    std::string misfits;
    for (int type = 1; atom->mass && type <= atom->ntypes; ++type) {
      if (!is_modelled(type) || !atom->mass_setflag[type]) continue;
      const int64_t named = number_of_type[type], fitting = element_by_mass(type);
      if (named == fitting) continue;
      links.emplace(named, fitting);
      misfits += fmt::format(" Type {} is named {}, and its mass of {} fits {}.", type, SYMBOLS[named], atom->mass[type], SYMBOLS[fitting]);
    }
    // Links that lead to no other link are dropped, until only rings are left.
    for (size_t before = 0; before != links.size();) {
      before = links.size();
      std::set<int64_t> starts;
      for (const auto& link : links) starts.insert(link.first);
      std::erase_if(links, [&](const auto& link) { return !starts.count(link.second); });
    }
    if (!links.empty()) refuse("was given the elements in another order than the masses." + misfits + " Mend pair_coeff or the masses");
  }
};

}  // namespace equi_export
