"""From a trainer's parameters to the tensors that a checkpoint stores. `Policy` and `load_weights` both go this way."""

import dataclasses
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from .. import _pools

Wanted: TypeAlias = Sequence[tuple[str, Sequence[int], str]]
"""The name, shape and type of each tensor of a checkpoint."""
Weights: TypeAlias = nn.Module | Mapping[str, Tensor]

# What DistributedDataParallel and torch.compile put into names.
WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
# transformers fuses the experts that these checkpoints store apart.
EXPERT = re.compile(r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")
HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
OUTPUT = "lm_head.weight"
UNTIED = (
    f"the sampler ties its embedding to its output matrix, but {OUTPUT!r} is a matrix of its own here; "
    "with PEFT, adapt both and set ensure_weight_tying=True, or adapt neither"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One of the trainer's tensors, with the LoRA adapters that are added to it."""

    tensors: tuple[Tensor, ...]
    """The tensor itself, then each adapter's A and B."""
    scales: tuple[float, ...] = ()
    transposes_adapters: bool = False
    padding_row: int | None = None
    """The row of an embedding that gets no gradient."""

    @property
    def base(self) -> Tensor:
        return self.tensors[0]

    def adapters(self) -> Iterator[tuple[Tensor, Tensor, float]]:
        return zip(self.tensors[1::2], self.tensors[2::2], self.scales, strict=True)

    def stored(self, dtype: torch.dtype) -> Tensor:
        """Merged in float32, and rounded once. A saved adapter loads with the same steps."""
        merged = self.base.detach()
        for a, b, scale in self.adapters():
            a, b = a.detach().float(), b.detach().float()
            delta = _pools.of_torch("portable").matmul(*((a.T, b.T) if self.transposes_adapters else (b, a)))
            merged = delta.mul_(scale).add_(merged)
        return merged.to(dtype)

    def with_tensors(self, tensors: Iterator[Tensor]) -> Self:
        return dataclasses.replace(self, tensors=tuple(next(tensors) for _ in self.tensors))


class Wrapper(nn.Module):
    """A module that adds nothing to the names of its model's tensors."""

    model: Any


class Sources:
    """A trainer's tensors under a checkpoint's names. It remembers which have been asked for."""

    def __init__(self, weights: Weights, own_name: Callable[[str], str | None]) -> None:
        named = walk(weights, "") if isinstance(weights, nn.Module) else of_state_dict(weights)
        renamed = ((own_name(WRAPPERS.sub("", name)), source) for name, source in named)
        self.all = {name: source for name, source in renamed if name is not None}
        self.unused = dict(self.all)

    def find(self, name: str, shape: Sequence[int]) -> tuple[Source, tuple[int, slice] | None]:
        """A tensor's source. For one expert's matrix, it may be that of all, and is then followed by the place there."""
        key = name if name in self.all else name.replace(".block_sparse_moe.", ".mlp.")
        place, expected = None, list(shape)
        if key not in self.all and (expert := EXPERT.fullmatch(key)):
            half, rows = HALVES.get(expert["matrix"]), shape[0]
            key = expert["module"] + (".down_proj" if half is None else ".gate_up_proj")
            place = (int(expert["expert"]), slice((half or 0) * rows, ((half or 0) + 1) * rows))
            experts = len(self.all[key].base) if key in self.all else 0
            expected = [max(experts, place[0] + 1), rows if half is None else 2 * rows, shape[1]]
        if key not in self.all:
            raise ValueError(f"the weight {name!r} is missing")
        source = self.all[key]
        if list(source.base.shape) != expected:
            raise ValueError(f"the weight {key!r} has the shape {list(source.base.shape)}, not {expected}")
        for tensor in source.tensors:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or not tensor.is_floating_point():
                kind = f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
                raise ValueError(f"the weight {key!r} must be a whole tensor of floats, not a {kind}")
        self.unused.pop(key, None)
        return source, place

    def refuse_unused(self) -> None:
        """A tensor that nothing asked for would be lost, unless it is the second name of a tied matrix."""
        used = [source for name, source in self.all.items() if name not in self.unused]
        for name, source in self.unused.items():
            if name != OUTPUT:
                raise ValueError(f"the weight {name!r} is unexpected: the model has no use for it")
            alike = (other for other in used if other.base.shape == source.base.shape)
            if not any(are_equal(source, other) for other in alike):
                raise ValueError(UNTIED)


def are_equal(first: Source, second: Source) -> bool:
    if not first.scales and not second.scales and first.base.is_set_to(second.base):
        return True
    return torch.equal(first.stored(torch.float32), second.stored(torch.float32))


def room_for(wanted: Wanted) -> Sequence[Tensor]:
    """Memory for a copy of each tensor, in one block whose pages NumPy asks to be huge. Unused pages take none."""
    words = [math.ceil(math.prod(shape) * getattr(torch, dtype).itemsize / 4) for _, shape, dtype in wanted]
    with torch.inference_mode(False):
        return torch.from_numpy(np.empty(sum(words), np.int32)).split_with_sizes(words)


def stored_tensors(
    weights: Weights, wanted: Wanted, own_name: Callable[[str], str | None], room: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Each tensor that is wanted, dense and on the host. One that is not so already is copied to its `room`."""
    sources = Sources(weights, own_name)
    found = [(name, getattr(torch, dtype), *sources.find(name, shape)) for name, shape, dtype in wanted]
    sources.refuse_unused()

    def stored(dtype: torch.dtype, source: Source, place: tuple[int, slice] | None, memory: Tensor) -> Tensor:
        value = source.stored(dtype) if source.scales else source.base.detach()[place or ...]
        if value.is_cpu and value.dtype == dtype and value.is_contiguous():
            return value
        return memory.view(dtype)[: value.numel()].view(value.shape).copy_(value)

    return {
        name: stored(dtype, source, place, memory)
        for (name, dtype, source, place), memory in zip(found, room, strict=True)
    }


def of_state_dict(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Source]]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"the weights must be a model or its state_dict, not a {type(weights).__name__}")
    if any(".lora_" in name for name in weights):
        raise ValueError("a state_dict lacks the scale of its LoRA adapters: pass the PEFT model itself")
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"the weight {name!r} must be a tensor, not a {type(tensor).__name__}")
        yield name, Source((tensor,))


def walk(module: Any, prefix: str) -> Iterator[tuple[str, Source]]:
    """The tensors of a module's state_dict. PEFT's wrappers give way to what their forward pass would use now."""
    peft: Any = sys.modules.get("peft")
    if isinstance(module, Wrapper):
        yield from walk(module.model, prefix)
    elif peft and isinstance(module, peft.PeftModel):
        if module.active_peft_config.is_prompt_learning:
            raise ValueError(f"of PEFT's methods only LoRA is supported, not {module.active_peft_config.peft_type}")
        yield from walk(module.get_base_model(), prefix)
    elif peft and isinstance(module, peft.utils.ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from walk(copies[0] if copies else module.original_module, prefix)
    elif peft and isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        if not isinstance(module, peft.tuners.lora.Linear | peft.tuners.lora.Embedding):
            raise NotImplementedError(
                f"{prefix[:-1]} has an adapter that is not LoRA on a linear layer or an embedding"
            )
        for name, source in walk(module.get_base_layer(), prefix):
            yield name, with_adapters(source, module, name) if name == f"{prefix}weight" else source
    else:
        buffers = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
        for name, tensor in {**module._parameters, **buffers}.items():
            if tensor is not None:
                yield prefix + name, Source((tensor,), padding_row=getattr(module, "padding_idx", None))
        for name, child in module._modules.items():
            if child is not None:
                yield from walk(child, f"{prefix}{name}.")


def with_adapters(source: Source, layer: Any, name: str) -> Source:
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"the adapter of {name!r} is merged, so it can't be disabled: call unmerge_adapter first")
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    tensors, scales = [source.base], []
    for adapter in (adapter for adapter in active if adapter in layer.scaling):
        if adapter in layer.lora_variant or layer.lora_bias[adapter]:
            raise ValueError(f"the adapter of {name!r} must be plain LoRA, with no bias, and not a variant like DoRA")
        if adapter in layer.lora_A:
            tensors += [layer.lora_A[adapter].weight, layer.lora_B[adapter].weight]
        else:
            tensors += [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]]
        scales.append(layer.scaling[adapter])
    is_transposed = getattr(layer, "fan_in_fan_out", False) or isinstance(layer.get_base_layer(), nn.Embedding)
    return Source(tuple(tensors), tuple(scales), is_transposed, source.padding_row)
