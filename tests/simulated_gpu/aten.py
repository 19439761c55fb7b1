"""ATen's CPU kernels in the place of its CUDA kernels."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu import runtime

_LIBRARY = torch.library.Library("aten", "IMPL")
# These launch nothing, so the real ones work.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
# These read a result back, or its size.
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_dim", "bincount"}
# These take indices from the host.
_INDEXING = {"index", "_index_put_impl_"}
# These insist on a tensor where Python may give a number, as in `x % 2`.
_TENSORS_ONLY = {"remainder", "floor_divide", "bitwise_and", "bitwise_or"}
# These round their matrices to 11 bits if the process allows TF32.
_CUBLAS = {"mm", "bmm", "addmm", "baddbmm"}


def _on_host(x):
    """The same memory, as a CPU tensor."""
    if not x.numel():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    memory = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())


def _copy(target, source, non_blocking=False):
    runtime.check_context()
    if target.is_cuda != source.is_cuda and source.numel() and not (non_blocking and target.is_cuda):
        runtime.count_wait()
    for activity in runtime.RECORDINGS:
        activity.uploaded_bytes += source.nbytes * source.is_cpu
        activity.aten_launches += ["copy_"] * (target.is_cuda and source.is_cuda)
    (_on_host(target) if target.is_cuda else target).copy_(_on_host(source) if source.is_cuda else source)
    return target


def _assert(condition, message=""):
    if not _on_host(condition):
        runtime.fail_assertion(message)


def _on_cpu(op):
    def kernel(*args, **kwargs):
        runtime.check_context()
        leaves = tree_leaves((args, kwargs))
        given = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        devices = {x.device for x in given.values() if x.is_cuda or (x.ndim and op._opname not in _INDEXING)}
        if len(devices) > 1:
            raise RuntimeError(f"{op} expected all tensors to be on the same device, got {devices}")
        [device] = devices or [x for x in leaves if isinstance(x, torch.device)]
        if op._opname in _WAITING or (
            op._opname in _INDEXING and any(x.dtype == torch.bool for x in args[1] if x is not None)
        ):
            runtime.count_wait()
        for activity in runtime.RECORDINGS:
            activity.aten_launches.append(op._opname)
        host = {key: _on_host(x) if x.is_cuda else x for key, x in given.items()}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: host[id(x)], (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        # torch unwraps the tensor that it made of such a number.
        args = [
            torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
            if op._opname in _TENSORS_ONLY and isinstance(x, int | float) and str(kind.type) == "Tensor"
            else x
            for x, kind in zip(args, op._schema.arguments)
        ]
        if op._opname in _CUBLAS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args[-2:] = [(x.view(torch.int32) & -0x2000).view(x.dtype) if x.itemsize == 4 else x for x in args[-2:]]
        # A CPU kernel may resize its output, which memory that it does not own rules out.
        for name in (argument.name for argument in op._schema.arguments if argument.is_out):
            if torch.is_tensor(kwargs[name]) and not kwargs[name].numel():
                key = next(key for key in host if host[key] is kwargs[name])
                kwargs[name] = host[key] = kwargs[name].clone()

        def on_device(y):
            x = next((given[key] for key in given if host[key] is y), None)
            if x is not None and x.shape == y.shape:  # written in place
                return x
            x = torch.empty_like(y, device=device) if x is None else x.resize_(y.shape)
            _on_host(x).copy_(y)
            return x

        try:
            return tree_map_only(torch.Tensor, on_device, op(*args, **kwargs))
        except IndexError as error:  # a CUDA kernel can only assert
            runtime.fail_assertion(error)

    return kernel


def replace_cuda_kernels():
    with warnings.catch_warnings(record=True):  # each replacement warns
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if name.startswith("aten::") and packet not in _KEPT:
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view:
                    _LIBRARY.impl(op, _assert if packet == "_assert_async" else _on_cpu(op), "CUDA")
        _LIBRARY.impl("copy_", _copy, "CUDA")
    flags = (f"-I{runtime.TORCH}/include", f"-L{runtime.TORCH}/lib", "-ltorch_cpu", "-lc10")
    runtime.load_library("shims.cpp", "shims.so", *flags)
