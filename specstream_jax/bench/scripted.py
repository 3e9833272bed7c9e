"""A set acceptance rate, for weights whose own would mean nothing."""

import hashlib

from specstream_jax.core.proposal import Node
from specstream_jax.executor.sampler import Children, Role, SamplingScript

SELF_AGREEMENT = 0.98  # of a model on a 4-bit copy of its history with itself on the exact one


class AcceptanceScript(SamplingScript):
    """Replaces each sampled token with one that follows from the seed and the position.

    The target always follows the script, and the draft at a share of the positions. So the round and its acceptance
    rule stay as they are, and every mode meets its rejections at the same positions.
    """

    def __init__(self, vocab_size: int, acceptance_rate: float) -> None:
        self._vocab_size = vocab_size
        self._fidelity = {
            Role.TARGET: 1.0,
            Role.DRAFT: acceptance_rate,
            Role.SELF_DRAFT: max(acceptance_rate, SELF_AGREEMENT),
        }

    def ranked(self, node: Node, children: Children) -> Children:
        if not children:
            return {}
        return {self.token(Role.DRAFT, node): self._fidelity[Role.DRAFT]}

    def token(self, role: Role, node: Node) -> int:
        position = len(node.request.tokens) + len(node.path)
        digest = hashlib.blake2b(f"{node.request.params.seed} {position}".encode(), digest_size=8).digest()
        token, chance = divmod(int.from_bytes(digest), 2**32)
        if chance >= self._fidelity[role] * 2**32:
            token += 1
        return token % self._vocab_size
