"""Solves Ax = b in the manner of HPL: panels on the CPU, and updates shared with an OpenCL device, across MPI ranks."""
