"""Which account launched work runs as."""

import contextlib
import grp
import json
import os
import pwd
from dataclasses import dataclass
from pathlib import Path

from qosagent.model.config import Config
from qosagent.model.errors import Refused
from qosagent.model.workload import Workload
from qosagent.state import store

FIRST_PRIVATE_ID = 0x7000_0000  # above the ranges that useradd and systemd give to containers
_NO_ID = 2**32 - 1  # setresuid(2) takes it to mean "as it is", which is root
_NOBODY = 65534


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


def _look_up(user: str) -> Account | None:
    is_number = user.isascii() and user.isdigit()
    if is_number and int(user) >= _NO_ID:
        return None
    try:
        entry = pwd.getpwuid(int(user)) if is_number else pwd.getpwnam(user)
    except KeyError:
        return Account(user, int(user), int(user)) if is_number else None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))


def _is_taken(number: int) -> bool:
    for find in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            return bool(find(number))
    return False


def private(tenant: str, state_dir: str) -> Account:
    """A uid and gid that no account has. It is the tenant's for good, since files may keep it."""
    path = Path(state_dir, "tenants.json")
    try:
        ids: dict[str, int] = json.loads(path.read_bytes())["ids"] if path.exists() else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refused(f"{path} cannot be loaded: {error}. Mend it.") from None
    if tenant not in ids:
        ids[tenant] = max(ids.values(), default=FIRST_PRIVATE_ID - 1) + 1
        while _is_taken(ids[tenant]):
            ids[tenant] += 1
        store.write(path, json.dumps({"format": 1, "ids": ids}))
    return Account(tenant, ids[tenant], ids[tenant])


def choose(workload: Workload, confined: bool, config: Config) -> Account:
    user = workload.run.user if workload.run else None
    if not confined:
        key, allowed = "master.users", config.master.users if config.master else ()
        if user in (None, "nobody", str(_NOBODY)):
            return _look_up("nobody") or Account("nobody", _NOBODY, _NOBODY)
    elif workload.tenant is None:
        raise Refused("tenant: it is missing from a tenant's workload, so it has no account here.")
    else:
        tenant = config.tenants.get(workload.tenant)
        key, allowed = f"tenants.{workload.tenant}.users", tenant.users if tenant else ()
        if user is None and not allowed:
            return private(workload.tenant, config.state_dir)
    account = _look_up(user := user or allowed[0])
    if confined and account and 0 in (account.uid, account.gid, *account.groups):
        raise Refused(f"run.user: {user} is root or in root's group, which a tenant never is. Name another account.")
    if user not in allowed and (account is None or account not in map(_look_up, allowed)):
        raise Refused(f"run.user: {user} is not allowed on this node. Leave it out, or add it to the agent's {key}.")
    if account is None:
        raise Refused(f"run.user: this node has no account {user}. Create it, or take it out of the agent's {key}.")
    return account


def listed(config: Config) -> list[Account]:
    """Those that the node's configuration names for an administrator's work."""
    return [account for user in (config.master.users if config.master else ()) if (account := _look_up(user))]
