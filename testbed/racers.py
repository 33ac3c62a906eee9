"""Clients that race for a small cluster, and remember what they were promised."""

import http.client
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from testbed import audit
from testbed.waiting import until

NODES = ("n0", "n1", "n2")
CAPACITY = {"cpu": 4, "memory": "8Gi", "disk": "8Gi", "net": "1gbit", "gpus": [{"memory": "4Gi"}] * 2}
KEPT = 6  # workloads for each client; together they want more than there is


def _document(chance, name):
    document = {"name": name, "tenant": chance.choice(("red", "blue")), "cpu": {"min": chance.randint(1, 15) / 10}}
    document |= {"priority": chance.choice((10, 100, 500)), "preemptible": chance.random() < 0.6}
    document |= {"memory": f"{chance.randint(1, 2000)}Mi", "disk": "1Gi", "net": {"min": "100mbit"}}
    if chance.random() < 0.5:
        document["gpu"] = {"min": chance.choice((0.3, 0.5, 1)), "memory": "1500Mi", "count": chance.choice((1, 1, 2))}
    return document


class Racers:
    """They run inside `with`. A request with no answer, or a 503, is sent again, as the API allows."""

    def __init__(self, masters, seed, clients=6):
        self.masters, self.promises = masters, {}
        self._chances = [random.Random(f"{seed} {client}") for client in range(clients)]
        self._own, self._replies, self._serial = [[] for _ in range(clients)], [], itertools.count()
        self._unanswered, self._stop = {}, threading.Event()
        self._nodes = [masters[0].put_node(name, **CAPACITY) for name in NODES]
        masters[0].call("PUT", "/v1/tenants/red", {"quota": {"cpu": 5, "gpu": 3}})

    def __enter__(self):
        self._stop.clear()
        self._pool = ThreadPoolExecutor(len(self._chances))
        self._running = [self._pool.submit(self._race, client) for client in range(len(self._chances))]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._running:
            client.result()

    @property
    def replies(self):
        """Counts by method and status, which is None for no reply."""
        return Counter(self._replies[:])

    def await_replies(self, count, statuses=(201, 202, 204)):
        """That many more."""
        start = len(self._replies)

        def reached():
            for client in filter(lambda client: client.done(), self._running):
                client.result()
            return sum(status in statuses for _, status in self._replies[start:]) >= count

        until(reached, lambda: f"{count} of {statuses}: {Counter(self._replies[start:])}", 30, 0.002)

    def check(self, master):
        found = audit.audit(master)
        doubts = {name for name, *_ in self._unanswered.values()}
        audit.check_kept({name: item for name, item in self.promises.items() if name not in doubts}, found)
        assert found.keys() <= self.promises.keys() | doubts

    def _race(self, client):
        chance, own = self._chances[client], self._own[client]
        while not self._stop.is_set():
            is_repeat = client in self._unanswered
            name, method, path, body = request = self._unanswered.pop(client, None) or self._choose(chance, own)
            try:
                reply = chance.choice(self.masters).request(method, path, body)
            except (OSError, http.client.HTTPException):
                reply = None
            self._replies.append((method, reply and reply.status))
            if reply is None or reply.status == 503:
                self._unanswered[client] = request
                time.sleep(0.05)
            else:
                self._note(own, name, method, reply, is_repeat)

    def _choose(self, chance, own):
        draw = chance.random()
        if draw < 0.05:
            return None, "PUT", f"/v1/nodes/{chance.choice(NODES)}", {"capacity": CAPACITY}
        if draw < 0.15:
            return None, "GET", "/v1/workloads?limit=1000", None
        if own and draw < 0.35:
            name = chance.choice(own)
            return name, "PATCH", f"/v1/workloads/{name}", {"cpu": {"min": chance.randint(1, 25) / 10}}
        if own and (len(own) >= KEPT or draw < 0.5):
            name = chance.choice(own)
            return name, "DELETE", f"/v1/workloads/{name}", None
        name = f"w{next(self._serial)}"
        return name, "POST", f"/v1/workloads?queue={chance.random() < 0.5}", _document(chance, name)

    def _note(self, own, name, method, reply, is_repeat):
        match method, reply.status, is_repeat:
            case ("POST", 201 | 202, _) | ("POST", 200, True):
                own.append(name)
                self.promises[name] = reply.body
            case ("DELETE", 204, _) | ("DELETE", 404, True):
                own.remove(name)
                self.promises[name] = None
            case "PATCH", 200, _:
                patched = {key: reply.body[key] for key in ("spec", "reserved")}
                audit.check_kept({name: self.promises[name] | patched}, {name: reply.body})
                self.promises[name] = reply.body
            case "POST" | "PATCH", 409, _ if reply.body["type"] == "no-capacity":
                self.promises.setdefault(name, None)
            case "GET", 200, _:
                audit.check_room(self._nodes, reply.body["items"])
                audit.check_kept({n: self.promises[n] for n in own}, {i["name"]: i for i in reply.body["items"]})
            case _:
                assert (method, reply.status) == ("PUT", 200), f"{method} {name} gave {reply.status}: {reply.body}"
