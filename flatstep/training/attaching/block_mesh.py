"""The ranks that compute a model's call together, as under tensor parallelism, and how they decide alike."""

import gc
import itertools
import time
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from flatstep.files.target import Target
from flatstep.training.attaching.conditions import target_of
from flatstep.training.runtime.ledger import Eager
from flatstep.training.runtime.peers import Peers, default_store
from flatstep.workloads import sharding

ELSEWHERE = "Another rank runs this call eagerly, and flatstep.counts on that rank says why."
OTHER_FILES = "other files"
"""Like the text above, it is a kind of `Eager` for which this rank's file is not to blame."""
_PATIENCE_S = 30.0
_AXES = ("dp", "cp", "tp")
"""As a target lays them out, the outermost first."""


class BlockMesh:
    """The part of the script's mesh that one call uses. By default this rank is alone."""

    def __init__(self, groups: Iterable[Any] = ()) -> None:
        """Each rank of these process groups makes one. Raises `Eager` on all of them, or on none."""
        self.groups = _by_axis(groups)
        """By the target's axis."""
        own = dist.get_rank() if dist.is_initialized() else 0
        steps = ([rank - own for rank in dist.get_process_group_ranks(group)] for group in self.groups.values())
        self._ranks = [own + sum(each) for each in itertools.product(*steps)]
        self.rank = self._ranks.index(own)
        """Which of the target's rank files is this rank's."""
        self.may_record = 0 in self._ranks
        if self.groups and not _are_all_attached(self._ranks):
            raise Eager("Another rank that takes part in this call has not attached its model.")
        self.peers = _peers_of(tuple(self._ranks), dist.group.WORLD)
        card = zlib.crc32(str(torch.cuda.get_device_properties().uuid).encode()) if self._is_on_cards() else own
        highest, lowest = self.peers.largest(card, -card)
        self._shares_a_card = bool(self.groups) and highest == -lowest

    def _is_on_cards(self) -> bool:
        return any(dist.get_backend(group) != "gloo" for group in self.groups.values()) and torch.cuda.is_initialized()

    def target(self, device: torch.device) -> Target:
        degrees: dict[str, Any] = {axis: group.size() for axis, group in self.groups.items()}
        return replace(target_of(device), **degrees, one_card=self._shares_a_card and device.type == "cuda")


class Ballot:
    """Each rank casts one for each call, before any of that call's collectives."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self.is_binding = peers, False
        """Whether the other ranks have been told, so that this one may try no other file."""

    def cast(self, file: int, is_due: bool) -> bool:
        """For a flat call through the file with this checksum. Returns whether it is checked, or raises `Eager`."""
        objects, is_checked, highest, lowest = self._count(False, is_due, file, -file)
        if objects:
            raise eager_elsewhere()
        if highest != -lowest:
            raise Eager(
                "The ranks have different rank files. Give each machine the same folder targets/.", kind=OTHER_FILES
            )
        return bool(is_checked)

    def object(self) -> None:
        """For an eager call."""
        if not self.is_binding:
            self._count(True, False, 0, 0)

    def _count(self, *numbers: int) -> list[int]:
        self.is_binding = self._peers.are_several
        return self._peers.largest(*numbers)


class Traffic:
    """Finds the process groups that are used from now on. Every rank of such a group finds it."""

    def __init__(self) -> None:
        default_store().set(_mark_of(dist.get_rank()), "")
        self._before = _counts()

    def groups(self, values: Iterable[Any]) -> list[Any]:
        """With those that the DTensors among `values` are split over, which a backward pass may use."""
        used = [group for group, count in _counts().items() if count != self._before.get(group, 0)]
        meshes = dict.fromkeys(x.device_mesh for x in values if sharding.is_sharded(x))
        used += [group for mesh in meshes for group in mesh.get_all_groups()]
        return [group for group in used if group.size() > 1]


def has_other_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def eager_elsewhere() -> Eager:
    """That rank gives the warning."""
    return Eager(ELSEWHERE, is_news=False)


def _by_axis(groups: Iterable[Any]) -> dict[str, Any]:
    """A group keeps its mesh's name for it. The others take the free axes, the one with the nearest ranks first."""
    by_ranks = {tuple(dist.get_process_group_ranks(group)): group for group in groups}
    if len(by_ranks) > len(_AXES) or any(len({*a} & {*b}) > 1 for a, b in itertools.combinations(by_ranks, 2)):
        raise Eager("The process groups that the model uses are not up to three axes of one mesh.")
    named: dict[str, Any] = {}
    for ranks in sorted(by_ranks, key=lambda ranks: (not _name_of(by_ranks[ranks]), abs(ranks[1] - ranks[0]))):
        wishes = (_name_of(by_ranks[ranks]), *reversed(_AXES))
        named[next(axis for axis in wishes if axis and axis not in named)] = by_ranks[ranks]
    return {axis: named[axis] for axis in _AXES if axis in named}


@cache
def _name_of(group: Any) -> str | None:
    """The group of all ranks does not have its axis in its description, so the script's meshes are asked."""
    names = [group.group_desc.removeprefix("mesh_")]
    for mesh in (each for each in gc.get_objects() if type(each) is DeviceMesh) if group is dist.group.WORLD else ():
        names += [
            name for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False) if size == group.size()
        ]
    return next(
        (axis for axis in reversed(_AXES) if any(name.removeprefix("fs").startswith(axis) for name in names)), None
    )


@cache
def _peers_of(ranks: tuple[int, ...], _world: object) -> Peers:
    """All blocks share them."""
    return Peers(ranks)


def _are_all_attached(ranks: list[int]) -> bool:
    """The first rank to see all marks, or to lose patience, answers for all."""
    store, key, end = default_store(), f"flatstep/{ranks} are attached", time.monotonic() + _PATIENCE_S
    while not ((has_all := store.check(list(map(_mark_of, ranks)))) or store.check([key])) and time.monotonic() < end:
        time.sleep(0.01)
    return store.compare_set(key, "", str(has_all)) == b"True"


def _mark_of(rank: int) -> str:
    return f"flatstep/attached/{rank}"


def _counts() -> dict[Any, int]:
    """How many collectives each group has made."""
    groups: Any = dist.distributed_c10d._world.pg_map
    backends = {group: list(map(group._get_backend, group._device_types)) for group in groups}
    counted = {group: [x for x in each if x.name() in ("gloo", "nccl")] for group, each in backends.items()}
    return {group: sum(x._get_sequence_number_for_group() for x in each) for group, each in counted.items()}
