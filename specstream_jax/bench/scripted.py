"""A set acceptance rate, for weights whose own would mean nothing."""

import hashlib
from collections.abc import Sequence

from pallas_kernels.runtime import Devices
from specstream_jax.core.request import SampledToken
from specstream_jax.executor.sampler import Logits, Node, Sampler

SELF_AGREEMENT = 0.98  # of a model on a 4-bit copy of its history with itself on the exact one


class ScriptedSampler(Sampler):
    """Does all the work of sampling, then takes the token from a script: a function of the seed and the position.

    The target always follows the script, and the draft at a share of the positions. So the round and its acceptance
    rule stay as they are, and every mode meets its rejections at the same positions.
    """

    def __init__(self, devices: Devices, vocab_size: int, fidelity: float = 1.0) -> None:
        super().__init__(devices, vocab_size)
        self._fidelity = fidelity

    def pick(self, logits: Logits, nodes: Sequence[Node], with_logprobs: bool = True) -> list[SampledToken]:
        picks = zip(nodes, super().pick(logits, nodes, with_logprobs), strict=True)
        # A negative token reports logits that are not finite.
        return [pick if pick.token < 0 else pick._replace(token=self._token(node)) for node, pick in picks]

    def rank(self, logits: Logits, nodes: Sequence[Node]) -> list[dict[int, float]]:
        ranked = zip(nodes, super().rank(logits, nodes), strict=True)
        return [{self._token(node): self._fidelity} if children else {} for node, children in ranked]

    def _token(self, node: Node) -> int:
        place = f"{node.request.params.seed} {len(node.request.tokens) + len(node.path)}"
        token, chance = divmod(int.from_bytes(hashlib.blake2b(place.encode(), digest_size=8).digest()), 2**32)
        return (token + (chance >= self._fidelity * 2**32)) % self.vocab_size
