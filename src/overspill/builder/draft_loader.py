"""Finds the network that `--speculative` and `--draft-model` select, from checkpoints' headers."""

from collections.abc import Callable
from typing import NamedTuple

from overspill.checkpoint import Checkpoint
from overspill.config.load import LoadOptions
from overspill.errors import CheckpointError, InputError, UnsupportedError
from overspill.models.decoder import Decoder
from overspill.models.mtp import MtpHead
from overspill.models.registry import build_model, build_mtp_head, check_config, is_mtp_only
from overspill.packed_store import open_model
from overspill.packed_store.loader import find_store
from overspill.speculation.vocabulary import check_vocabularies
from overspill.storage.weight_source import WeightSource


class DraftModel(NamedTuple):
    network: Decoder | MtpHead
    weight_source: WeightSource | None  # None if its weights are in the model's checkpoint.
    is_optional: bool = False  # The user did not ask for it, so it must not keep the model from loading.


class DraftLoader:
    """The constructor opens `--draft-model`, so that a mistake in it is reported before the model is downloaded."""

    def __init__(self, options: LoadOptions, notify: Callable[[str], None], *, allows_download: bool) -> None:
        self._mode = options.speculative
        self._notify = notify
        self._checkpoint: Checkpoint | None = None
        self._weight_source: WeightSource | None = None
        if options.draft_model is None or self._mode == "off":
            return

        def approve_download(remote_checkpoint: Checkpoint) -> bool:
            self._build_separate_model(remote_checkpoint)  # Raises if it is unsupported.
            return allows_download

        # Drafts never change a result, so a key for the model does not require that the drafter is encrypted too.
        store = find_store(options.draft_model, options.key_file)
        key_file = options.key_file if store and store.manifest.is_encrypted else None
        self._checkpoint, self._weight_source = open_model(
            options.draft_model, key_file, check_config, notify, approve_download
        )

    def build_required_model(self, model: Decoder, checkpoint: Checkpoint) -> DraftModel | None:
        """Return the drafter that the options ask for, if any. `model` was built from `checkpoint`."""
        if self._checkpoint and (separate_model := self._build_separate_model(self._checkpoint)):
            check_vocabularies(checkpoint, self._checkpoint)
            return DraftModel(separate_model, self._weight_source)
        if self._checkpoint is None and self._mode != "mtp":
            return None
        head = build_mtp_head(model, checkpoint, self._checkpoint)
        if head is None:
            raise InputError(
                f"{(self._checkpoint or checkpoint).path} has no multi-token prediction (MTP) head that is supported: "
                "give --draft-model a file with the model's head, or use --speculative auto"
            )
        return DraftModel(head, self._weight_source)

    def build_model(self, model: Decoder, checkpoint: Checkpoint) -> DraftModel | None:
        """Like `build_required_model`, but `auto` also finds the checkpoint's own head."""
        if self._checkpoint or self._mode != "auto":
            return self.build_required_model(model, checkpoint)
        try:
            head = build_mtp_head(model, checkpoint)
        except (CheckpointError, UnsupportedError) as error:
            self._notify(describe_omitted_head(error))
            return None
        return DraftModel(head, None, is_optional=True) if head else None

    def release_checkpoint(self) -> None:
        """Drop the headers of `--draft-model`, after the last model was built. A GGUF's vocabulary is large."""
        self._checkpoint = None

    def _build_separate_model(self, draft_checkpoint: Checkpoint) -> Decoder | None:
        """Return None if `draft_checkpoint` is to supply an MTP head."""
        if not is_mtp_only(draft_checkpoint):
            return None if self._mode == "mtp" else build_model(draft_checkpoint)
        if self._mode == "draft":
            raise InputError(
                f"--speculative draft needs a whole model, but {draft_checkpoint.path} holds only a multi-token "
                "prediction (MTP) head: use --speculative mtp"
            )
        return None


def describe_omitted_head(cause: object) -> str:
    return f"Not drafting with the model's multi-token prediction (MTP) head: {cause}"
