"""One host's life with the agent and then the master, from install to uninstall. Runs in the guest, in this order."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qosagent.ctl.client import Client
from qosagent.master_client import MasterClient
from testbed import forked
from testbed.guide import Guide
from testbed.lax_master import LaxMaster
from testbed.sandbox import ROOT
from testbed.waiting import until

assert Path("/job/script").exists(), "this changes the whole host, so it runs in the guest only"

API, BATCH = ROOT / "system.slice/api.service", ROOT / "jobs.slice/batch.service"
SPIN = "/bin/sh -c 'while :; do :; done'"
UNITS = {
    "api.service": "ExecStart=/usr/bin/python3 -S /opt/tenants/service.py 15 --cost 20 --phase 3000\nUser=nobody\n"
    "Environment=QOS_STATSD=/run/qosagent/public/statsd.sock\nCPUWeight=50\nCPUAffinity=1",
    "batch.service": f"ExecStart={SPIN}\nSlice=jobs.slice\nCPUWeight=300\nCPUQuota=90%\nCPUAffinity=1",
    "plain.service": "ExecStart=/bin/sleep 3000\nSlice=plain.slice",
    "session.service": "ExecStart=/bin/sh -c 'sleep 3000 & sleep 3001 & wait'\nSlice=plain.slice",
    "guarded.service": "ExecStart=/bin/sleep 3000",
    "wrapper.service": "Type=oneshot\nExecStart=/bin/true\nRemainAfterExit=yes",
}
CONFIG = "never_touch: [/system.slice/guarded.service]\nnet: {interfaces: {up0: {capacity: 100mbit}}}\n"
CONFIG += "gpu: {backend: nvml}\n"  # loading PoCL at every start takes too long here
UPLINK = """ip netns add peer && ip link add up0 up type veth peer name eth0 netns peer &&
ip addr add 10.1.0.1/24 dev up0 && ip -n peer addr add 10.1.0.2/24 dev eth0 && ip -n peer link set eth0 up"""
RUN = "systemd-run --quiet --collect --property DefaultDependencies=no"
BYSTANDERS = [ROOT / "system.slice/dbus.service", ROOT / "system.slice/job.service"]
SPARED = [ROOT / "init.scope", ROOT / "system.slice/guarded.service"]
ANA = ROOT / "user.slice/user-4001.slice"
originals = {}
ask = Client("/run/qosagent/agent.sock").ask  # qosctl takes seconds to start here


def sh(command, code=0):
    """A lone qosctl command of the commonest kinds is a fork of this process. All others run the installed copy."""
    is_lone = re.fullmatch(r"qosctl (set-sla|status|changes|report)[^;&|<>$]*", command)
    words = shlex.split(command) if is_lone else ["sh", "-c", command]
    done = subprocess.run(words, capture_output=True, text=True, **forked.options(words))
    journal = "" if done.returncode == code else subprocess.getoutput("journalctl -u 'qos*' -n 40 -o cat")
    assert done.returncode == code, f"{command}\n{done.stdout}{done.stderr}{journal}"
    return done.stdout + done.stderr


@pytest.fixture
def unloaded():
    """For tests that need neither the service nor the hog, which cost the host a whole core."""
    sh("systemctl stop api batch")


def install(flags=""):
    """On one CPU, since emulated ones are slow to wake each other."""
    sh("systemctl stop api batch")  # which would take half of the emulator
    offline = "PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_COMPILE=0"
    sh(f"{offline} taskset -c 0 scripts/install {flags} /root/wheels/qosagent-*.whl")
    sh("systemctl start api batch")


def values():
    folders = (API, BATCH, API.parent, BATCH.parent, ROOT / "plain.slice", *BYSTANDERS, *SPARED)
    names = ("cpu.weight", "cpu.idle", "cpu.max", "cgroup.subtree_control")
    found = {f"{folder}/{name}": (folder / name).read_text() for folder in folders for name in names}
    return found | {"shaping": sh("tc qdisc; nft list tables")}


def pressure_s(folder):
    return int((folder / "cpu.pressure").read_text().split()[4].removeprefix("total=")) / 1e6


def usage_s(folder):
    return int((folder / "cpu.stat").read_text().split()[1]) / 1e6


def measure():
    """The service's wait for each second that it ran, and the batch job's cores, as the kernel counts them."""
    before = pressure_s(API), usage_s(API), usage_s(BATCH)
    time.sleep(3)
    return (pressure_s(API) - before[0]) / (usage_s(API) - before[1]), (usage_s(BATCH) - before[2]) / 3


def await_the_sla():
    seen = []

    def holds():
        seen.append(measure())
        return seen[-1][0] < 0.25 and seen[-1][1] > 0.3 and (BATCH / "cpu.idle").read_text() == "1\n"

    until(holds, lambda: f"the SLA: {seen} {sh('qosctl status; qosctl changes')}")


def status(name):
    return ask("status", name=name)["workloads"][0]


def rows():
    return {workload["name"]: workload for workload in ask("status")["workloads"]}


def put(name, attach, **rest):
    ask("put", specs=[{"name": name, "attach": attach, **rest}])


def read(path):
    """Empty while the file's controller is off."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def await_file(path, text):
    until(lambda: text in read(path), lambda: f"{text} in {path}: {read(path)} {sh('qosctl status')}", every_s=0.2)


