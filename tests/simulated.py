"""A simulated accelerator. Its tensors compute on the CPU, but refuse to meet the CPU's own, as CUDA's do.

torch cannot forget a backend, so import this only in a process of its own.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.accelerator.synchronize = lambda device=None: None  # nothing here is queued
torch.autograd.set_multithreading_enabled(False)

aten, DEVICE, CPU = torch.ops.aten, torch.device("simulated", 0), torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # their indices may be on the CPU
FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start)

uploads = Counter()  # by shape


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, /, **attributes):
        if held.is_meta:  # accelerate empties a parameter by calling its class
            return torch.nn.Parameter(held)
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        made = Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        made.held = held
        return made

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        checked = (args[0], args[2:]) if func.overloadpacket in INDEXING else (args, kwargs)
        if func is aten.copy_.default:
            uploads[tuple(args[1].shape)] += args[1].is_cpu
        elif any(isinstance(each, Tensor) and each.is_cpu and each.dim() for each in tree_leaves(checked)):
            raise RuntimeError(f"{func} has tensors on two devices.")
        own_args, own_kwargs = tree_map_only(cls, lambda tensor: tensor.held, (args, kwargs))
        if kwargs.get("device", DEVICE).type != DEVICE.type:
            return func(*own_args, **own_kwargs)
        result = func(*own_args, **own_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(Tensor, cls, result))


def _on_device(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **kwargs | {"device": CPU}))


def _copy(source, target, non_blocking=False):
    target.held.copy_(source)
    return target


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
for _func in (*FACTORIES, aten.arange.start_step, aten.eye.default):
    _kernels.impl(_func, _on_device(_func), "PrivateUse1")
