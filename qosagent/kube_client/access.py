"""Where the API server is, and the credentials for it: a pod's own, or those in a kubeconfig."""

import base64
import contextlib
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from qosagent.model.document import MAX_BYTES, parse_documents
from qosagent.model.errors import BadInput
from qosagent.model.wire import Json, join_address

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_USE_A_TOKEN = "Give the user a token, a tokenFile or a client certificate"
_UNSUPPORTED = {
    "exec": _USE_A_TOKEN,
    "auth-provider": _USE_A_TOKEN,
    "username": _USE_A_TOKEN,
    "as": "Use that account's own credentials",
    "proxy-url": "Name an API server that can be reached directly",
    "insecure-skip-tls-verify": "Give certificate-authority",
}

Source = Path | bytes | None  # a file is read at each use, since the kubelet rotates tokens and certificates


def _read(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        with source.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadInput(f"{source} cannot be read: {cause}. Check its path and its permissions.") from None


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[str]:
    """The ssl module takes a key only by its path, and this one must not reach a disk."""
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(data)
        yield f"/proc/self/fd/{file.fileno()}"


@dataclass(frozen=True, slots=True)
class Access:
    server: str
    ca: Source = field(default=None, repr=False)
    token: Source = field(default=None, repr=False)
    certificate: Source = field(default=None, repr=False)
    key: Source = field(default=None, repr=False)
    server_name: str | None = None

    def headers(self) -> dict[str, str]:
        if self.token is None:
            return {}
        token = _read(self.token).decode("utf-8-sig", "replace").strip()
        if not re.fullmatch(r"[!-~]+", token):
            where = self.token if isinstance(self.token, Path) else "the kubeconfig's token"
            raise BadInput(f"{where} is not a token. Make one with kubectl create token.")
        return {"Authorization": f"Bearer {token}"}

    def tls(self) -> ssl.SSLContext | None:
        if urlsplit(self.server).scheme == "http":
            return None
        context, what = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "the CA's certificate"
        try:
            if self.ca is None:
                context.load_default_certs()
            else:
                with _in_memory(_read(self.ca)) as path:
                    context.load_verify_locations(path)
            if self.certificate is not None:
                what = "the client certificate, or its key,"
                with _in_memory(_read(self.certificate) + b"\n" + _read(self.key or b"")) as path:
                    context.load_cert_chain(path, password=b"")
        except ssl.SSLError:
            raise BadInput(f"{what} for {self.server} cannot be used. Give it as PEM, with no passphrase.") from None
        return context


def _in_cluster() -> Access:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise BadInput("this is not a pod: KUBERNETES_SERVICE_HOST is not set. Name a kubeconfig.")
    return Access(f"https://{join_address(host, port)}", ACCOUNT / "ca.crt", ACCOUNT / "token")


class _Kubeconfig:
    def __init__(self, path: Path) -> None:
        documents = parse_documents(_read(path), str(path))
        self._path = path
        if len(documents) != 1 or not isinstance(documents[0].value, dict):
            raise self._wrong("this is not a kubeconfig. Make one with kubectl config view --minify --flatten")
        self._top: Json = documents[0].plain()

    def _wrong(self, message: str) -> BadInput:
        return BadInput(f"{self._path}: {message}.")

    def _text(self, section: Json, key: str) -> str:
        if not isinstance(value := section.get(key) or "", str):
            raise self._wrong(f"{key} is not text. Write it as {key}: VALUE")
        return value.strip()

    def _named(self, kind: str, name: str) -> Json:
        entries = self._top.get(f"{kind}s")
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and entry.get("name") == name and isinstance(entry.get(kind), dict):
                found: Json = entry[kind]
                for key, remedy in _UNSUPPORTED.items():
                    if str(found.get(key) or False).lower() != "false":
                        raise self._wrong(f"{key} is not supported. {remedy}")
                return found
        raise self._wrong(f"there is no {kind} named {name!r}. Check current-context, and the names in that context")

    def _file(self, section: Json, key: str) -> Path | None:
        return self._path.absolute().parent / name if (name := self._text(section, key)) else None

    def _pem(self, section: Json, key: str) -> Source:
        if not (data := self._text(section, f"{key}-data")):
            return self._file(section, key)
        try:
            return base64.b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise self._wrong(f"{key}-data is not base64. Copy it again") from None

    def access(self) -> Access:
        context = self._named("context", self._text(self._top, "current-context"))
        cluster = self._named("cluster", self._text(context, "cluster"))
        user = self._named("user", name) if (name := self._text(context, "user")) else {}
        return Access(
            self._text(cluster, "server").rstrip("/"),
            self._pem(cluster, "certificate-authority"),
            self._file(user, "tokenFile") or self._text(user, "token").encode() or None,
            self._pem(user, "client-certificate"),
            self._pem(user, "client-key"),
            self._text(cluster, "tls-server-name") or None,
        )


def _is_usable(server: str) -> bool:
    try:
        parts = urlsplit(server)
        host = (parts.hostname or "").encode("idna")
        if not host or parts.port == 0 or not re.fullmatch(r"[!-~]+", server) or re.search("[@?#]", server):
            return False
    except ValueError:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and host in (b"127.0.0.1", b"::1", b"localhost"))


def load_access(kubeconfig: Path | None) -> Access:
    """None stands for the service account of the pod that this runs in."""
    access = _Kubeconfig(kubeconfig).access() if kubeconfig else _in_cluster()
    if not _is_usable(access.server):
        where = kubeconfig or "KUBERNETES_SERVICE_HOST"
        raise BadInput(f"{where}: the server is not an API server's URL. Write https://HOST:PORT alone.")
    access.headers()  # so that a bad file shows now
    access.tls()
    return access
