// Prints a structure's energy and forces, with LibTorch alone: energy PACKAGE.pt2 STRUCTURE.txt
//
// The structure is three lines of cell vectors (all zeros for a molecule), then a line for each
// atom: its atomic number and its position. Lengths are in Å.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>

using Vector = std::array<double, 3>;

struct Structure {
  std::array<Vector, 3> cell;
  std::vector<int64_t> numbers;
  std::vector<Vector> positions;
};

Structure read_structure(const std::string& path) {
  std::ifstream file(path);
  Structure structure;
  for (Vector& row : structure.cell) file >> row[0] >> row[1] >> row[2];
  for (int64_t number; file >> number;) {
    Vector& position = structure.positions.emplace_back();
    if (!(file >> position[0] >> position[1] >> position[2])) break;
    structure.numbers.push_back(number);
  }
  if (!file.eof() || structure.numbers.empty() || structure.numbers.size() != structure.positions.size())
    throw std::runtime_error("cannot read a structure from " + path);
  return structure;
}

double dot(const Vector& u, const Vector& v) { return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]; }

// How many images along an axis can hold a neighbour.
int images(const Structure& s, int axis, double cutoff) {
  const Vector &b = s.cell[(axis + 1) % 3], &c = s.cell[(axis + 2) % 3];
  const Vector normal = {b[1] * c[2] - b[2] * c[1], b[2] * c[0] - b[0] * c[2], b[0] * c[1] - b[1] * c[0]};
  const double volume = std::abs(dot(normal, s.cell[axis]));
  if (volume == 0 && dot(s.cell[axis], s.cell[axis]) > 0) throw std::runtime_error("the cell has no volume");
  double spread = 0;
  for (const Vector& p : s.positions) spread = std::max(spread, std::abs(dot(normal, p) - dot(normal, s.positions[0])));
  return volume ? std::ceil((cutoff * std::sqrt(dot(normal, normal)) + 2 * spread) / volume) : 0;
}

// Tries every pair in every image. A simulation code has a neighbour list of its own.
void find_edges(const Structure& s, double cutoff, std::vector<int64_t>& pairs, std::vector<Vector>& vectors) {
  const int reach[] = {images(s, 0, cutoff), images(s, 1, cutoff), images(s, 2, cutoff)};
  for (int64_t i = 0; i < std::ssize(s.positions); ++i)
    for (int64_t j = 0; j < std::ssize(s.positions); ++j)
      for (int a = -reach[0]; a <= reach[0]; ++a)
        for (int b = -reach[1]; b <= reach[1]; ++b)
          for (int c = -reach[2]; c <= reach[2]; ++c) {
            Vector r;
            for (int k = 0; k < 3; ++k)
              r[k] = s.positions[j][k] - s.positions[i][k] + a * s.cell[0][k] + b * s.cell[1][k] + c * s.cell[2][k];
            if ((i == j && !a && !b && !c) || dot(r, r) >= cutoff * cutoff) continue;
            pairs.insert(pairs.end(), {i, j});
            vectors.push_back(r);
          }
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: energy PACKAGE.pt2 STRUCTURE.txt");
  // The manifest's fields are JSON, and reading them runs none of the package's code.
  const auto manifest = torch::inductor::AOTIModelPackageLoader::load_metadata_from_package(argv[1], "model");
  const auto field = [&](const std::string& name) {
    const auto entry = manifest.find("equi_export." + name);
    return entry == manifest.end() ? "" : entry->second;
  };
  if (field("kind") != "\"potential\"") throw std::runtime_error(std::string(argv[1]) + " is not a potential");
  const auto dtype = field("dtype") == "\"float32\"" ? at::kFloat : at::kDouble;
  const auto device = field("device") == "\"cuda\"" ? at::kCUDA : at::kCPU;

  Structure structure = read_structure(argv[2]);
  std::vector<int64_t> pairs;
  std::vector<Vector> vectors;
  find_edges(structure, std::stod(field("cutoff")), pairs, vectors);
  const int64_t atoms = structure.numbers.size(), edges = vectors.size();

  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  const std::vector<at::Tensor> outputs = package.run({
      at::from_blob(structure.numbers.data(), {atoms}, at::kLong).to(device),
      at::from_blob(pairs.data(), {edges, 2}, at::kLong).t().to(device),
      at::from_blob(vectors.data(), {edges, 3}, at::kDouble).to(device, dtype),
      at::ones({atoms}, at::kBool).to(device),
  });

  std::printf("%.12f\n", outputs[0].sum().item<double>());
  const at::Tensor forces = outputs[1].to(at::kCPU, at::kDouble);
  const auto f = forces.accessor<double, 2>();
  for (int64_t i = 0; i < atoms; ++i) std::printf("%.12f %.12f %.12f\n", f[i][0], f[i][1], f[i][2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "energy: %s\n", error.what());
  return 1;
}
