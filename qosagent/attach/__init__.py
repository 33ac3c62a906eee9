"""From a unit, a cgroup path or a pid to the cgroups that hold the workload."""
