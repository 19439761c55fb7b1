// SPDX-License-Identifier: MIT
// A process's place among those of its node, from which it picks a GPU.
#include "lammps.h"
#include "universe.h"
#include "utils.h"

#include <cstdlib>

namespace equi_export {

// It waits for all ranks of all partitions, but only once, since replicas may load different numbers of packages.
inline int rank_on_node(LAMMPS_NS::LAMMPS* lmp) {
  int job_rank, job_size;
  MPI_Comm_rank(MPI_COMM_WORLD, &job_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &job_size);
#ifndef MPI_STUBS
  if (job_size > 1 && lmp->universe->nprocs == job_size) {
    static const int rank = [lmp] {
      if (lmp->universe->nworlds > 1) {
        LAMMPS_NS::utils::logmesg(lmp, "pair_style equi_export waits for every partition to load a CUDA package\n");
        LAMMPS_NS::utils::flush_buffers(lmp);
      }
      MPI_Comm node;
      int place;
      MPI_Comm_split_type(lmp->universe->uworld, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
      MPI_Comm_rank(node, &place);
      MPI_Comm_free(&node);
      return place;
    }();
    return rank;
  }
#endif
  // This LAMMPS is serial, or a program gave it a part of the job. The other processes would not answer MPI's call.
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID",
                           "PMI_LOCAL_RANK", "SLURM_LOCALID"})
    if (const char* value = std::getenv(name); value && *value) return std::atoi(value);
  return job_rank;
}

}  // namespace equi_export
