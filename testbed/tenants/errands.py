"""Does what each line of its input names on an OpenCL device, and prints how many seconds that took."""

import ctypes
import sys
import time
from ctypes import c_size_t, c_uint64

from devices import OpenCl, check

device, buffers = OpenCl(float(sys.argv[1])), {}


def run(kernel_ms, count, times):
    """So many times, it launches `count` kernels and waits for them."""
    for _ in range(int(times)):
        device.run(kernel_ms, int(count))


def move(mebibytes, directions="up,down"):
    if (size := int(mebibytes * 2**20)) not in buffers:
        buffer = device.make("Buffer", device.context, c_uint64(0), c_size_t(size), None)
        buffers[size] = buffer, ctypes.create_string_buffer(size)
    calls = {"up": device.cl.clEnqueueWriteBuffer, "down": device.cl.clEnqueueReadBuffer}
    for direction in directions.split(","):
        buffer, host = buffers[size]
        check(calls[direction](device.queue, buffer, 1, c_size_t(0), c_size_t(size), host, 0, None, None))


for line in sys.stdin:
    name, *words = line.split()
    began = time.perf_counter()
    {"run": run, "move": move}[name](*(word if word[0].isalpha() else float(word) for word in words))
    print(time.perf_counter() - began, flush=True)
