"""The kernel's cgroup file systems, v1 and v2."""
