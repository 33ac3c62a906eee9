"""The master's server stack with nothing behind it. Prints its port."""

import socket

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/v1/workloads")
async def admit(request: Request):
    reply = {"name": orjson.loads(await request.body())["name"], "state": "placed", "node": "n1", "gpus": []}
    return Response(orjson.dumps(reply), 201, media_type="application/json")


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    lean = {"access_log": False, "proxy_headers": False, "server_header": False, "log_level": "warning"}
    uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", **lean)).run([listener])