def exposure(unit):
    return float(sh(f"systemd-analyze security {unit}").splitlines()[-1].split(": ")[1].split()[0])


def agent_pid():
    return int(sh("systemctl show --value -p MainPID qosagent"))


def test_unmanaged_the_service_waits():
    shutil.copytree("testbed/tenants", "/opt/tenants")
    for name, text in UNITS.items():
        Path("/etc/systemd/system", name).write_text(f"[Unit]\nDefaultDependencies=no\n[Service]\n{text}\n")
    sh(f"chmod -R a+rX /opt/tenants && systemctl daemon-reload && systemctl start dbus {' '.join(UNITS)}")
    originals.update(values())
    until(lambda: measure()[0] > 0.6)


def test_it_installs_and_starts():
    os.makedirs("/etc/qosagent")
    Path("/etc/qosagent/agent.yaml").write_text(CONFIG)
    sh(UPLINK)
    originals.update(values())
    install()
    assert sh("systemctl is-active qosagent; systemctl is-enabled qosagent").split() == ["active", "enabled"]
    assert "warn" not in sh("qosctl doctor")
    assert exposure("qosagent") <= 4.5  # with CAP_SYS_ADMIN, to enter containers


def test_an_sla_on_a_unit_holds():
    sh("qosctl set-sla batch --unit batch --best-effort")
    sh("qosctl set-sla api --unit api.service --p90 300ms")
    await_the_sla()
    until(lambda: status("api")["state"] == "met")
    await_file(BATCH / "cpu.max", "90000 100000")  # one slow moment of the emulator earns it a quota for a while


def test_it_holds_through_a_restart_of_the_units():
    sh("systemctl restart api batch")
    await_the_sla()
    until(lambda: status("api")["state"] == "met")


def test_it_holds_through_a_daemon_reload_and_a_change_of_property():
    sh("qosctl set-sla plain --unit plain --cpu-max 0.5")
    sh("systemctl daemon-reload && systemctl set-property --runtime batch CPUWeight=400")
    originals[f"{BATCH}/cpu.weight"] = "400\n"
    await_the_sla()
    until(lambda: sh(f"cat {ROOT}/plain.slice/plain.service/cpu.max || true") == "50000 100000\n")
    assert "was overwritten" in sh("journalctl -u qosagent -o cat")


def test_a_catch_all_makes_the_rest_of_the_host_best_effort():
    sh("qosctl set-sla rest --cgroup '*' --best-effort")
    for folder in BYSTANDERS:
        await_file(folder / "cpu.idle", "1")
    spared = [*SPARED, API, API.parent, API.parent / "qosagent.service"]
    assert [read(folder / "cpu.idle") for folder in spared] == ["0"] * len(spared)


