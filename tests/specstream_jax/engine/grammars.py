"""Stands in for a model under a grammar."""

import numpy as np

from specstream_jax.api.grammar import Grammars
from specstream_jax.text import load_tokenizer
from specstream_jax.text.reply import Thinking


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Model:
    def __init__(self, folder, size):
        self.tokenizer, self.size = load_tokenizer(folder), size
        self.end = self.tokenizer.vocabulary()["<|im_end|>"]
        self.grammars = Grammars(self.tokenizer, size, {self.tokenizer.eos_token_id, self.end})
        self._closers = [self.tokenizer.vocabulary()[text] for text in '"]},@.']

    def constraint(self, response_format=None, tools=None, thinking=Thinking.OVER):
        return self.grammars.compile(response_format, tools, thinking).constraint(0)

    def allowed(self, constraint, tokens, path=()):
        allowed = constraint.edit(tokens, path).allowed
        return np.arange(self.size) if allowed is None else np.flatnonzero(allowed)

    def text(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()

    def wander(self, constraint, seed, haste=0.0, start=()):
        """Takes allowed tokens at random until it may stop. With the chance `haste`, one that closes something."""
        tokens, random = list(start), np.random.default_rng(seed)
        while self.end not in (allowed := self.allowed(constraint, tokens)):
            assert allowed.size and len(tokens) < 20_000, (constraint.fault(tokens), self.text(tokens)[-200:])
            closers = np.intersect1d(allowed, self._closers) if random.random() < haste else ()
            tokens.append(int(random.choice(closers if len(closers) else allowed)))
        return tokens

    def can_say(self, constraint, tokens):
        """Whether each token is allowed in turn, and then the end."""
        tokens = [*(self.tokenizer.encode(tokens) if isinstance(tokens, str) else tokens), self.end]
        return all(token in self.allowed(constraint, tokens[:count]) for count, token in enumerate(tokens))
