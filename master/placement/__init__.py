"""Where a request fits, and where it fits best. Numbers in, numbers out: no I/O and no clock."""