def test_a_killed_agent_is_undone_and_then_comes_back():
    public, pid = Path("/run/qosagent/public").stat().st_ino, agent_pid()
    os.kill(pid, 9)
    until(lambda: values() == originals, lambda: f"the originals: {values()}", every_s=0.2)
    until(lambda: sh("systemctl is-active qosagent || true") == "active\n" and agent_pid() != pid, every_s=1)
    await_the_sla()
    await_file(API.parent / "dbus.service/cpu.idle", "1")
    assert Path("/run/qosagent/public").stat().st_ino == public
    ask("remove", name="rest")


@pytest.mark.slow
def test_what_must_never_be_throttled_is_refused(unloaded):
    for target, said in [
        ("--cgroup /", "root cgroup"),
        ("--cgroup /sys/fs/cgroup", "root cgroup"),
        ("--pid 1", "PID 1"),
        ("--unit init.scope", "PID 1"),
        ("--pid 2", "kernel thread"),
        (f"--pid {agent_pid()}", "agent itself"),
        (f"--pid {max(map(int, os.listdir(f'/proc/{agent_pid()}/task')[:3]))}", "is a thread of"),
        ("--unit qosagent", "agent itself"),
        ("--unit system.slice", "agent itself"),
        ("--unit guarded", "never_touch"),
    ]:
        assert said in sh(f"qosctl set-sla x {target} --cpu-max 0.1", code=1)


@pytest.mark.slow
def test_a_unit_with_nothing_in_it_says_so(unloaded):
    assert "protects nothing" in sh("qosctl set-sla wrapper --unit wrapper --stall 5%")
    assert "there is no unit typo.service" in sh("qosctl set-sla wrapper --unit typo")


def test_run_uses_a_scope(unloaded):
    shown = sh(
        "qosctl run job --cpu-max 0.3 -- sh -c 'cat /sys/fs/cgroup$(cut -d: -f3 /proc/$$/cgroup)/cpu.max; exit 5'", 5
    )
    assert shown == "30000 100000\n"
    until(lambda: "job" not in sh("qosctl status") and "qos-job" not in sh("systemctl list-units --all"))


@pytest.mark.slow
def test_a_process_taken_out_of_a_unit_still_stops_with_it(unloaded):
    pid = int(sh("pgrep -fx 'sleep 3001'"))
    sh(f"qosctl set-sla one --pid {pid} --cpu-max 0.2 && systemctl daemon-reload")
    until(lambda: sh(f"cat {ROOT}/plain.slice/session.service/qos-one-{pid}/cpu.max || true") == "20000 100000\n")
    sh("systemctl stop session")
    until(lambda: not Path(f"/proc/{pid}").exists() and not (ROOT / "plain.slice/session.service").exists())


def uplink_mbits(way):
    def counter():
        return int(Path(f"/sys/class/net/up0/statistics/{way}_bytes").read_text()), time.monotonic()

    before, _, after = counter(), time.sleep(2), counter()
    return (after[0] - before[0]) * 8e-6 / (after[1] - before[1])


