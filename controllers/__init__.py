"""Control laws and allocators: numbers in, numbers out. No I/O and no clock."""
