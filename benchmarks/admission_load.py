"""A light HTTP/1.1 client, so that the server is the bottleneck, and the loops that drive it."""

import asyncio
import time

import httptools
import orjson

IDLE_S = 2  # uvicorn closes a connection after 5 idle seconds, and a request must not race with that


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.reply, self.parts, self.used_at = None, [], 0.0

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, part):
        self.parts.append(part)

    def on_message_complete(self):
        if not self.reply.done():
            self.reply.set_result((self.parser.get_status_code(), b"".join(self.parts)))
        self.parts, self.used_at = [], time.monotonic()

    def connection_lost(self, _):
        if self.reply and not self.reply.done():
            self.reply.set_exception(ConnectionError("the server closed a connection without a reply"))


class Client:
    """Keeps as many connections to a loopback port alive as it has requests in flight."""

    def __init__(self, port, token, tls=None):
        self.port, self.tls, self.idle = port, tls, []
        self.headers = f"Host: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self.idle:
            self.idle.pop().transport.abort()

    async def _connection(self):
        while self.idle:
            connection = self.idle.pop()
            if time.monotonic() - connection.used_at < IDLE_S and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", self.port, ssl=self.tls))[
            1
        ]

    async def call(self, method, path, document=None, statuses=(200,)):
        """Gives the status and the body's bytes. Any other status ends the benchmark."""
        body = b"" if document is None else orjson.dumps(document)
        head = f"{method} {path} HTTP/1.1\r\n{self.headers}\r\nContent-Length: {len(body)}\r\n\r\n"
        connection = await self._connection()
        connection.reply = asyncio.get_running_loop().create_future()
        connection.transport.write(head.encode() + body)
        try:
            status, content = await connection.reply
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        self.idle.append(connection)
        assert status in statuses, f"{method} {path} gave {status}: {content[:1000]}"
        return status, content

    async def get(self, path):
        return orjson.loads((await self.call("GET", path))[1])


async def closed_loop(act, items, clients):
    """Each client takes the next item as soon as it has its last reply."""
    items = iter(items)

    async def client():
        for item in items:
            await act(item)

    await asyncio.gather(*(client() for _ in range(clients)))


async def open_loop(act, schedule, most_in_flight=256):
    """Acts on each (offset_s, item) when it is due. Gives latencies from then, so that a stall counts in full."""
    started, latencies_s = time.monotonic(), []

    async def when_due(entry):
        due = started + entry[0]
        if (early_s := due - time.monotonic()) > 0:
            await asyncio.sleep(early_s)
        await act(entry[1])
        latencies_s.append(time.monotonic() - due)

    await closed_loop(when_due, schedule, most_in_flight)
    return latencies_s