@pytest.mark.slow
def test_a_units_traffic_is_shaped_both_ways_through_a_restart_with_fq_codel_leaves(unloaded):
    run, client = "systemd-run --property DefaultDependencies=no --unit", "iperf3 --client 10.1.0.2 --time 600 -b 20M"
    for port in (1, 2):
        sh(f"{run} sink{port} --property NetworkNamespacePath=/run/netns/peer iperf3 --server --port {port}")
    until(lambda: sh("ip netns exec peer ss -Hltn").count("LISTEN") == 2)
    sh(f"{run} copy --property Restart=always {client} --port 1")
    sh("qosctl set-sla copy --unit copy --net-max 4mbit --net-ingress-max 2mbit --io-max 1MB/s")
    for command in ("true", "systemctl restart copy"):
        sh(command)
        until(lambda: 3.2 < uplink_mbits("tx") < 4.6, lambda: f"the cap: {uplink_mbits('tx')} {status('copy')}")
    leaves = [qdisc["kind"] for qdisc in json.loads(sh("tc -j qdisc show dev up0")) if not qdisc.get("root")]
    assert len(leaves) >= 2 and set(leaves) == {"fq_codel"}
    assert "+io" in sh("qosctl changes")

    sh(f"systemctl stop copy && {run} fetch {client} --port 2 --reverse")
    sh("qosctl remove copy && qosctl set-sla fetch --unit fetch --net-ingress-max 2mbit")
    until(lambda: 1.6 < uplink_mbits("rx") < 2.4, lambda: f"the cap: {uplink_mbits('rx')} {status('fetch')}")
    assert "dropping" not in status("fetch")["reason"]
    sh("systemctl stop fetch sink1 sink2")


@pytest.mark.slow
def test_the_drop_in_puts_a_unit_under_its_gpu_cap_and_the_sandbox_lets_opencl_be_listed(unloaded):
    config = Path("/etc/qosagent/agent.yaml")
    config.write_text(CONFIG.replace("nvml", "opencl"))
    sh("cp -r /job/cuda /opt/cuda && chmod -R a+rX /opt/cuda && systemctl kill -s HUP --kill-who=main qosagent")
    Path("/etc/systemd/system/model.service").write_text(
        "[Unit]\nDefaultDependencies=no\n[Service]\nType=oneshot\nUser=nobody\nStandardOutput=file:/run/filled\n"
        "Environment=LD_LIBRARY_PATH=/opt/cuda STANDIN_TIMELINE=/dev/shm/timeline\n"
        "ExecStart=/bin/sh -c 'sleep 3; exec /opt/cuda/tenant --fill-mib 100'\n"
    )
    until(lambda: json.loads(sh("qosctl status --json"))["gpus"], lambda: sh("qosctl doctor"))
    printed = sh("systemctl daemon-reload && qosctl set-sla model --unit model --gpu-memory 350Mi")
    drop_in = Path(re.search(r"save this as (\S+),", printed)[1])
    drop_in.parent.mkdir()
    drop_in.write_text(printed[printed.index("# For GPU") :])
    assert "LD_PRELOAD=/opt/qosagent/libqosgpu.so" in printed
    assert sh("systemctl daemon-reload && systemctl start model && cat /run/filled") == f"{350 << 20} {300 << 20} 2\n"
    shutil.rmtree(drop_in.parent)
    config.write_text(CONFIG)


def test_a_log_in_a_home_folder_is_read_from_inside_the_sandbox(unloaded):
    Path("/home/job.log").touch(0o600)
    os.chown("/home/job.log", 12345, 12345)
    sh("qosctl set-sla plain --rate 0.01 --log /home/job.log --pattern done")
    until(lambda: sh("echo done >> /home/job.log") or status("plain")["observed"]["rate"])


