# qosagent's configuration. Every key is optional, and this file may be absent.
# Keys are shown with their defaults, unless marked as examples. Reload with `systemctl reload qosagent`.

# An example; the default is the host name.
#node: gpu-07

# Holds agent.sock, and public/ with the sockets that workloads use.
#runtime_dir: /run/qosagent

# Holds the workloads, and the journal of original values.
#state_dir: /var/lib/qosagent

# An example. This group may use qosctl, which makes it as good as root. By default only root may.
#socket_group: qosadmin

# Where `qosctl run` makes cgroups on a host without systemd.
#cgroup_root: /qos

# Prometheus metrics, at /metrics; or `off`.
#metrics_listen: 127.0.0.1:9466

#tick: 100ms

# An example. These cgroups, what is in them and what contains them are never made a workload. Globs are allowed.
#never_touch: [/system.slice/ssh.service]

# An example. The CPUs that are shared out, and that `qosctl run` uses; the default is all.
#cpu: {cpus: "0"}

# An example. Only the interfaces named here are shaped. `capacity` is the narrowest point on the way out, and is
# the link speed by default. `policy` is sharing, or fair.
#net: {interfaces: {eth0: {capacity: 1gbit, policy: sharing}}}

# `backend` is auto, nvml, opencl or none. `policy` is credit, sla, fair-sla, enhanced-sla or fds.
# `serve` is the HOST:PORT, such as "0.0.0.0:9470", at which this node lends its devices to the master's pool.
#gpu: {backend: auto, policy: credit, reschedule: events, serve: null}

# An example. What is spare is shared by tenant first. A tenant that is not listed has weight 1, and an account that no
# tenant lists is a tenant of its own. A `max` caps all its workloads together; a `min` is what its users may reserve.
#tenants: {search: {weight: 2, users: [ada], cpu: {min: 1, max: 8}, gpu: {max: 50%, memory: 16Gi}}}

# Whether accounts without root may run and adjust their own jobs, and within what.
#users: {allow: true, max_priority: 100, max_workloads: 64}

# Docker and Podman. `sockets` is a list of paths; by default DOCKER_HOST and CONTAINER_HOST, or else the usual places.
# `labels` applies the label qosagent.io/sla, and `image_labels` also one that comes from the image.
#containers: {sockets: null, labels: true, image_labels: false, max_priority: 1000}

# An example. Where container engines look for devices, or `off`. With the default runtime_dir, it is /etc/cdi.
#cdi: {dir: /etc/cdi}

# An example. Cards other than GPUs, which containers and pods get whole.
#accelerators: {npu: {resource: example.com/npu, devices: ["/dev/accel/accel*"], libraries: [/opt/npu]}}

# An example. Follows this node's pods, and offers its cards to the kubelet. In a pod, leave `kubeconfig` out.
# kubernetes: {kubeconfig: /etc/qosagent/kubeconfig, namespaces: ["*"], max_priority: 100}

# An example. With `allow_launch`, the master may start programs here; `users` are the accounts that an administrator's
# workloads may name. A tenant's are in `users` under its name in `tenants`. `ca_file` is for a private authority.
# `runtimes`, `images`, `pull` and `mounts` govern `run.image`. `address` is where a gang's other ranks reach this node.
# With `allow_shell`, the master may open a shell in its workloads here, as their own accounts.
# master: {url: "https://master:9467", token_file: /etc/qosagent/token, labels: {zone: a}, allow_launch: false}
