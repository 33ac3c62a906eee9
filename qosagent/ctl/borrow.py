"""`qosctl run --gpu-remote`: which settings go to the serving node, and which to this host's agent, if it has one."""

from qosagent.ctl import flags
from qosagent.ctl.client import Client
from qosagent.ctl.cluster import api
from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import Json
from qosagent.pool import keeper

_FOR_THE_LOAN = ("gpu", "net")
_FOR_BOTH = ("name", "tenant", "priority", "best_effort")


def borrow(client: Client, spec: Json) -> Json:
    """Sets this process's environment. Gives the document for the agent here, empty if that has nothing to do."""
    if spec.get("mode") == "observe":
        raise BadInput("--observe: a loan is always enforced. Leave out either this or --gpu-remote.")
    local = {key: value for key, value in spec.items() if key not in _FOR_THE_LOAN}
    has_terms, about = bool(local.keys() - {*_FOR_BOTH, "mode"}), {}
    try:
        about = client.ask("about")
    except Refused as error:
        if has_terms:
            raise Refused(f"targets, signals, --cpu-* and --io-max are kept on this host, but {error}") from None
    master = api.connect(about.get("uplink")).client
    try:
        node = keeper.borrow(master, {key: spec[key] for key in _FOR_BOTH + _FOR_THE_LOAN if key in spec})
    except BadInput as error:
        raise BadInput(flags.with_flag_names(str(error))) from None
    if not (has_terms or (about and spec.get("best_effort"))):
        return {}
    is_the_lender = node == client.ask("status")["node"]  # where the loan has the name
    return local | {"name": f"{spec['name'][:57]}-local"} if is_the_lender else local
