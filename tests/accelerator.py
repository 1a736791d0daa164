"""A simulated accelerator. Its tensors compute on the CPU, but refuse to meet the CPU's own, as CUDA's do.

torch cannot forget a backend, so this runs as a script, in a process of its own.
"""

import json
import sys
from collections import Counter

import pytest
import short_runs
import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import tiny
from calinet_peft.editing import config, slots
from calinet_peft.runtime import hardware
from calinet_peft.tuner.ffn import find_ffns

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

    def __new__(cls, held):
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
        result = func(*own_args, **own_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if kwargs.get("device") == CPU:
            return result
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


def refuses_mixing():
    try:
        torch.ones(2, device=DEVICE) + torch.ones(2)
    except RuntimeError as error:
        return "two devices" in str(error)
    return False


def uploads_in_three_passes():
    """How often the values of running slots are copied to the device."""
    model = tiny.model("gpt2").to(DEVICE)
    ffn = find_ffns(model)[0]
    keys = torch.ones(3, tiny.WIDTH + 1)
    group = slots.Group(ffn.name, "key", slots.steps(ffn, keys, (0, 1), keys[0], keys[:, 1:]))
    with slots.running([group], [ffn], lambda _: torch.relu):
        for _ in range(3):
            model(tiny.inputs("gpt2")["input_ids"].to(DEVICE))
    return uploads[tuple(group.weights[slots.VALUES].shape)]


def outcome(family, recipe):
    result = short_runs.run(family, tiny.model(family, depth=tiny.DEEP).to(DEVICE), recipe=recipe)
    return {
        "devices": sorted({weight.device.type for weight in result.model.parameters()}),
        "kinds": sorted(short_runs.kinds(result)),
        "said": [result.before.first_wording_match, result.after.first_wording_match],
    }


if __name__ == "__main__":
    config.DEFAULT, hardware.bf16_is_fast = tiny.EDITING, lambda device: False
    short_runs.smallest(pytest.MonkeyPatch(), estimating=True, paper_fewest_steps=60)
    found = {"refuses mixing": refuses_mixing(), "uploads": uploads_in_three_passes()}
    print(json.dumps(found | {job: outcome(*job.split(":")) for job in sys.argv[1:]}))
