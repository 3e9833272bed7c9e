"""Keeps the KV of a workload's prompts in `disk_kv_dir`, for later commands."""

from collections.abc import Callable

from offload.disk import DiskFolder, Records
from specstream_jax.core.options import Options
from specstream_jax.engine.fingerprint import fingerprint
from specstream_jax.engine.loading import description
from specstream_jax.executor import ExecutorShape
from specstream_jax.models import Weights
from specstream_jax.models.digest import WeightDigest


class PromptFolder:
    """Its fingerprints are the engine's own, so KV is used only with the weights that made it."""

    def __init__(self, path: str, options: Options) -> None:
        self._disk = DiskFolder(path, options.disk_kv_bytes)
        self._options = options
        self._digests: dict[str, bytes] = {}

    def load(self, role: str, load: Callable[[WeightDigest], Weights]) -> Weights:
        digest = WeightDigest()
        weights = load(digest)
        self._digests[role] = digest.finish()
        return weights

    def records(self, target: ExecutorShape, draft: ExecutorShape | None) -> tuple[Records, Records | None]:
        """Once their weights are loaded."""
        own = fingerprint(target, "target", self._digests["target"])
        records = self._disk.records(own, description(self._options.model, "target", target))
        if draft is None:
            return records, None
        if draft.model.is_mtp_head:
            drafts = fingerprint(draft, "head", self._digests["head"], own)
            return records, self._disk.records(drafts, description(self._options.model, "head", draft))
        drafts = fingerprint(draft, "draft", self._digests["draft"])
        return records, self._disk.records(drafts, description(str(self._options.draft_model), "draft", draft))

    def flush(self) -> None:
        self._disk.flush()

    def close(self) -> None:
        self._disk.close()
