"""`MeanAP`: the engine behind torchmetrics' `Metric` interface."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import rank_zero_warn
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_detmap.analysis.result_dict import Results
from lightning_detmap.inputs.adapters import coco as coco_format
from lightning_detmap.inputs.batch import Batch
from lightning_detmap.inputs.class_names import ClassNames, read_class_names
from lightning_detmap.inputs.mending import Images
from lightning_detmap.inputs.reader import SampleIds, read_batch
from lightning_detmap.matching.batches import match_batches
from lightning_detmap.ops.threads import working_device
from lightning_detmap.report import Report, bad_detections_warning
from lightning_detmap.rules.scores import DEFAULT_FITNESS, check_fitness_weights
from lightning_detmap.rules.settings import (
    Settings,
    check_choice,
    check_flag,
    read_iou_types,
    read_protocol,
)
from lightning_detmap.state.buffer import Tally
from lightning_detmap.state.exchange import gather_records
from lightning_detmap.state.records import Records
from lightning_detmap.state.schema import pack_records, unpack_records

_STATE_KEY = "records"


class MeanAP(Metric):
    """Mean average precision, with the arguments and results of `MeanAveragePrecision`.

    >>> from torch import tensor
    >>> preds = [dict(boxes=tensor([[0, 0, 100, 82]]), scores=tensor([0.9]), labels=tensor([0]))]
    >>> target = [dict(boxes=tensor([[0, 0, 100, 100]]), labels=tensor([0]))]
    >>> metric = MeanAP()
    >>> metric.update(preds, target)
    >>> metric.compute()["fitness"]
    tensor(0.7300)

    Args:
        box_format: "xyxy", "xywh" or "cxcywh".
        iou_type: "bbox", "segm", or both in a tuple.
        iou_thresholds: By default 0.5 to 0.95 in steps of 0.05.
        rec_thresholds: By default 0 to 1 in steps of 0.01.
        max_detection_thresholds: Caps per image and class. By default 1, 10 and 100.
        class_metrics: Add per-class vectors to `compute()`. `report()` always has them.
        extended_summary: Add pycocotools' `precision`, `recall`, `scores` and `ious`.
        average: "macro", or "micro" to treat all classes as one.
        backend: Accepted as in torchmetrics. It has no effect.
        protocol: "coco", "yolov5", "yolov9", "yolov5-4.0", "ultralytics", "voc07" or "voc12".
        fitness_weights: Weights by score name. By default `{"map_50": 0.1, "map": 0.9}`.
        uncap_dense: Lift the cap in an image and class that has more targets than the cap. By
            default only the callbacks do, and only without `max_detection_thresholds`.
        area_ranges: `{name: (low, high)}` in square pixels, in place of small, medium and large.
        confusion_matrix: Put a confusion matrix in `report()`.
        warn_on_many_detections: Warn once if an image has more detections than the largest cap.
        kwargs: The options of every `torchmetrics.Metric`.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    warn_on_many_detections = True
    _computed: Any
    _forward_cache: Any

    def __init__(
        self,
        box_format: str = "xyxy",
        iou_type: str | Sequence[str] = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: str = "macro",
        backend: str = "pycocotools",
        *,
        protocol: str = "coco",
        fitness_weights: Mapping[str, float] | None = None,
        uncap_dense: bool | None = None,
        area_ranges: Mapping[str, Sequence[float]] | None = None,
        confusion_matrix: bool = False,
        warn_on_many_detections: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("backend", backend, ("pycocotools", "faster_coco_eval"))
        check_flag("class_metrics", class_metrics)
        rules = read_protocol(
            protocol,
            iou_thresholds=iou_thresholds,
            rec_thresholds=rec_thresholds,
            caps=max_detection_thresholds,
            uncap_dense=uncap_dense or False,
            area_ranges=area_ranges,
        )
        self.settings = Settings(
            rules, box_format, read_iou_types(iou_type), average, extended_summary, confusion_matrix
        )
        # The default is not checked: thresholds without 0.5 are fine, and only lack a fitness.
        self.fitness_weights = (
            dict(DEFAULT_FITNESS)
            if fitness_weights is None
            else check_fitness_weights(fitness_weights, rules)
        )
        self.class_metrics = class_metrics
        self.has_default_caps = max_detection_thresholds is None and uncap_dense is None
        if not warn_on_many_detections:
            self.warn_on_many_detections = False
        self._warned: set[str] = set()
        # The state is not registered with `add_state`, whose syncing, copying and comparing
        # assume that ranks, batches and instances all have tensors of like shapes and meanings.
        self._persistent[_STATE_KEY] = False
        self.reset()

    box_format = property(lambda self: self.settings.box_format)
    iou_type = property(lambda self: self.settings.iou_types)
    iou_thresholds = property(lambda self: list(self.settings.protocol.iou_thresholds))
    rec_thresholds = property(lambda self: list(self.settings.protocol.recall_thresholds))
    max_detection_thresholds = property(lambda self: list(self.settings.protocol.caps))
    extended_summary = property(lambda self: self.settings.extended_summary)
    average = property(lambda self: self.settings.average)

    def update(self, preds: Images, target: Images, sample_ids: SampleIds | None = None) -> None:
        """Add a batch. Images with equal `sample_ids` count once, and ids order tied scores."""
        self._tally.add_batch(self._read(preds, target, sample_ids))
        self._count_update()

    def forward(
        self, preds: Images, target: Images, sample_ids: SampleIds | None = None
    ) -> dict[str, Any]:
        """Add a batch, and return the results of that batch alone."""
        batch = self._read(preds, target, sample_ids)
        records = match_batches([batch], self.settings, batch.device)
        shown = self._gathered(records) if self.dist_sync_on_step else records
        self._forward_cache = self._evaluate(shown).tensors(self.class_metrics)
        self._tally.add_records(records)
        self._count_update()
        return self._forward_cache

    def compute(self) -> dict[str, Any]:
        """float32 tensors, -1 for undefined. Under DDP every rank must call it."""
        return self._results().tensors(self.class_metrics)

    def report(self, class_names: ClassNames | None = None, iou_type: str | None = None) -> Report:
        """All results of one IoU type, by default the first. Under DDP every rank must call it."""
        iou_type = iou_type or self.iou_type[0]
        check_choice("iou_type", iou_type, self.iou_type)
        return self._results().report(iou_type, read_class_names(class_names))

    def reports(self, class_names: ClassNames | None = None) -> dict[str, Report]:
        """A report for each IoU type."""
        names, results = read_class_names(class_names), self._results()
        return {iou_type: results.report(iou_type, names) for iou_type in self.iou_type}

    def reset(self) -> None:
        super().reset()
        self._tally = Tally(self.settings, keep_on_cpu=self.compute_on_cpu)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the scalars of a result, or of a list of results. By default, of `compute()`."""

        def scalars(result: Mapping[str, Any]) -> dict[str, Tensor]:
            return {k: v for k, v in result.items() if isinstance(v, Tensor) and v.ndim == 0}

        val = self.compute() if val is None else val
        return self._plot(scalars(val) if isinstance(val, Mapping) else [*map(scalars, val)], ax)

    coco_to_tm = staticmethod(coco_format.read_coco)

    def tm_to_coco(
        self,
        name: str | PathLike[str] = "tm_map_input",
        preds: Images | None = None,
        target: Images | None = None,
    ) -> None:
        """Write `preds` and `target` to `{name}_preds.json` and `{name}_target.json`."""
        if preds is None or target is None:
            raise ValueError(
                "MeanAP keeps no boxes or masks, so pass what to export: "
                "`metric.tm_to_coco(name, preds, target)`"
            )
        coco_format.write_coco(name, preds, target, self.settings)

    def _read(self, preds: Images, target: Images, sample_ids: SampleIds | None) -> Batch:
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced: call `unsync()` before adding to it")
        batch = read_batch(preds, target, sample_ids, self.settings)
        cap = self.settings.protocol.cap
        if self.warn_on_many_detections and cap and max(batch.preds.counts, default=0) > cap:
            self._warn_once(
                "cap",
                f"Encountered more than {cap} detections in a single image. Only the best {cap} of "
                "each class count: raise `max_detection_thresholds` if that is too few, or set "
                "`warn_on_many_detections=False`.",
            )
        return batch

    def _count_update(self) -> None:
        # Module.__setattr__ would take a fifth of a small update.
        vars(self).update(_update_count=self._update_count + 1, _computed=None)

    def _results(self) -> Results:
        # A rank that answered from its cache would leave the others waiting.
        if self._to_sync and not self._is_synced and self.distributed_available_fn():
            return self._evaluate(self._gathered(self._tally.records()))
        results = self._computed or self._evaluate(self._tally.records())
        self._computed = results if self.compute_with_cache else None
        return results

    def _evaluate(self, records: Records) -> Results:
        results = Results(records, self.settings, self.fitness_weights)
        if results.bad_detections:
            self._warn_once("bad", bad_detections_warning(results.bad_detections))
        return results

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            rank_zero_warn(message)

    # Ranks

    def _gathered(
        self, records: Records, gather: Callable | None = None, group: Any = None
    ) -> Records:
        if not self.distributed_available_fn():
            return records
        gather, group = gather or self.dist_sync_fn, group or self.process_group
        return gather_records(records, self.settings, gather, group, stay=self.compute_on_cpu)

    def sync(
        self,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        """Hold every rank's records until `unsync()`."""
        if self._is_synced and should_sync:
            raise TorchMetricsUserError("The Metric has already been synced.")
        if should_sync and (distributed_available or self.distributed_available_fn)():
            everything = self._gathered(self._tally.records(), dist_sync_fn, process_group)
            self._cache = {"_tally": self._tally, "_computed": None}  # type: ignore[dict-item]
            self._replace_state(everything)
            self._is_synced = True

    # State

    @property
    def metric_state(self) -> dict[str, Any]:
        return {_STATE_KEY: pack_records(self._tally.records(), self.settings)}

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add another `MeanAP`'s images, or those of its `metric_state`, after this one's."""
        state = (
            incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        )
        if not isinstance(state, Mapping) or _STATE_KEY not in state:
            raise ValueError(
                f"Expected a MeanAP or its `metric_state`, but got {incoming_state!r:.80}"
            )
        self._tally.add_records(self._unpacked(state[_STATE_KEY]))
        self._count_update()

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        if self._persistent[_STATE_KEY]:
            destination[prefix + _STATE_KEY] = self.metric_state[_STATE_KEY]

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if prefix + _STATE_KEY in state_dict:
            self._replace_state(self._unpacked(state_dict.pop(prefix + _STATE_KEY)))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _unpacked(self, data: Any) -> Records:
        return unpack_records(data.to(working_device(data.device), copy=True), self.settings)

    def _replace_state(self, records: Records) -> None:
        self._tally = Tally(self.settings, keep_on_cpu=self.compute_on_cpu)
        self._tally.add_records(records)
        self._computed = None

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """The state follows a move to another device, and is never cast."""
        before, self._computed, self._forward_cache = self.device, None, None
        super()._apply(fn, exclude_state)
        if self.device != before and self.device.type != "meta":
            self._tally.records(self.device)
        return self

    # The stock wrappers count failed updates, cache on single ranks and squeeze one-class vectors.

    def _wrap_update(self, update: Callable) -> Callable:
        return update

    def _wrap_compute(self, compute: Callable) -> Callable:
        return compute


def mean_ap(
    preds: Images,
    target: Images,
    *,
    sample_ids: SampleIds | None = None,
    class_names: ClassNames | None = None,
    **options: Any,
) -> Report:
    """The report of these images alone, also under DDP. `options` are those of `MeanAP`."""
    metric = MeanAP(**{"sync_on_compute": False, **options})
    metric.update(preds, target, sample_ids)
    return metric.report(class_names)
