"""A master on loopback that checks nothing, and assigns whatever it is told to."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from testbed.waiting import until


class LaxMaster:
    def __init__(self):
        self.items, self.progress, self.logs = {}, {}, {}
        self.is_up = True
        self._revision, self._changed = 1, threading.Condition()
        master = self

        class Handler(BaseHTTPRequestHandler):
            def do_PUT(self):
                report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                for one in report.get("workloads", ()) if master.is_up else ():
                    if chunk := one.get("log"):
                        master.logs.setdefault(one["name"], {})[chunk["offset"]] = base64.b64decode(chunk["data"])
                    master.progress[one["name"]] = one
                self.answer({"heartbeat_seconds": 1})

            def do_GET(self):
                with master._changed:
                    master._changed.wait_for(lambda: f"known={master._revision}&" not in self.path, 20)
                    body = {"cluster": "lax", "revision": master._revision, "items": list(master.items.values())}
                self.answer(body)

            def answer(self, body):
                data = json.dumps(body).encode()
                self.send_response(200 if master.is_up else 503)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # an agent has gone while it waited
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def assign(self, name, spec, generation=1, **fields):
        """With no `spec`, takes it off the list."""
        with self._changed:
            self.items[name] = {"name": name, "generation": generation, "spec": {"name": name, **(spec or {})}} | fields
            if spec is None:
                del self.items[name]
                self.progress.pop(name, None)
            self._revision += 1
            self._changed.notify_all()

    def await_phase(self, name, phase, message="", generation=1):
        def reached():
            one = self.progress.get(name, {})
            is_there = (one.get("phase"), one.get("generation")) == (phase, generation)
            return one if is_there and message in one.get("message", "") else None

        return until(reached, lambda: f"{name} to be {phase} ({message}): {self.progress.get(name)}", 25)

    def log(self, name):
        text = b""
        for offset, data in sorted(self.logs.get(name, {}).items()):
            text = text[:offset] + data
        return text.decode()
