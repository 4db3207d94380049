"""Runs torch's own CUDA ops with its CPU kernels, on the same bytes."""

import ctypes
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulator import counters, runtime

# These launch no kernel, so torch's real code runs, against the emulated runtime.
LEFT_ALONE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
LEFT_ALONE |= {"_local_scalar_dense", "_efficientzerotensor", "is_pinned", "_pin_memory"}
MIXING_DEVICES = {"copy_", "index", "index_put_", "_index_put_impl_"}

_bytes_at = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(("emulator_bytes_at", runtime))
_library = torch.library.Library("aten", "IMPL")


def replace_cuda_kernels():
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is replaced
        for op in ops_with_cuda_kernels():
            _library.impl(op, partial(run_on_cpu, op), "CUDA", allow_override=True)
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = lambda cycles: None


def ops_with_cuda_kernels():
    yield torch.ops.aten.copy_.default  # it has one kernel for every device
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or name in LEFT_ALONE:
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                yield op


def run_on_cpu(op, /, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    check_devices(op, tensors, kwargs.get("generator"))
    count_traffic(op, args)
    device = next((t.device for t in tensors if t.is_cuda), kwargs.get("device") or "cuda")
    outs = {each.name: kwargs[each.name] for each in op._schema.arguments if each.is_out}
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        host_args, host_kwargs = tree_map_only(torch.Tensor, host_view, (args, kwargs))
        # The op may resize these, which it cannot do to borrowed memory.
        host_kwargs |= {name: host_kwargs[name].clone() for name in outs}
        replaced = {"device": "cpu", "generator": None}
        host_kwargs |= {name: value for name, value in replaced.items() if name in kwargs}
        result = op(*host_args, **host_kwargs)
        if outs:
            filled = tuple(fill(out, host_kwargs[name]) for name, out in outs.items())
            return filled[0] if len(filled) == 1 else filled
        if op._schema.returns and op._schema.returns[0].alias_info:  # it worked in place
            return args[0]
        return tree_map_only(
            torch.Tensor, lambda t: fill(torch.empty_like(t, device=device), t), result
        )


def check_devices(op, tensors, generator):
    """Refuse what the CUDA kernel would."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim() > 0}
    if len(devices) > 1 and op._opname not in MIXING_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, not {devices}, in {op}")
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {op}")


def count_traffic(op, args):
    if op is torch.ops.aten.copy_.default:
        count_copy(*args)
    elif op is torch.ops.aten.index.Tensor:
        masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
        counters.record(waits=sum(mask.is_cuda for mask in masks))
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        counters.record(waits=1)  # the host needs the value, or the size


def count_copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda or target.numel() == 0:
        return
    on_gpu, on_host = (target, source) if target.is_cuda else (source, target)
    # torch converts the dtype on the host if the copy blocks, and otherwise on the GPU.
    size = target.numel() * (on_host if non_blocking else on_gpu).element_size()
    if target.is_cuda:
        counters.record(copies_to_gpu=1, bytes_to_gpu=size, waits=not non_blocking)
    else:
        overlaps = non_blocking and target.is_pinned()
        counters.record(copies_to_host=1, bytes_to_host=size, waits=not overlaps)


def host_view(tensor):
    """Return a CPU tensor that shares a CUDA tensor's bytes."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        _bytes_at(storage.data_ptr()), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def fill(out, values):
    if out.shape != values.shape:
        out.resize_(values.shape)
    host_view(out).copy_(values)
    return out
