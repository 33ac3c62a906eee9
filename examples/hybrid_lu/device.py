"""Every call to the device: buffers, copies that count their bytes, and kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .blas import pitch
from .choice import Tile
from .layout import padded
from .options import Options, Refused

ENTRY_BYTES = 8  # of a double, and of a row's index
ROW_GROUP, PLAIN_GROUP = (64, 1), (16, 8)  # fixed, since a driver may compile anew for each size of work-group

# A launch waits here for its turn on a shared device. pyopencl's own would hold the interpreter's lock meanwhile, and
# so stop the CPU's part of the update. This is the same function, from the loader that pyopencl is linked to.
_enqueue_kernel = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel


@dataclass(frozen=True)
class Region:
    """The part of a matrix on the device from a row and a column onwards."""

    buffer: cl.Buffer
    pitch: int
    row: int = 0
    column: int = 0

    def at(self, row: int, column: int) -> Region:
        return replace(self, row=self.row + row, column=self.column + column)

    def arguments(self) -> tuple[cl.Buffer, int, int]:
        return self.buffer, self.row * self.pitch + self.column, self.pitch


class Program:
    """The kernels, built once for any number of solves."""

    def __init__(self, device: cl.Device, tile: Tile) -> None:
        self.device, self.tile, self.context = device, tile, cl.Context([device])
        source = Path(__file__).with_name("kernels.cl").read_text()
        built = cl.Program(self.context, source).build(tile.definitions())
        self.kernels = {kernel.function_name: kernel for kernel in built.all_kernels()}


class Device:
    """One solve's use of it. Each call returns at once, with an event, unless the device is another's for now."""

    def __init__(self, program: Program, options: Options) -> None:
        self._program, self._is_tiled = program, options.uses("tiling")
        queues = [cl.CommandQueue(program.context) for _ in range(3 if options.uses("queues") else 1)]
        self._uploads, self._kernels, self._downloads = (queues * 3)[:3]
        self._pending: list[cl.Event] = []  # pyopencl waits for a copy whose event is dropped
        self.bytes_up = self.bytes_down = 0

    def allocate(self, shapes: Sequence[tuple[int, int]], remedy: str) -> list[Region]:
        device = self._program.device
        sizes = [max(rows, 1) * padded(columns) * ENTRY_BYTES for rows, columns in shapes]
        need = f"this rank needs {sum(sizes) / 2**20:.1f} MiB on {device.name}"
        if sum(sizes) > device.global_mem_size:
            raise Refused(f"{need}, and may have {device.global_mem_size / 2**20:.1f} MiB. {remedy}")
        if max(sizes) > device.max_mem_alloc_size:
            raise Refused(f"{need}, which allows {device.max_mem_alloc_size / 2**20:.1f} MiB in one piece. {remedy}")
        try:
            buffers = [cl.Buffer(self._program.context, cl.mem_flags.READ_WRITE, size) for size in sizes]
        except cl.MemoryError:
            raise Refused(f"{need}, and other ranks or programs have left less. {remedy}") from None
        return [Region(buffer, padded(columns)) for buffer, (_, columns) in zip(buffers, shapes, strict=True)]

    def upload(self, view: NDArray[Any], to: Region, after: Sequence[cl.Event] = ()) -> list[cl.Event]:
        self.bytes_up += view.nbytes
        return self._copy(view, to, after, is_upload=True)

    def download(self, view: NDArray[Any], source: Region, after: Sequence[cl.Event] = ()) -> list[cl.Event]:
        self.bytes_down += view.nbytes
        return self._copy(view, source, after, is_upload=False)

    def _copy(self, view: NDArray[Any], region: Region, after: Sequence[cl.Event], is_upload: bool) -> list[cl.Event]:
        if not view.size:
            return list(after)
        (height, width), queue = view.shape, self._uploads if is_upload else self._downloads
        span = as_strided(view, ((height - 1) * pitch(view) + width,), (ENTRY_BYTES,))  # pyopencl takes no gaps
        ends: tuple[Any, Any] = (region.buffer, span) if is_upload else (span, region.buffer)
        copy: Callable[..., cl.Event] = cl.enqueue_copy  # its declared types lack buffer_origin
        event = copy(
            queue,
            *ends,
            buffer_origin=(region.column * ENTRY_BYTES, region.row),
            host_origin=(0, 0),
            region=(width * ENTRY_BYTES, height),
            buffer_pitches=(region.pitch * ENTRY_BYTES,),
            host_pitches=(pitch(view) * ENTRY_BYTES,),
            wait_for=list(after),
            is_blocking=False,
        )
        return self._started(queue, event)

    def move_rows(
        self, kernel: str, packed: Region, matrix: Region, rows: Region, shape: tuple[int, int], after: list[cl.Event]
    ) -> list[cl.Event]:
        """`kernel` is gather_rows or scatter_rows."""
        arguments = (*packed.arguments(), *matrix.arguments(), rows.buffer, shape[1])
        return self._launch(kernel, arguments, shape, ROW_GROUP, ROW_GROUP, after)

    def subtract_product(
        self, c: Region, left: Region, right: Region, shape: tuple[int, int], depth: int, after: list[cl.Event]
    ) -> list[cl.Event]:
        arguments, tile = (*c.arguments(), *left.arguments(), *right.arguments(), *shape, depth), self._program.tile
        if not self._is_tiled:
            return self._launch("update_plain", arguments, shape, PLAIN_GROUP, PLAIN_GROUP, after)
        group, covered = (tile.group_x, tile.group_y), (tile.width, tile.height)
        return self._launch("update_tiled", arguments, shape, group, covered, after)

    def _launch(
        self,
        name: str,
        arguments: Sequence[cl.Buffer | int],
        shape: tuple[int, int],
        group: tuple[int, int],
        covered: tuple[int, int],
        after: list[cl.Event],
    ) -> list[cl.Event]:
        """Over `shape` rows and columns. A `group` of work-items, across and down, does `covered` entries."""
        if 0 in shape:
            return after
        kernel, event = self._program.kernels[name], ctypes.c_void_p()
        for number, argument in enumerate(arguments):
            kernel.set_arg(number, np.int64(argument) if isinstance(argument, int) else argument)
        items = [-(-length // step) * count for length, step, count in zip(shape[::-1], covered, group, strict=True)]
        status = _enqueue_kernel(
            ctypes.c_void_p(self._kernels.int_ptr),
            ctypes.c_void_p(kernel.int_ptr),
            2,
            None,
            (ctypes.c_size_t * 2)(*items),
            (ctypes.c_size_t * 2)(*group),
            len(after),
            (ctypes.c_void_p * len(after))(*(earlier.int_ptr for earlier in after)) if after else None,
            ctypes.byref(event),
        )
        if status or not event.value:
            raise Refused(f"{self._program.device.name} did not run {name}: OpenCL's error {status}.")
        return self._started(self._kernels, cl.Event.from_int_ptr(event.value, retain=False))

    def _started(self, queue: cl.CommandQueue, event: cl.Event) -> list[cl.Event]:
        queue.flush()  # OpenCL requires it before another queue waits for the event
        self._pending.append(event)
        return [event]

    def finish(self) -> None:
        if self._pending:
            cl.wait_for_events(self._pending)
        self._pending.clear()
