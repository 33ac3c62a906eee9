"""Which OpenCL device a rank takes, and the shape of tile that suits it."""

import contextlib
from dataclasses import asdict, dataclass

import pyopencl as cl

from .options import Refused


@dataclass(frozen=True)
class Tile:
    """The parameters of update_tiled in kernels.cl."""

    group_x: int
    group_y: int
    item_rows: int
    item_vectors: int
    lanes: int
    tile_depth: int

    @property
    def height(self) -> int:
        return self.group_y * self.item_rows

    @property
    def width(self) -> int:
        return self.group_x * self.item_vectors * self.lanes

    @property
    def local_bytes(self) -> int:
        return 8 * (self.height * (self.tile_depth + 1) + self.tile_depth * self.width)

    def definitions(self) -> list[str]:
        return [f"-D{name.upper()}={value}" for name, value in asdict(self).items()]


GPU_TILE = Tile(16, 16, 4, 2, 2, 16)  # in 17 KiB of local memory, so that several groups fit on a compute unit
CPU_TILE = Tile(8, 16, 4, 2, 4, 128)  # whole AVX registers, and few barriers, which a CPU pays dearly for


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def tile_for(device: cl.Device) -> Tile:
    return CPU_TILE if is_cpu(device) and device.local_mem_size >= CPU_TILE.local_bytes else GPU_TILE


def installed() -> list[cl.Device]:
    found: list[cl.Device] = []
    with contextlib.suppress(cl.Error):  # "none" is an error in OpenCL
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return found


def choose(devices: list[cl.Device], wanted: str, local_rank: int) -> cl.Device:
    """The ranks of a host take its GPUs in turn, or its CPU devices if it has no GPU."""
    if not devices:
        raise Refused("there is no OpenCL device. Install your card's OpenCL driver, or pocl-opencl-icd for the CPU.")
    named = [device for device in devices if wanted.lower() in device.name.lower()]
    if not named:
        raise Refused(f'--device: no device has "{wanted}" in its name. There is {_names(devices)}.')
    able = [device for device in named if "cl_khr_fp64" in device.extensions.split()]
    if not able:
        raise Refused(f"{_names(named)} lacks double precision (cl_khr_fp64), which HPL's check needs.")
    best = [device for device in able if not is_cpu(device)] or able
    return best[local_rank % len(best)]


def _names(devices: list[cl.Device]) -> str:
    return ", ".join(dict.fromkeys(device.name for device in devices))
