"""An epoch's state: the match records so far, and the batches that wait to be matched."""

from functools import partial

import torch

from lightning_detmap.inputs.batch import Batch
from lightning_detmap.matching.batches import match_batches
from lightning_detmap.matching.waiting import WaitingBatches
from lightning_detmap.ops.devices import working_device
from lightning_detmap.ops.threads import engine_mode, in_parallel
from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.records import MatchRecords, join_records

# Matching is hundreds of small operations and some waits for the device, so it runs rarely.
MATCH_AT_COST = 1 << 20
_CPU = torch.device("cpu")


class MatchBuffer:
    def __init__(self, settings: Settings, keep_on_cpu: bool = False) -> None:
        self.settings = settings
        self.keep_on_cpu = keep_on_cpu
        self._matched: list[MatchRecords] = []
        self._waiting = WaitingBatches(settings.fields)

    def add_batch(self, batch: Batch, settings: Settings) -> None:
        """`settings` may read it in another way than the earlier ones, for the same records."""
        if settings is not self.settings:
            self._match_waiting()
            self.settings, self._waiting = settings, WaitingBatches(settings.fields)
        self._waiting.add(batch)
        if self._waiting.cost >= MATCH_AT_COST:
            self._match_waiting()

    def add_records(self, records: MatchRecords) -> None:
        self._match_waiting()
        self._keep(records)

    def records(self, device: torch.device | None = None) -> MatchRecords:
        """Everything so far, in order of arrival. It stays on `device`, if one is given."""
        self._match_waiting()
        parts = self._matched or [match_batches([], self.settings, _CPU)]
        home = max(parts, key=lambda part: part.detections.labels.shape[0]).device
        device = _CPU if self.keep_on_cpu else working_device(device or home)
        with engine_mode(device):
            self._matched = [join_records(parts, device)]
        return self._matched[0]

    def _match_waiting(self) -> None:
        if self._waiting:
            chunks, device = self._waiting.chunks()
            match = partial(match_batches, settings=self.settings, device=device)
            for records in in_parallel(match, chunks, device, self._waiting.cost):
                self._keep(records)
            self._waiting = WaitingBatches(self.settings.fields)

    def _keep(self, records: MatchRecords) -> None:
        self._matched.append(join_records([records], _CPU) if self.keep_on_cpu else records)
