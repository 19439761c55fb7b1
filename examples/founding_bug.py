"""A 32x0e -> 32x0e `Linear` under stock torch.export and AOTInductor, with no option set.

Up to torch 2.13, cuEquivariance's fails with `'Constant' object has no attribute 'data'`.
"""

import tempfile

import cuequivariance as cue
import cuequivariance_torch
import torch

import equi_export

irreps, x = cue.Irreps("O3", "32x0e"), torch.randn(5, 32)
for library in (cuequivariance_torch, equi_export):
    layer = library.Linear(irreps, irreps, layout=cue.ir_mul, math_dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        try:
            program = torch.export.export(layer, (x,))
            path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/linear.pt2")
        except Exception as error:
            print(f"{library.__name__} fails: {str(error).splitlines()[0]}")
            continue
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), layer(x))
        print(f"{library.__name__} compiles, and its package matches")
