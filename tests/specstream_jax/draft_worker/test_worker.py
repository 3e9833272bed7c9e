"""The worker's side of the protocol, message by message, with a draft that counts upwards."""

import time
from types import SimpleNamespace

import pytest

from specstream_jax.draft_worker import protocol
from specstream_jax.draft_worker.protocol import Ack, Grant, Hello, Opening, Stranger, Sync, Update
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.draft_worker.worker import DraftWorker

OPENING = Opening(2, 1.0, 0, 0.0, 0, 1.0, 0.0, 0.0, 0.0, 1.0, None)


class Counting:
    """Stands for both the chains and their model."""

    executor = SimpleNamespace(vocab_size=100, used_bytes=0, shape=SimpleNamespace(max_tokens=32, draft_rows=32))

    def __init__(self):
        self.guesses = {}
        self.model = self
        self.drafts, self.close = self.guesses.get, self.guesses.pop

    def open(self, request, ratio):
        self.guesses[request] = []

    def step(self, wanted):
        short = [request for request, length in wanted.items() if len(self.drafts(request)) < length]
        for request in short:
            self.drafts(request).append((request.tokens + self.drafts(request))[-1] + 1)
        return short

    def pending(self, request):
        return 1

    def reconcile(self, requests):
        pass

    def prefill(self, leave):
        return False


class Wire:
    def __init__(self):
        self.worker, self.arrived, self.replies = DraftWorker(Counting(), {0: "a"}, self), [], []

    def receive(self, timeout):
        arrived, self.arrived = self.arrived, []
        return arrived

    def send(self, message, peer):
        self.replies.append(protocol.decode(protocol.encode(message)))

    def __call__(self, *messages):
        self.arrived = [[b"target", each if isinstance(each, bytes) else protocol.encode(each)] for each in messages]
        self.worker.receive()
        while self.worker.busy:
            self.worker.work()
        return self.replies[-1]


@pytest.fixture
def say():
    wire = Wire()
    wire(Hello(b""), Sync(1, 7, [Update(0, 0, [4, 5], 1, 4, OPENING)]))
    return wire


def test_it_drafts_as_far_as_asked_and_frees_what_is_no_longer_listed(say):
    assert [(guess.base, guess.tokens, guess.settled) for guess in say().guesses] == [(2, [6, 7], True)]
    assert say(Sync(2, 8, [])).guesses == []
    assert not say.worker.chains.guesses


def test_a_grant_buys_one_token_once(say):
    grant = Grant(2, 7, [0], time.monotonic() + 60)
    reply = say(grant, grant)
    assert (reply.guesses[0].tokens, reply.ack.grant, reply.ack.seconds is None) == ([6, 7, 8], 2, False)
    assert reply.dropped == 1


@pytest.mark.parametrize(("round_", "delay"), [(7, -1), (6, 60)], ids=["expired", "another round"])
def test_a_grant_that_no_longer_holds_is_not_run(say, round_, delay):
    reply = say(Grant(2, round_, [0], time.monotonic() + delay))
    assert (reply.guesses[0].tokens, reply.ack) == ([6, 7], Ack(2, None))


def test_a_handshake_undoes_a_damaged_sequence_number(say):
    say(Sync(2**60, 8, [Update(0, 2, [], 1, 4)]))
    assert say(Hello(b""), Sync(3, 9, [Update(0, 2, [], 1, 5)])).guesses[0].tokens == [6, 7, 8]


def test_gaps_are_reported(say):
    reply = say(Sync(3, 8, [Update(0, 3, [9], 3, 0), Update(1, 5, [9], 5, 0)]))
    assert {(guess.request, guess.base, guess.gap) for guess in reply.guesses} == {(0, 2, True), (1, 0, True)}


def test_malformed_messages_are_counted_and_change_nothing(say):
    no_prompt = Sync(2, 8, [Update(0, 2, [], 1, 4), Update(1, 0, [], 0, 0, OPENING)])
    assert say(b"\xc1", Stranger(), no_prompt).guesses[0].tokens == [6, 7]
    assert say().dropped == 3


def test_a_stranger_is_asked_for_a_handshake_and_a_known_vocabulary_is_not_sent_again():
    say = Wire()
    assert say(Sync(1, 1, [])) == Stranger()
    welcome = say(Hello(b""))
    assert (welcome.vocabulary, say(Hello(welcome.fingerprint)).vocabulary) == ({0: "a"}, None)


@pytest.mark.parametrize(("own_key", "heard"), [(b"k" * 32, True), (b"x" * 32, False), (None, False)])
def test_only_the_same_key_gets_through(tmp_path, own_key, heard):
    (tmp_path / "server").write_bytes(b"k" * 32)
    (tmp_path / "client").write_bytes(own_key or b"")
    server = Endpoint("127.0.0.1:*", tmp_path / "server", listen=True)
    client = Endpoint(server.address, own_key and tmp_path / "client", listen=False)
    arrived, deadline = [], time.monotonic() + (30 if heard else 0.5)
    while not arrived and time.monotonic() < deadline:
        client.send(Hello(b""))
        arrived = list(server.receive(0.05))
    client.close()
    server.close()
    assert bool(arrived) == heard