@pytest.mark.slow
def test_a_glob_caps_a_templates_units_each_or_together_and_their_io_is_reported(unloaded):
    disk = sh("truncate -s 8M /run/disk && losetup --find --show /run/disk").strip()
    one, two = (ROOT / f"system.slice/system-worker.slice/worker@{n}.service" for n in (1, 2))
    sh(f"{RUN} --unit worker@1 sleep 3000")
    sh("qosctl set-sla workers --unit 'worker@*' --each --cpu-max 0.4 --io-max 4MB/s")
    write = f"dd if=/dev/zero of={disk} bs=1M count=4 oflag=direct"
    sh(f"{RUN} --unit worker@2 sh -c 'until [ -e /run/write ]; do sleep 1; done; {write}; exec sleep 3000'")
    for unit in (one, two):
        await_file(unit / "cpu.max", "40000 100000")
        await_file(unit / "io.max", "rbps=4000000 wbps=4000000")
    assert rows()["workers.worker-2.service"]["matched_by"].startswith("workers")

    Path("/run/write").touch()
    await_file(two / "io.stat", f"wbytes={4 << 20}")

    def reported():
        report = json.loads(sh("qosctl report workers.worker-2.service --json"))
        return sum(row["io_bytes"] for row in report["rows"])

    assert until(lambda: (found := reported()) >= 4 << 20 and found) < 5 << 20

    def total(name, pattern):
        return sum(int(found[1]) if (found := re.search(pattern, read(u / name))) else 1e9 for u in (one, two))

    put("workers", {"unit": "worker@*"}, cpu={"max": 0.4}, io={"max": "4MB/s"})
    until(lambda: total("cpu.max", r"^(\d+)") <= 40_000, lambda: sh("qosctl changes"))
    until(lambda: total("io.max", r"wbps=(\d+)") <= 4e6, lambda: sh("qosctl changes"))
    ask("remove", name="workers")
    assert [read(unit / "io.max") + read(unit / "cpu.max").removeprefix("max 100000") for unit in (one, two)] == [
        "",
        "",
    ]
    sh(f"systemctl stop system-worker.slice && losetup --detach {disk}")


def as_ana(command, code=0):
    """In a login of its own, made by PAM and logind."""
    return sh(f"runuser --login ana --command {shlex.quote(command)}", code)


@pytest.fixture(scope="module")
def ana():
    """One login stays open, so that her slice does."""
    os.symlink("/dev/null", "/etc/systemd/system/user@4001.service")  # her own systemd would be slow to start
    sh("useradd --create-home --uid 4001 --shell /bin/bash ana && systemctl start systemd-logind")
    login = subprocess.Popen(["runuser", "--login", "ana", "--command", "exec cat"], stdin=subprocess.PIPE)
    until(lambda: list(ANA.glob("session-*.scope")))
    yield
    login.communicate()


@pytest.mark.slow
def test_discovers_lines_attach_a_unit_and_a_login(unloaded, ana):
    found = {row["what"]: row for row in json.loads(sh("qosctl discover --json"))["found"]}
    assert not found["guarded.service"]["command"] and not found["qosagent.service"]["command"]
    assert found["ana"]["kind"] == "login"
    for what in ("dbus.service", "ana"):
        sh(found[what]["command"])
        until(lambda name=found[what]["name"]: status(name)["state"] == "no-target")
    ask("remove", name=found["dbus.service"]["name"])
    put(found["ana"]["name"], {"user": "ana"}, cpu={"max": 1.5})
    await_file(ANA / "cpu.max", "150000 100000")


@pytest.mark.slow
def test_a_user_runs_her_own_job_inside_her_login_and_is_refused_the_rest(unloaded, ana):
    Path("/home/secret.log").touch(0o600)
    job = "cat /proc/self/cgroup; until [ -e /run/enough ]; do echo step >> train.log; sleep 0.5; done"
    flags = "--cpu-max 0.5 --rate 0.1 --log train.log --pattern step"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(as_ana, f"touch train.log; qosctl run train {flags} -- sh -c '{job}'")
        try:
            until(lambda: running.done() or rows().get("train", {}).get("observed", {}).get("rate"), rows, every_s=0.5)
            assert not running.done(), running.result()
            [folder] = ANA.glob("session-*.scope/qos-train-*")
            await_file(folder / "cpu.max", "50000 100000")
            assert status("train")["owner"] == "ana"
            # All in one login, and at once.
            refusals = {
                "set-sla train --priority 101": "max_priority",
                "set-sla ana --cpu-max 2": "someone else's",
                f"set-sla other --pid {os.getpid()}": "you have no process",
            }
            said = as_ana("".join(f"qosctl {words} 2>&1; echo =$?; " for words in refusals)).split("=1\n")
            assert all(why in text for why, text in zip(refusals.values(), said[:-1], strict=True)), said
            as_ana("qosctl set-sla train --log /home/secret.log")
            until(lambda: "denied" in status("train")["reason"], lambda: status("train"), every_s=0.5)
        finally:
            Path("/run/enough").touch()
    assert f"0::/{folder.relative_to(ROOT)}\n" in running.result()
    until(lambda: "train" not in rows() and not folder.parent.exists())
    assert read(ANA / "cpu.max") == "150000 100000"
    ask("remove", name="ana")
    assert read(ANA / "cpu.max") in ("", "max 100000")


