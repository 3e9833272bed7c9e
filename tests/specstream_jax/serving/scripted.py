"""`specstream serve`, but a request whose seed names a file in $SCRIPTS follows that file, at its pace.

Random weights write no thoughts or tool calls. A script only biases the logits, so all the rest is the real thing.
"""

import json
import os
import time
from pathlib import Path

import numpy as np

from launch.main import main
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.logits_processors import LogitsEdit
from specstream_jax.engine.engine import Engine
from specstream_jax.engine.warm_up import WarmUp
from specstream_jax.executor import program_set
from specstream_jax.serving import answer
from tests import tiny

FOLDER = Path(os.environ["SCRIPTS"])


class Script:
    def __init__(self, ids, start, fault):
        self._ids, self._start, self._fault = ids, start, fault

    def edit(self, tokens, path):
        if (place := len(tokens) + len(path) - self._start) < len(self._ids):
            return LogitsEdit(np.array([[self._ids[place], 0, np.float32(1000).view(np.int32)]], np.int32))
        return LogitsEdit(allowed=np.zeros(272, bool) if self._fault else None)

    def ready(self, tokens, patient):
        return True

    def fault(self, tokens):
        return self._fault


def make_choices(maker, prompt, *more, real=RequestMaker.make_choices, **named):
    requests = real(maker, prompt, *more, **named)
    for request in requests:
        if (path := FOLDER / f"{request.params.seed}.json").exists():
            script = json.loads(path.read_text())
            request.pause = script["pause"]
            request.logits_processors = [
                *request.logits_processors,
                Script(maker.tokenizer.encode(script["text"]), len(prompt), script["fault"]),
            ]
    return requests


def step(engine, real=Engine.step):
    requests = real(engine)
    time.sleep(max((getattr(request, "pause", 0) for request in requests), default=0))
    return requests


if __name__ == "__main__":
    RequestMaker.make_choices, Engine.step, answer.KEEP_ALIVE_SECONDS = make_choices, step, 0.1
    # Programs compile when they are first needed, and one bucket of rows for all rounds needs the fewest.
    WarmUp.in_background = lambda warm_up: None
    if not os.environ.get("ALL_BUCKETS"):
        program_set.CPU = tiny.few_buckets()
    main()
