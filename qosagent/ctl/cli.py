"""The qosctl command."""

import importlib
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from qosagent import __version__, cli
from qosagent.ctl import flags, render
from qosagent.ctl.client import Client
from qosagent.ctl.local import SOCKET_HELP, name_argument, optional_name, with_agent
from qosagent.ctl.options import as_seconds, file_option, json_option, master_options, unset_option
from qosagent.model.errors import BadInput
from qosagent.model.wire import FAILING, Json, State

# Each is `command` in a module of its name.
_APART = ("discover", "explain", "report", "suggest", "test-signal", "login-snippet", "cdi", "container-flags")


class _Commands(click.Group):
    """Loads the larger commands, and those for the master with HTTP and TLS, only when one might be meant."""

    def _load(self) -> None:
        from qosagent.ctl.cluster import COMMANDS

        for command in COMMANDS:
            self.add_command(command)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in _APART:
            self.add_command(importlib.import_module(f"qosagent.ctl.{name.replace('-', '_')}").command, name)
        elif name not in self.commands:
            self._load()
        return super().get_command(context, name)

    def list_commands(self, context: click.Context) -> list[str]:
        self._load()
        return sorted({*super().list_commands(context), *_APART})


@click.group(cls=_Commands, context_settings=cli.SETTINGS)
@click.version_option(__version__)
@click.option("--socket", metavar="PATH", help=SOCKET_HELP)
@master_options
def qosctl(**_: str | None) -> None:
    """Sets and shows the SLAs that the agent on this host keeps, and the work that a master places.

    \b
    Examples:
      qosctl set-sla cache --unit redis-server.service --p99 2ms --probe redis://127.0.0.1
      qosctl set-sla backup --unit backup.service --best-effort
      qosctl status
      qosctl submit -f job.yaml && qosctl workloads
    """


def _ask_with_flags(client: Client, op: str, **arguments: object) -> Json:
    try:
        return client.ask(op, **arguments)
    except BadInput as error:
        raise BadInput(flags.with_flag_names(str(error))) from None