@pytest.mark.slow
def test_the_guide_for_a_lab(unloaded, ana, tmp_path):
    Path("/home/ana/sweep.py").write_text(
        "import os\nos.system('cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.idle')"
    )
    sweep = "qosctl run sweep --best-effort -- python3 sweep.py"
    guide = Guide(
        "lab", tmp_path, {sweep: f"runuser --login ana --command '{sweep}'", "max: 16": "max: 1", "16Gi": "350Mi"}
    )
    guide.run_to("systemctl reload")
    until(lambda: rows().get("logins.user-4001.slice", {}).get("tenant") == "vision", rows, every_s=0.5)
    # The stand-in for CUDA, started with nothing but what the login gives it, meets the tenant's cap.
    fill = "LD_LIBRARY_PATH=/opt/cuda STANDIN_TIMELINE=/dev/shm/anas /opt/cuda/tenant --fill-mib 100"
    assert as_ana(fill) == f"{350 << 20} {300 << 20} 2\n"
    assert guide.run_to("sweep.py") == "1\n"
    guide.run_to("usage.csv")
    usage = {row["tenant"]: row for row in csv.DictReader((tmp_path / "usage.csv").read_text().splitlines())}
    assert float(usage["vision"]["cpu_seconds"]) > 0
    guide.finish()
    Path("/etc/qosagent/agent.yaml").write_text(CONFIG)


@pytest.mark.slow
def test_launched_work_is_outside_the_sandbox_has_its_limits_and_outlives_the_agent(unloaded):
    master, config = LaxMaster(), Path("/etc/qosagent/agent.yaml")
    config.write_text(f"{CONFIG}master: {{url: '{master.url}', allow_launch: true}}\n")
    sh("umask 077 && echo any > /etc/qosagent/token && systemctl kill -s HUP --kill-who=main qosagent")
    script = "touch ran /tmp/ran && grep Seccomp: /proc/self/status && until [ -e /run/go ]; do sleep 1; done"
    run = {"command": ["sh", "-c", f"{script}; exec tail /dev/zero"]}
    master.assign("greedy", {"run": run, "memory": "32Mi", "cpu": {"max": 0.9}})
    assert until(lambda: master.log("greedy"), lambda: master.progress).split() == ["Seccomp:", "0"]
    scope = ROOT / "system.slice/qos-greedy:1.scope"
    until(lambda: sh(f"cat {scope}/memory.max {scope}/cpu.max || true") == f"{32 << 20}\n90000 100000\n")
    sh("systemctl restart qosagent && touch /run/go")
    assert master.await_phase("greedy", "failed", "out of memory")["exit_code"] == 137
    until(lambda: "qos-greedy" not in sh("systemctl list-units --all") and not Path("/var/lib/qosagent-work").exists())
    config.write_text(CONFIG)
    sh("rm /etc/qosagent/token && systemctl kill -s HUP --kill-who=main qosagent")
    master.close()


@pytest.mark.slow
def test_a_reload_reports_a_bad_file_and_an_upgrade_that_adds_the_master_keeps_the_slas():
    Path("/etc/qosagent/workloads.d/bad.yaml").write_text("name: bad\ncpu: {max: lots}\n")
    pid = agent_pid()
    sh("systemctl reload qosagent", code=1)
    assert agent_pid() == pid
    Path("/etc/qosagent/workloads.d/bad.yaml").unlink()
    sh("mkdir /etc/qosmaster && umask 077 && echo a key > /etc/qosmaster/tls.key")
    install("--master")
    assert agent_pid() != pid
    assert len(list(Path("/opt/qosagent").glob("env-*"))) == 1
    await_the_sla()


