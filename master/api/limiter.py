"""A token bucket for each client, kept as the time at which it will be full again."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from master.admission.ledger import Identity

BURST_S = 2.0
MAX_BUCKETS = 100_000
TENANTS_PART = 0.25  # of the master's time, for each token
USUAL_S = 0.001  # what a request may cost and count only as one

P = ParamSpec("P")
T = TypeVar("T")


class Limiter:
    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def allows(self, key: str, per_s: float) -> bool:
        now = time.monotonic()
        full_at = max(self._full_at.get(key, now), now) + 1 / per_s
        if full_at - now > max(BURST_S, 1 / per_s):
            return False
        if len(self._full_at) >= MAX_BUCKETS:
            self._full_at.clear()
        self._full_at[key] = full_at
        return True

    def metered(self, who: Identity, work: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Charges a tenant for work that takes long, such as a hard pattern, or a wide search for victims."""
        if not who.tenant:
            return work(*arguments, **named)
        started = time.thread_time()
        try:
            return work(*arguments, **named)
        finally:
            if (extra_s := time.thread_time() - started - USUAL_S) > 0:
                self._full_at[who.name] = self._full_at.get(who.name, 0) + extra_s / TENANTS_PART
