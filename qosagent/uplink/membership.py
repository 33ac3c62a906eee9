"""Who this agent is, and whose work it holds. A master on the wrong database must not have that work stopped."""

import hashlib
import json
from pathlib import Path

from qosagent.model.cluster import OTHER_CLUSTER
from qosagent.model.errors import Refused
from qosagent.model.wire import Json
from qosagent.state import store
from qosagent.state.journal import boot_id
from qosagent.uplink.node import Node

FORMAT = 1


class Membership:
    def __init__(self, node: Node) -> None:
        self._node, self._path = node, Path(node.config().state_dir, "cluster.json")
        # Not stored, since a cloned disk would copy it.
        self._instance = hashlib.sha256(f"{boot_id()} {self._path}".encode()).hexdigest()[:16]

    def _stored(self) -> str | None:
        try:
            return str(json.loads(self._path.read_bytes())["cluster"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refused(f"{self._path} cannot be loaded: {error}. Remove it.") from None

    def _bound_to(self) -> str | None:
        holds_work = any(watched.record.origin == store.MASTER for watched in self._node.workloads().values())
        return self._stored() if holds_work else None

    def for_a_report(self) -> Json:
        return {"instance": self._instance, "cluster": self._bound_to()}

    def accept(self, cluster: str) -> None:
        """Before its assignments are followed."""
        if self._bound_to() not in (None, cluster):
            raise Refused(OTHER_CLUSTER)
        if self._stored() != cluster:
            store.write(self._path, json.dumps({"format": FORMAT, "cluster": cluster}))
