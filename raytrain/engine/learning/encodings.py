"""Reading what `ContrastiveTask.encode` returns, and joining it over micro-batches and ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from raytrain.engine.nested import concatenate_padded
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError

Encoded = dict[str, torch.Tensor]


def read_encoded(output: Any, examples: int) -> Encoded:
    if not isinstance(output, Mapping) or not output:
        raise InputError(f"encode() must return a dict of tensors, not {output!r:.100}.")
    for name, value in output.items():
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (examples,):
            is_tensor = isinstance(value, torch.Tensor)
            found = f"shape {tuple(value.shape)}" if is_tensor else f"a {type(value).__name__}"
            raise InputError(
                f"encode() must give tensors with a row for each example, but {name!r} is {found} "
                f"for {examples} examples. Read what all examples share, such as a temperature, "
                "from the model in contrast()."
            )
    return dict(output)


def count_of(encoded: Encoded) -> int:
    return len(next(iter(encoded.values())))


def join(parts: Sequence[Encoded]) -> Encoded:
    kinds = [{name: (t.ndim, t.dtype) for name, t in part.items()} for part in parts]
    for other in kinds[1:]:
        if other != kinds[0]:
            raise InputError(
                "encode() must give the same keys, axes and dtypes for every batch, but it gave "
                f"{kinds[0]} and then {other}."
            )
    return {name: concatenate_padded([part[name] for part in parts]) for name in parts[0]}


def unpadded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(map(slice, like.shape))]


def exchange(own: dict[int, Encoded], group: Group) -> dict[int, Encoded]:
    """Every rank's micro-batches in the order of their numbers. Each keeps its `requires_grad`."""
    if group.size == 1:
        return dict(sorted(own.items()))
    tensors = {(number, name): t for number, part in own.items() for name, t in part.items()}
    layouts = group.gather([(*at, t.shape, t.dtype, t.requires_grad) for at, t in tensors.items()])

    # Bytes hold every dtype in one collective. Each tensor starts at a multiple of the widest.
    def room(entry: Any) -> int:
        return math.ceil(entry[2].numel() * entry[3].itemsize / 16) * 16

    def views(flat: torch.Tensor, layout: list[Any]) -> Iterator[torch.Tensor]:
        start = 0
        for entry in layout:
            shape, dtype = entry[2:4]
            yield flat[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            start += room(entry)

    width = max(sum(map(room, layout)) for layout in layouts)
    sent = torch.zeros(width, dtype=torch.uint8, device=group.device)
    for target, source in zip(views(sent, layouts[group.rank]), tensors.values(), strict=True):
        target.copy_(source.detach())
    received = list(sent.new_empty(group.size, width))
    dist.all_gather(received, sent)

    parts: dict[int, Encoded] = {}
    for flat, layout in zip(received, layouts, strict=True):
        for (number, name, *_, needs_gradient), tensor in zip(
            layout, views(flat, layout), strict=True
        ):
            parts.setdefault(number, {})[name] = tensor.detach().requires_grad_(needs_gradient)
    return dict(sorted(parts.items()))


def whole_batches(
    parts: Iterable[Encoded], examples: int, batch_size: int, group: Group
) -> Iterator[tuple[int, Encoded]]:
    """A set in batches of `batch_size`, with their numbers. Each goes to one rank.

    `parts` are this rank's run of the set, which has that many `examples`.
    """
    position = sum(group.gather(examples)[: group.rank])
    open_batches: dict[int, list[Encoded]] = {}
    for part in parts:
        begin, count = 0, count_of(part)
        while begin < count:
            number = position // batch_size
            end = min(count, begin + (number + 1) * batch_size - position)
            held = open_batches.setdefault(number, [])
            held.append({name: tensor[begin:end].clone() for name, tensor in part.items()})
            position, begin = position + end - begin, end
            if sum(map(count_of, held)) == batch_size:
                yield number, join(open_batches.pop(number))

    # What is left straddles two ranks or more, or ends the set.
    left = {n: {k: t.cpu() for k, t in join(held).items()} for n, held in open_batches.items()}
    shares = group.gather(left)
    for number in sorted({n for share in shares for n in share if n % group.size == group.rank}):
        joined = join([share[number] for share in shares if number in share])
        yield number, {name: tensor.to(group.device) for name, tensor in joined.items()}