@qosctl.command("set-sla")
@name_argument
@flags.options(flags.ATTACH_FLAGS + flags.SLA_FLAGS)
@unset_option
@json_option
@with_agent
def set_sla(client: Client, name: str, unset: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Add a workload, or change what is given of an existing one.

    \b
    Examples:
      qosctl set-sla db --unit postgresql@16-main --stall 5%
      qosctl set-sla api --unit api.service --p99 20ms --probe http://127.0.0.1:8000/health
      qosctl set-sla api --p99 20ms --prometheus http://127.0.0.1:8000/metrics --metric request_seconds
      qosctl set-sla train --pid 4242 --rate 2 --log train.log --pattern 'step (\\d+)'
      qosctl set-sla web --container nginx --stall 5%
      qosctl set-sla batch --cgroup /batch --best-effort --cpu-max 4
      qosctl set-sla batch --unset cpu.max
      qosctl set-sla backup --unit backup.service --net-max 200mbit --io-max 50MB/s
      qosctl set-sla vm1 --net-device tap0 --net-min 100mbit --net-ingress-max 500mbit
    """
    fields = flags.given(values)
    found = client.ask("spec", name=name)
    old, expected = found["spec"], {name: found["spec"]}
    if found.get("is_a_users") and flags.changed(old, fields)["attach"] != old["attach"]:
        old, expected = None, {}  # the administrator takes the name, and nothing that the user wrote
    spec = flags.changed(old or {"name": name}, fields, unset)
    if old is None and "attach" not in spec and not fields.keys() & {"net.device", "net.address"}:
        raise BadInput(
            f"there is no workload {name} yet. Say what it is with --unit, --container, --cgroup, --pid or --user."
        )
    render.outcome(_ask_with_flags(client, "put", specs=[spec], expected=expected), as_json)


@qosctl.command()
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
@flags.options(flags.SLA_FLAGS)
@click.option("--no-gpu-shim", is_flag=True, help="Load nothing into the program. It then takes no GPU turns.")
@master_options
@with_agent
def run(client: Client, name: str, command: tuple[str, ...], no_gpu_shim: bool, **values: Any) -> None:
    """Run a program as a workload, in the foreground, and pass on its exit code.

    \b
    Examples:
      qosctl run build --best-effort -- make -j16
      qosctl run live --fps 30 -- ffmpeg -i in.mkv out.mp4
      qosctl run api --p99 20ms -- python serve.py      # reports to the socket in $QOS_STATSD
      qosctl run train --gpu-min 30% --gpu-memory 8Gi -- python train.py
      qosctl run solve --gpu-remote --gpu-min 30% -- ./solve     # on another node's device; needs no agent here
    """
    from qosagent.launch import program

    spec = flags.changed({"name": name}, flags.given(values))
    if shutil.which(command[0]) is None:
        raise BadInput(f"{command[0]} is not a program that can be run. Check its path and its permissions.")
    spec = program.with_default_signal(spec, list(command))
    if spec.get("gpu", {}).get("remote"):
        from qosagent.ctl.borrow import borrow

        spec, no_gpu_shim = borrow(client, spec), True  # the serving node gives the turns
    unmanaged: Json = {"workloads": [], "warnings": [], "statsd": ""}
    result = _ask_with_flags(client, "run", spec=spec) if spec else unmanaged
    unenforced = [
        f"{name}: {w['reason']}" for w in result["workloads"] if w["state"] in (State.UNENFORCED, State.PAUSED)
    ]
    unenforced += [f"{name}: without the shim, its gpu settings have no effect."] * (no_gpu_shim and "gpu" in spec)
    render.outcome({"workloads": [], "warnings": result["warnings"] + unenforced}, False)
    if no_gpu_shim:
        program.drop_shim()
    shim = {} if no_gpu_shim else result.get("gpu_environment", {})
    program.become(list(command), result["statsd"], "ffmpeg" in spec.get("signal", {}), shim)


@qosctl.command()
@file_option
@click.option("--check", is_flag=True, help="Only validate. Needs no agent.")
@json_option
@with_agent
def apply(client: Client, paths: tuple[str, ...], check: bool, as_json: bool) -> None:
    """Add or replace the workloads in a file: all of them, or none.

    \b
    Examples:
      qosctl apply -f workloads.yaml
      qosctl apply -f workloads.yaml --check --json      # prints them in canonical form
    """
    from qosagent import files

    documents = files.load_workloads([Path(path) for path in paths], anchor=not check)
    if not documents:
        raise BadInput(f"{paths[0]}: there is no workload in it. Write at least name: NAME.")
    specs = [workload.canonical() for workload, _ in documents]
    if not check:
        render.outcome(client.ask("put", specs=specs), as_json)
    elif as_json:
        render.print_json(specs)
    else:
        click.echo("valid: " + ", ".join(spec["name"] for spec in specs))


def _status_table(status: Json) -> str:
    if "user" in status:
        has_any = bool(status["workloads"])
        return render.status_table(status["workloads"]) if has_any else "You have no workloads. See qosctl run --help."
    owned = [w | {"reason": f"{w['reason']} (user {w['owner']})"} if w.get("owner") else w for w in status["workloads"]]
    return render.status_table(owned)


@qosctl.command()
@optional_name
@click.option("--check", is_flag=True, help="Exit with 1 if any is violated, no-signal or unenforced.")
@json_option
@with_agent
def status(client: Client, name: str | None, check: bool, as_json: bool) -> None:
    """Show each workload's state, and the reason for it.

    \b
    Examples:
      qosctl status
      qosctl status api --check --json
    """
    result = client.ask("status", name=name)
    if as_json:
        render.print_json(result)
    else:
        click.echo(_status_table(result))
        for line in [] if name else render.gpu_lines(result):
            click.echo(render.plain(line))
        if result["dry_run"]:
            click.echo("The agent is on a dry run, and changes nothing.")
    if check and any(workload["state"] in FAILING for workload in result["workloads"]):
        sys.exit(1)


@qosctl.command()
@click.option(
    "--interval", metavar="TIME", default="1s", show_default=True, callback=as_seconds, help="Between screens."
)
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after so many. [default: 1, unless on a terminal]")
@json_option
@with_agent
def top(client: Client, interval: float, count: int | None, as_json: bool) -> None:
    """Watch the workloads, the worst first. q or Ctrl-C ends it.

    \b
    Examples:
      qosctl top
      qosctl top --json --count 60 > minute.jsonl
    """
    from qosagent.ctl.top import watch

    watch(client, interval, count, as_json)


@qosctl.command()
@name_argument
@click.option(
    "--step", metavar="TIME", default="3s", show_default=True, callback=as_seconds, help="At each allocation."
)
@json_option
@with_agent
def calibrate(client: Client, name: str, step: float, as_json: bool) -> None:
    """Measure a workload at several allocations, and store its model for the open-loop policy.

    Run it under the workload's usual load. It slows the workload down while it lasts.

    \b
    Example:
      qosctl calibrate encode && qosctl set-sla encode --cpu-policy open-loop
    """
    from qosagent.ctl.calibrate import calibrate_workload

    calibrate_workload(client, name, step, as_json)


@qosctl.command()
@json_option
@with_agent
def changes(client: Client, as_json: bool) -> None:
    """List each setting that the agent holds: its original, its current value, and why.

    \b
    Example:
      qosctl changes
    """
    result = client.ask("changes")
    keys = ("cgroup", "setting", "original", "current", "why")
    if as_json:
        render.print_json(result)
    elif rows := [[change[key] for key in keys] for change in result["changes"]]:
        click.echo(render.table(["WHERE", *(key.upper() for key in keys[1:])], rows))
    else:
        click.echo("The agent holds no setting.")
    if not as_json and (rows := [[change[key] for key in keys] for change in result.get("would", ())]):
        click.echo("\nIf the observed workloads were enforced, it would set:")
        click.echo(render.table(["WHERE", "SETTING", "NOW", "WOULD BE", "WHY"], rows))


@qosctl.command()
@optional_name
@click.option("--for", "seconds", metavar="TIME", callback=as_seconds, help="Resume by itself after this long.")
@json_option
@with_agent
def pause(client: Client, name: str | None, seconds: float | None, as_json: bool) -> None:
    """Put back the originals and leave them alone, for one workload or all. Outlasts a restart.

    \b
    Examples:
      qosctl pause
      qosctl pause batch --for 1h
    """
    render.outcome(client.ask("pause", name=name, seconds=seconds), as_json)


@qosctl.command()
@optional_name
@json_option
@with_agent
def resume(client: Client, name: str | None, as_json: bool) -> None:
    """End a pause, for one workload or all.

    \b
    Example:
      qosctl resume batch
    """
    render.outcome(client.ask("resume", name=name), as_json)


@qosctl.command()
@name_argument
@json_option
@with_agent
def remove(client: Client, name: str, as_json: bool) -> None:
    """Forget a workload and put back its settings. Its processes keep running.

    \b
    Example:
      qosctl remove batch
    """
    render.outcome(client.ask("remove", name=name), False)
    if as_json:
        render.print_json({"removed": name})
    else:
        click.echo(f"{name} removed")


@qosctl.command()
@json_option
@with_agent
def doctor(client: Client, as_json: bool) -> None:
    """Show what this host supports, and how to get what it lacks. Needs no agent.

    \b
    Example:
      qosctl doctor
    """
    from qosagent.ctl.doctor import findings

    found = findings(client)
    if as_json:
        render.print_json({"checks": found})
    else:
        rows = [(f["check"], f["result"], ". ".join(filter(None, (f["detail"], f["remedy"])))) for f in found]
        click.echo(render.table(("CHECK", "RESULT", "DETAIL"), rows))
    if any(finding["result"] == "fail" for finding in found):
        sys.exit(1)


@qosctl.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and workload names.

    \b
    Example:
      source <(qosctl completion bash)
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(qosctl, {}, "qosctl", "_QOSCTL_COMPLETE").source())


def main() -> None:
    cli.run(qosctl, "qosctl")
