"""ZeroMQ sockets with bounded queues that never block their owner, and optional CURVE encryption."""

import hashlib
import ipaddress
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from specstream_jax.draft_worker.protocol import MAX_MESSAGE_BYTES, Message, encode

QUEUE_LENGTH = 256  # messages, in each direction
_SHORTEST_KEY = 16

_log = logging.getLogger("specstream")


def full_address(address: str) -> str:
    """A bare port is on loopback."""
    if "://" in address:
        return address
    return f"tcp://127.0.0.1:{address}" if address.isdecimal() else f"tcp://{address}"


def is_local(address: str) -> bool:
    """Whether only this machine can reach it."""
    scheme, _, place = full_address(address).partition("://")
    if scheme != "tcp":
        return scheme == "ipc"
    host = place.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


class Endpoint:
    """A worker listens, for any number of targets. A target connects, and reconnects by itself."""

    def __init__(self, address: str, key_file: str | None, listen: bool) -> None:
        address = full_address(address)
        keys = _key_pair(key_file) if key_file else None
        self._context = zmq.Context()
        self._guard = None
        socket = self._socket = self._context.socket(zmq.ROUTER if listen else zmq.DEALER)
        socket.linger = 0
        socket.hwm = QUEUE_LENGTH
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.immediate = True  # nothing is queued for a peer that is away
        socket.ipv6 = "[" in address
        if keys:
            self._public, socket.curve_publickey, socket.curve_secretkey = keys[0], *keys
            if listen:
                self._guard = ThreadAuthenticator(self._context)
                self._guard.start()
                self._guard.configure_curve_callback(credentials_provider=self)
                socket.curve_server = True
            else:
                socket.curve_serverkey = self._public
        elif not is_local(address):
            _log.warning(
                "Prompts travel unencrypted at %s, and anyone may connect. Set draft_key on both sides.", address
            )
        try:
            (socket.bind if listen else socket.connect)(address)
        except zmq.ZMQError as error:
            self.close()
            raise ValueError(
                f"Cannot {'listen on' if listen else 'connect to'} {address}: {zmq.strerror(error.errno or 0)}. "
                "Give a free PORT, or HOST:PORT."
            ) from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT) if listen else address

    def callback(self, domain: str, key: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether a peer holds our key."""
        return key == self._public

    def send(self, message: Message, *peer: bytes) -> bool:
        """False if nobody is connected, or the queue is full."""
        try:
            self._socket.send_multipart([*peer, encode(message)], zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float = 0) -> Iterator[list[bytes]]:
        """What has arrived, after waiting so long for the first. On a listener, the first frame names the peer."""
        if timeout > 0:
            self._socket.poll(math.ceil(timeout * 1000))
        for _ in range(QUEUE_LENGTH):  # a flood must not keep the owner from its work
            if not int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return
            yield self._socket.recv_multipart()

    def close(self) -> None:
        if self._guard:
            self._guard.stop()
        self._context.destroy()


def _key_pair(key_file: str) -> tuple[bytes, bytes]:
    """Both sides derive one pair from the same file."""
    remedy = f"Make one, and copy it to both sides: head -c 32 /dev/urandom > {key_file}"
    try:
        material = Path(key_file).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the draft_key {key_file}: {error.strerror}. {remedy}") from None
    if len(material) < _SHORTEST_KEY:
        raise ValueError(f"The draft_key {key_file} has fewer than {_SHORTEST_KEY} bytes. {remedy}")
    secret = z85.encode(hashlib.sha256(material).digest())
    return zmq.curve_public(secret), secret
