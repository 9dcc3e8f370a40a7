"""A target: the hardware and the degrees of parallelism, named by a fingerprint."""

import re
from dataclasses import dataclass

from flatstep.errors import FlatstepError

AXES = ("tp", "fsdp", "dp", "pp", "cp", "ep")
OFFERED_AXES = ("tp", "fsdp", "dp", "cp", "ep")

_LABEL = re.compile(r"cpu|[a-z0-9]+-(sm\d+|gfx[0-9a-f]+)")
_ONE_CARD = "onecard"
_DEGREE = re.compile(rf"({'|'.join(AXES)})([0-9]{{1,6}})")


@dataclass(frozen=True)
class Target:
    """A kind of hardware, and how many ranks there are along each axis."""

    hardware: str
    tp: int = 1
    fsdp: int = 1
    dp: int = 1
    ep: int = 1
    """Experts are spread over data-parallel ranks: those of fsdp, or else of dp, or else ranks of their own."""
    cp: int = 1
    """Only a recorded workload has this axis."""
    one_card: bool = False
    """All ranks share one GPU. That tests the bits with real NCCL; its timings say nothing about several cards."""

    @classmethod
    def parse(cls, fingerprint: str) -> "Target":
        """Read a fingerprint in any letter case and any order of degrees.

        >>> str(Target.parse("H100-SM90_FSDP4_TP2"))
        'h100-sm90_tp2_fsdp4'
        """

        def malformed(reason: str) -> FlatstepError:
            return FlatstepError(
                f"Malformed target {fingerprint!r}: {reason}. Examples: cpu, cpu_tp2_fsdp4, h100-sm90_tp2_fsdp4."
            )

        hardware, *parts = fingerprint.strip().lower().split("_")
        if not _LABEL.fullmatch(hardware):
            raise malformed("it must start with cpu, or with a card and its architecture")
        degrees: dict[str, int] = {}
        for part in parts:
            if part == _ONE_CARD:
                continue
            match = _DEGREE.fullmatch(part)
            if not match:
                raise malformed(f"{part!r} is not one of {', '.join(AXES)} followed by a degree")
            axis, degree = match[1], int(match[2])
            if axis in degrees:
                raise malformed(f"{axis} is given twice")
            if degree < 1:
                raise malformed(f"the degree of {axis} must be at least 1")
            degrees[axis] = degree
        for axis, degree in degrees.items():
            if degree > 1 and axis not in OFFERED_AXES:
                raise FlatstepError(
                    f"Target {fingerprint}: {axis} is no axis of a target. A pipeline's schedule stays your script's, "
                    "and flatstep.attach serves the blocks of each stage."
                )
        target = cls(hardware, **{axis: degrees.get(axis, 1) for axis in OFFERED_AXES}, one_card=_ONE_CARD in parts)
        if target.one_card and (hardware == "cpu" or target.world_size == 1):
            raise malformed(f"{_ONE_CARD} is for several ranks on a GPU")
        lender = "fsdp" if target.fsdp > 1 else "dp"
        if target.mesh.get(lender, 1) % target.ep:
            raise FlatstepError(f"Target {fingerprint}: ep takes its ranks from {lender}, so it must divide {lender}.")
        return target

    def __str__(self) -> str:
        degrees = {axis: getattr(self, axis) for axis in OFFERED_AXES}
        parts = [self.hardware, *(f"{axis}{n}" for axis, n in degrees.items() if n > 1)]
        return "_".join([*parts, _ONE_CARD] if self.one_card else parts)

    @property
    def data_ranks(self) -> int:
        """How many different batches the ranks take."""
        return max(self.dp * self.fsdp, self.ep)

    @property
    def world_size(self) -> int:
        return self.data_ranks * self.cp * self.tp

    @property
    def device_type(self) -> str:
        return "cpu" if self.hardware == "cpu" else "cuda"

    @property
    def ranks_share_memory(self) -> bool:
        """Whether the ranks of a machine all draw on one device."""
        return self.device_type == "cpu" or self.one_card

    @property
    def mesh(self) -> dict[str, int]:
        """The axes in use, outermost first, so that a tp group is neighbouring ranks."""
        return _in_use(dp=self.data_ranks // self.fsdp, fsdp=self.fsdp, cp=self.cp, tp=self.tp)

    @property
    def expert_mesh(self) -> dict[str, int]:
        """The same ranks as the experts see them: `edp` and `efsdp` are what ep leaves of dp and fsdp."""
        if self.ep == 1:
            return {}
        efsdp = max(self.fsdp // self.ep, 1)
        return _in_use(edp=self.data_ranks // (efsdp * self.ep), efsdp=efsdp, ep=self.ep, tp=self.tp)


def _in_use(**degrees: int) -> dict[str, int]:
    return {axis: degree for axis, degree in degrees.items() if degree > 1}
