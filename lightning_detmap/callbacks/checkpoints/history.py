"""Which weights are known to have earned which checkpoint record."""

from pytorch_lightning import Trainer

from lightning_detmap.callbacks.checkpoints.record import Record, Validation
from lightning_detmap.callbacks.checkpoints.weights import Checksums, WeightSnapshot
from lightning_detmap.callbacks.loaders.epoch import EvaluationEpoch


class ValidationHistory:
    def __init__(self) -> None:
        self.latest: Validation | None = None
        self._best: Validation | None = None
        self._loaded: Validation | None = None
        self._record_in_loaded_file: Record | None = None

    def add(self, validation: Validation) -> None:
        self.latest, self._loaded = validation, None

    def note_best(self, record: Record | None) -> bool:
        """Whether it is the latest."""
        is_latest = self.latest is not None and self.latest.record is record
        self._best = self.latest if is_latest else self._best
        return is_latest

    def note_loaded(self, record: Record | None) -> None:
        self._record_in_loaded_file = record

    def begin_evaluation(self, trainer: Trainer) -> None:
        """By now a loaded file's weights have their final type, and no hook has swapped them."""
        record, self._record_in_loaded_file = self._record_in_loaded_file, None
        if record:
            self._loaded = Validation(record, WeightSnapshot(trainer).checksums)

    def of(self, weights: Checksums) -> Validation | None:
        known = filter(None, [self._loaded, self.latest, self._best])
        return next((one for one in known if one.is_true_of(weights)), None)

    def confidences_for(self, epoch: EvaluationEpoch) -> dict[str, float]:
        """The thresholds that would be deployed with the weights under test, by IoU type."""
        validation = self.of(epoch.weights.checksums) if epoch.weights else None
        return epoch.loop.from_leading_rank(validation.confidences() if validation else {})
