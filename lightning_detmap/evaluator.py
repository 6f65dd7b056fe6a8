"""`Evaluator`: the plain object that the metric and the callbacks drive."""

from collections.abc import Mapping

from lightning_detmap.analysis.result_dict import Results
from lightning_detmap.inputs.batch import Batch
from lightning_detmap.inputs.mending import Images
from lightning_detmap.inputs.reader import SampleIds, read_batch
from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.buffer import Tally
from lightning_detmap.state.records import Records


class Evaluator:
    def __init__(self, settings: Settings, fitness_weights: Mapping[str, float]) -> None:
        self.settings, self.fitness_weights = settings, fitness_weights
        self._tally = Tally(settings)

    def add(self, preds: Images, targets: Images, sample_ids: SampleIds | None = None) -> Batch:
        batch = read_batch(preds, targets, sample_ids, self.settings)
        self._tally.add_batch(batch)
        return batch

    def records(self) -> Records:
        return self._tally.records()

    def results(self, records: Records) -> Results:
        return Results(records, self.settings, self.fitness_weights)

    def reset(self) -> None:
        self._tally = Tally(self.settings)