@pytest.mark.slow
def test_the_master_runs_unprivileged_is_lent_its_key_and_admits_a_workload():
    assert sh("systemctl is-active qosmaster; systemctl is-enabled qosmaster").split() == ["active", "enabled"]
    assert exposure("qosmaster") < 2
    process = Path("/proc", sh("systemctl show --value -p MainPID qosmaster").strip())
    uid = int(re.search(r"Uid:\s+(\d+)", (process / "status").read_text())[1])
    key = "/run/credentials/qosmaster.service/tls.key"
    assert uid and sh(f"nsenter --mount --target {process.name} --setuid {uid} cat {key}") == "a key\n"

    master = MasterClient("http://127.0.0.1:9467", "/var/lib/qosmaster/admin-token")
    master.call("GET", "/healthz")
    master.call("PUT", "/v1/nodes/n1", {"capacity": {"cpu": 2, "memory": "1Gi"}})
    assert master.call("POST", "/v1/workloads", {"name": "room", "cpu": {"min": 1}})["node"] == "n1"
    assert sh("qosctl delete room") == "room deleted\n"  # with the default URL and token file


@pytest.mark.slow
def test_the_node_lends_its_device_as_the_docs_say_and_a_restart_of_the_agent_ends_no_loan(unloaded):
    config = Path("/etc/qosagent/agent.yaml")
    sh("umask 077 && qosctl token create here --role node --node here > /etc/qosagent/token")
    lends = CONFIG.replace("backend: nvml", "backend: opencl, serve: '0.0.0.0:9470'")
    config.write_text(lends + "node: here\nmaster: {url: 'http://127.0.0.1:9467'}\n")
    sh("systemctl reload qosagent")
    master = MasterClient("http://127.0.0.1:9467", "/var/lib/qosmaster/admin-token")
    until(lambda: any(node["capacity"].get("gpus") for node in master.call("GET", "/v1/nodes")["items"]), every_s=1)
    assert "lent at 0.0.0.0:9470" in sh("qosctl doctor || true")
    script = "clinfo --list; systemctl list-units 'qos-look*'; systemctl restart qosagent; clinfo --list"
    printed = sh(f'qosctl run look --gpu-remote --gpu-min 30% -- sh -c "{script}"')
    assert printed.count("Device #0") == 2 and "qos-look:" in printed, printed
    until(lambda: "qos-look" not in sh("systemctl list-units --all"))
    config.write_text(CONFIG)
    sh("rm /etc/qosagent/token && systemctl reload qosagent")


def test_after_a_stop_every_value_is_the_original():
    sh("systemctl start api batch")
    put("rest", {"cgroup": "*"}, best_effort=True)
    await_file(API.parent / "dbus.service/cpu.idle", "1")
    sh("systemctl stop qosagent")
    assert values() == originals
    assert "Traceback" not in sh("journalctl -u 'qos*' -o cat")


def test_it_uninstalls_while_running_and_leaves_nothing():
    had_the_master = Path("/etc/systemd/system/qosmaster.service").exists()
    sh("systemctl start qosagent")
    until(lambda: values() != originals)
    sh("qosctl login-snippet > /etc/profile.d/qosagent.sh && scripts/install --uninstall")
    assert not Path("/etc/profile.d/qosagent.sh").exists()
    assert values() == originals
    assert "api" in Path("/var/lib/qosagent/workloads.json").read_text()
    assert Path("/var/lib/qosmaster/admin-token").exists() == had_the_master
    sh("scripts/install --purge")
    assert sh("find /etc/systemd /usr/local/bin /opt /run /etc /var/lib -maxdepth 3 -name '*qos[acm]*'") == ""
