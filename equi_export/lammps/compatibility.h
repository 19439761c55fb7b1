// SPDX-License-Identifier: MIT
// Refuses a LAMMPS that the plugin was not built for. LAMMPS only logs a mismatch, but its classes are laid out
// differently even between two updates of one release. So nothing here uses them: only the C interface is safe to ask.
#include "library.h"
#include "lmptype.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

#include <link.h>
#include <mpi.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace equi_export {

// Such as "22 Jul 2025 - Update 4". No function of LAMMPS tells the update, so it is read from the text of `lmp -help`,
// in the memory of the program or library that holds LAMMPS.
inline std::string running_version() {
  std::string version = EQUI_LAMMPS_DATE;
  const auto search = [](dl_phdr_info* object, size_t, void* version) -> int {
    const auto function = reinterpret_cast<uintptr_t>(lammps_version) - object->dlpi_addr;
    const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
    if (std::ranges::none_of(segments, [&](auto& one) { return one.p_type == PT_LOAD && function - one.p_vaddr < one.p_memsz; }))
      return false;
    for (const auto& one : segments) {
      if (one.p_type != PT_LOAD || !(one.p_flags & PF_R)) continue;
      const std::string_view bytes(reinterpret_cast<const char*>(object->dlpi_addr + one.p_vaddr), one.p_filesz);
      const size_t start = bytes.find(EQUI_LAMMPS_DATE " - ");
      if (start == bytes.npos) continue;
      *static_cast<std::string*>(version) = bytes.substr(start, bytes.find_first_of("\n\0", start, 2) - start);
      break;
    }
    return true;
  };
  dl_iterate_phdr(search, &version);
  return version;
}

// Its handles are pointers, and those of the other MPI libraries are integers.
inline bool runs_on_open_mpi() {
  char text[16384];  // more than any library's MPI_MAX_LIBRARY_VERSION_STRING
  int length;
  MPI_Get_library_version(text, &length);
  return std::string_view(text).starts_with("Open MPI");
}

inline void refuse_another_build(void* lmp) {
  const auto refuse = [](const std::string& cause) {
    throw std::runtime_error("the equi_export plugin was built for " + cause + ". Run `equi-export lammps-plugin` again");
  };
  if (lammps_version(lmp) != EQUI_LAMMPS_RELEASE)
    refuse("LAMMPS " + std::to_string(EQUI_LAMMPS_RELEASE) + ", and this is " + std::to_string(lammps_version(lmp)));
  if (const std::string running = running_version(); running != EQUI_LAMMPS_VERSION)
    refuse("LAMMPS " EQUI_LAMMPS_VERSION ", and this is " + running);
  if (lammps_extract_setting(lmp, "tagint") != sizeof(LAMMPS_NS::tagint) || lammps_extract_setting(lmp, "bigint") != sizeof(LAMMPS_NS::bigint))
    refuse("a LAMMPS with other integer sizes");
  if (!std::is_pointer_v<MPI_Comm> && runs_on_open_mpi()) refuse("another MPI, and this LAMMPS has Open MPI");
  if (aoti_torch_abi_version() >> 48 != uint64_t(TORCH_ABI_VERSION) >> 48) refuse("torch " TORCH_VERSION ", which has since been replaced");
}

}  // namespace equi_export
