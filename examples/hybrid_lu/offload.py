"""The device's part of a step, in each mode. Its columns are the rank's last ones, and it takes them strip by strip."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from .device import Device, Region
from .matrix import Matrix
from .options import Options
from .panel import Panel


@dataclass
class Slot:
    """A buffer for one strip's inputs, and what must end before it is filled again."""

    region: Region
    busy: list[cl.Event] = field(default_factory=list)


class Offload(ABC):
    def __init__(
        self, device: Device, matrix: Matrix, options: Options, slot_rows: int, *more: tuple[int, int], remedy: str
    ) -> None:
        self.device, self.matrix = device, matrix
        self.height, self.width = matrix.data.shape
        self.first = self.width  # its first column
        self._strip, count = min(options.strip, self.width), 2 if options.uses("double-buffering") else 1
        shapes = [(self.height, options.block), *[(slot_rows, self._strip)] * count, *more]
        self._lower, *regions = device.allocate(shapes, remedy)
        self._slots, self._more = [Slot(region) for region in regions[:count]], regions[count:]

    def warm_up(self) -> None:
        """A driver may put off compiling until a kernel's first launch, which would then be timed."""
        slot, ones = self._slots[0].region, np.ones((1, 1))
        ready = self.device.upload(ones, self._lower) + self.device.upload(ones, slot)
        self.device.subtract_product(slot, self._lower, self._lower, (1, 1), 1, ready)
        self.device.finish()

    def _strips(self) -> Iterator[tuple[slice, slice, Slot]]:
        """Each one's columns in the matrix, the same among the device's, and its slot."""
        for left, slot in zip(range(self.first, self.width, self._strip), itertools.cycle(self._slots)):
            right = min(left + self._strip, self.width)
            yield slice(left, right), slice(left - self.first, right - self.first), slot

    @abstractmethod
    def take_from(self, first: int, top: int) -> None:
        """Moves the boundary to that column. Rows above `top` are final, and with the host."""

    @abstractmethod
    def update(self, panel: Panel) -> None:
        """Swaps and updates its columns, and returns when that is done."""


class CpuCentric(Offload):
    """The matrix lives with the host. At every step each strip goes to the device under its block of U, and back."""

    def __init__(self, device: Device, matrix: Matrix, options: Options) -> None:
        remedy = "Use a smaller --strip, --block or --size."
        super().__init__(device, matrix, options, options.block + len(matrix.data), remedy=remedy)

    def take_from(self, first: int, top: int) -> None:
        self.first = first

    def update(self, panel: Panel) -> None:
        device = self.device
        has_lower = device.upload(panel.lower, self._lower)
        upper = panel.swap_on_host(slice(self.first, self.width), self.matrix.grid.device_column)
        for columns, among_own, slot in self._strips() if len(panel.lower) else ():
            strip, there = self.matrix.data[panel.below :, columns], slot.region.at(panel.width, 0)
            ready = device.upload(upper[:, among_own], slot.region, slot.busy) + device.upload(strip, there, slot.busy)
            done = device.subtract_product(there, self._lower, slot.region, strip.shape, panel.width, has_lower + ready)
            slot.busy = device.download(strip, there, done)
        device.finish()


class DeviceCentric(Offload):
    """Its columns stay on the device. Only L, the rows that the pivots touch, and columns that change sides travel."""

    def __init__(self, device: Device, matrix: Matrix, options: Options) -> None:
        most_touched, remedy = 2 * options.block, "Use --mode cpu, more ranks with a card each, or a smaller --size."
        shapes = matrix.data.shape, (most_touched, matrix.data.shape[1]), (1, most_touched), (1, most_touched)
        super().__init__(device, matrix, options, most_touched, *shapes, remedy=remedy)
        self._resident, self._packed, self._touched, self._displaced = self._more

    def warm_up(self) -> None:
        super().warm_up()
        ready = self.device.upload(np.zeros((1, 1), np.int64), self._touched)
        for kernel in ("scatter_rows", "gather_rows"):
            self.device.move_rows(kernel, self._slots[0].region, self._resident, self._touched, (1, 1), ready)
        self.device.finish()

    def take_from(self, first: int, top: int) -> None:
        left, right = sorted((first, self.first))
        copy = self.device.upload if first < self.first else self.device.download
        copy(self.matrix.data[top:, left:right], self._resident.at(top, left))
        self.device.finish()
        self.first = first

    def update(self, panel: Panel) -> None:
        device, touched = self.device, np.empty((len(panel.touched), self.width - self.first))
        ready, own = device.upload(panel.touched[None], self._touched), self._resident.at(0, self.first)
        done = device.move_rows("gather_rows", self._packed, own, self._touched, touched.shape, ready)
        arrived = device.download(touched, self._packed, done)
        common = device.upload(panel.lower, self._lower) + device.upload(panel.displaced[None], self._displaced)
        for event in arrived:
            event.wait()
        swapped = panel.exchange(touched, slice(self.first, self.width), self.matrix.grid.device_column)
        for columns, among_own, slot in self._strips() if len(panel.lower) else ():
            strip, width = self._resident.at(0, columns.start), columns.stop - columns.start
            ready = common + device.upload(swapped[:, among_own], slot.region, slot.busy)
            rows, shape = slot.region.at(panel.width, 0), (len(panel.displaced), width)
            ready = device.move_rows("scatter_rows", rows, strip, self._displaced, shape, ready)
            below, shape = strip.at(panel.below, 0), (len(panel.lower), width)
            slot.busy = device.subtract_product(below, self._lower, slot.region, shape, panel.width, ready)
        device.finish()


OFFLOADS: dict[str, type[CpuCentric | DeviceCentric]] = {"cpu": CpuCentric, "device": DeviceCentric}
