"""`MeanAP` and `mean_ap`: the evaluator behind torchmetrics' `Metric` interface."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import rank_zero_warn
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from typing_extensions import override

from lightning_detmap.analysis.counts import bad_detections
from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.analysis.result_dict import result_dict
from lightning_detmap.evaluator import Evaluator
from lightning_detmap.geometry import DEFAULT_IOU_TYPE, IouType
from lightning_detmap.geometry.box_formats import BoxFormat
from lightning_detmap.inputs.adapters.coco_reader import read_coco
from lightning_detmap.inputs.adapters.coco_writer import write_coco
from lightning_detmap.inputs.class_names import ClassNames, read_class_names
from lightning_detmap.inputs.fields import Annotations
from lightning_detmap.inputs.sample_ids import SampleIds
from lightning_detmap.inputs.subsets import Subsets
from lightning_detmap.ops.devices import working_device
from lightning_detmap.report import Report, bad_detections_warning
from lightning_detmap.rules.arguments import (
    check_choice,
    check_flag,
    read_geometry_options,
    read_iou_types,
    read_protocol,
)
from lightning_detmap.rules.protocols import ProtocolName
from lightning_detmap.rules.scores import DEFAULT_FITNESS, check_fitness_weights, defined_scores
from lightning_detmap.rules.settings import Average, Settings
from lightning_detmap.state.exchange import gather_records
from lightning_detmap.state.records import MatchRecords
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
        box_format: How each box's numbers are to be read.
        iou_type: What to compare: boxes, masks or keypoints. A tuple scores each of several.
        iou_thresholds: By default 0.5 to 0.95 in steps of 0.05.
        rec_thresholds: By default 0 to 1 in steps of 0.01.
        max_detection_thresholds: Caps per image and class. By default 1, 10 and 100.
        class_metrics: Add per-class vectors to `compute()`. `report()` always has them.
        extended_summary: Add pycocotools' `precision`, `recall`, `scores` and `ious`.
        average: "macro", or "micro" to treat all classes as one.
        backend: Accepted as in torchmetrics. It has no effect.
        protocol: Whose rules of matching and integration to follow.
        target_box_format: The targets' format, if it is not `box_format`.
        keypoint_sigmas: How far each point may be off. By default COCO's, for 17 points.
        class_frequency: "r", "c" or "f" by label, for `map_rare` and so on, as in LVIS.
        fitness_weights: Weights by score name. By default `{"map_50": 0.1, "map": 0.9}`.
        uncap_dense: Lift the cap in an image and class that has more targets than the cap. By
            default only the callbacks do, and only without `max_detection_thresholds`. It has
            no effect under a protocol without that cap.
        area_ranges: `{name: (low, high)}` in square pixels, in place of small, medium and large.
        confusion_matrix: Put a confusion matrix in `report()`.
        error_analysis: Put error types and likely label mistakes in `report()`. By default only
            the callbacks do.
        warn_on_many_detections: Warn once if an image has more detections than the largest cap.
        kwargs: The options of every `torchmetrics.Metric`.

    Raises:
        ValueError: If an argument is out of range, or does not apply to the protocol.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = True  # as in torchmetrics, whose `Running` then refuses it
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    warn_on_many_detections = True
    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        *("box_format", "iou_type", "iou_thresholds", "rec_thresholds"),
        *("max_detection_thresholds", "extended_summary", "average", "settings"),
    ]

    def __init__(
        self,
        box_format: BoxFormat = "xyxy",
        iou_type: IouType | Sequence[IouType] = DEFAULT_IOU_TYPE,
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: Average = "macro",
        backend: Literal["pycocotools", "faster_coco_eval"] = "pycocotools",
        *,
        protocol: ProtocolName = "coco",
        target_box_format: BoxFormat | None = None,
        keypoint_sigmas: Sequence[float] | None = None,
        class_frequency: Mapping[int, str] | None = None,
        fitness_weights: Mapping[str, float] | None = None,
        uncap_dense: bool | None = None,
        area_ranges: Mapping[str, Sequence[float]] | None = None,
        confusion_matrix: bool = False,
        error_analysis: bool | None = None,
        warn_on_many_detections: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("backend", backend, ("pycocotools", "faster_coco_eval"))
        check_flag("class_metrics", class_metrics)
        rules, given = read_protocol(
            protocol,
            iou_thresholds=iou_thresholds,
            rec_thresholds=rec_thresholds,
            caps=max_detection_thresholds,
            uncap_dense=uncap_dense,
            area_ranges=area_ranges,
            class_frequency=class_frequency,
        )
        settings = Settings(
            rules,
            given,
            read_iou_types(iou_type),
            read_geometry_options(box_format, target_box_format, keypoint_sigmas),
            average,
            extended_summary,
            confusion_matrix,
            error_analysis,
        )
        # The default is not checked: thresholds without 0.5 are fine, and only lack a fitness.
        self.fitness_weights = (
            dict(DEFAULT_FITNESS)
            if fitness_weights is None
            else check_fitness_weights(fitness_weights, defined_scores(settings.rules.values()))
        )
        self.class_metrics = class_metrics
        if not warn_on_many_detections:
            self.warn_on_many_detections = False
        self._warned: set[str] = set()
        # The state is not registered with `add_state`, whose syncing, copying and comparing
        # assume that ranks, batches and instances all have tensors of like shapes and meanings.
        self._persistent[_STATE_KEY] = False
        self._evaluator = Evaluator(settings, self.fitness_weights, self.compute_on_cpu)
        self._is_empty = True

    @property
    def settings(self) -> Settings:
        return self._evaluator.settings

    box_format = property(lambda self: self.settings.geometry_options.box_format)
    iou_type = property(lambda self: self.settings.iou_types)
    iou_thresholds = property(lambda self: list(self.settings.protocol.iou_thresholds))
    rec_thresholds = property(lambda self: list(self.settings.protocol.recall_thresholds))
    max_detection_thresholds = property(
        lambda self: self.settings.describe()["max_detection_thresholds"]
    )
    extended_summary = property(lambda self: self.settings.extended_summary)
    average = property(lambda self: self.settings.average)

    @override
    def update(
        self,
        preds: Annotations,
        target: Annotations,
        sample_ids: SampleIds | None = None,
        subsets: Subsets | None = None,
    ) -> None:
        """Add a batch.

        Args:
            preds: A dict per image, with `labels` (n,), `scores` (n,), and `boxes` (n, 4, 5 or 8),
                `masks` (n, H, W) or `keypoints` (n, K, 2 or 3). Or one dict of those, batched.
            target: The same without `scores`. `iscrowd`, `area` and `difficult` (n,) are optional.
            sample_ids: An integer or a string per image. Equal ids count once, and ids order
                tied scores.
            subsets: A name or names per image, for `Report.subsets`.

        Raises:
            ValueError: If a field is missing or has the wrong shape. Nothing is added then.
        """
        self._refuse_if_synced()
        batch = self._evaluator.add(preds, target, sample_ids, subsets)
        self._count_update()
        if self.warn_on_many_detections and "cap" not in self._warned:
            self._warn_of_many_detections(batch.detections.counts)

    @torch.jit.unused
    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch as `update` does, and return what `compute` gives for that batch alone."""
        self._refuse_if_synced()
        before, epoch = dict(vars(self)), self._evaluator
        try:
            self._forward_cache = self._forward_reduce_state_update(*args, **kwargs)
            epoch.add_records(self._evaluator.records())
        except BaseException:
            vars(self).update(before)
            raise
        self._evaluator, self._is_empty = epoch, False
        return self._forward_cache

    @override
    def compute(self) -> dict[str, Any]:
        """Score every image since `reset`. Under DDP every rank must call it.

        Returns:
            torchmetrics' keys and `fitness`, as float32 tensors on the metric's device, with -1
            for undefined. `classes` has the labels.

        Raises:
            ValueError: If a target is inverted or not finite.
        """
        device = torch.device("cpu") if self.device.type == "meta" else self.device
        return result_dict(self._matches(), self.class_metrics, device)

    def report(self, class_names: ClassNames | None = None, iou_type: str | None = None) -> Report:
        """Analyse every image since `reset`. Under DDP every rank must call it.

        Args:
            class_names: A list, or a dict by label.
            iou_type: By default the first.

        Raises:
            ValueError: As `compute` does, or if the metric lacks this IoU type.
        """
        iou_type = iou_type or self.iou_type[0]
        check_choice("iou_type", iou_type, self.iou_type)
        return self.reports(class_names)[iou_type]

    def reports(self, class_names: ClassNames | None = None) -> dict[str, Report]:
        """The `report` of each IoU type."""
        names = read_class_names(class_names)
        with self._all_ranks():
            return {kind: Report(matches, names) for kind, matches in self._matches().items()}

    @override
    def reset(self) -> None:
        super().reset()
        self._evaluator, self._is_empty = self._evaluator.emptied(), True

    @override
    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the scalars of a result, or of a list of results. By default, of `compute()`."""

        def plotted(result: Mapping[str, Any]) -> dict[str, Tensor]:
            return {k: v for k, v in result.items() if isinstance(v, Tensor) and v.ndim == 0}

        val = self.compute() if val is None else val
        return self._plot(plotted(val) if isinstance(val, Mapping) else [*map(plotted, val)], ax)

    coco_to_tm = staticmethod(read_coco)

    def tm_to_coco(
        self,
        name: str | PathLike[str] = "tm_map_input",
        preds: Annotations | None = None,
        target: Annotations | None = None,
    ) -> None:
        """Write COCO files. Each image keeps its `image_id`, or else gets its position.

        Args:
            name: The files are `{name}_preds.json` and `{name}_target.json`.
            preds: As for `update`.
            target: As for `update`. Without it, only the results are written.

        Raises:
            ValueError: If `preds` is not given, or a field is not valid.
        """
        if preds is None:
            raise ValueError(
                "MeanAP keeps no boxes or masks, so pass what to export: "
                "`metric.tm_to_coco(name, preds, target)`"
            )
        write_coco(name, preds, target, self.settings)

    def _refuse_if_synced(self) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced: call `unsync()` before adding to it")

    def _count_update(self) -> None:
        # Module.__setattr__ would take a fifth of a small update.
        vars(self).update(_update_count=self._update_count + 1, _is_empty=False)

    def _matches(self) -> dict[str, EpochMatches]:
        if self._is_empty and self.update_called:
            raise TorchMetricsUserError(
                "This MeanAP was told of updates that it did not get. It can't share another "
                "metric's state: give it an entry of its own in `compute_groups`."
            )
        by_type = self._evaluator.matches(keep=self.compute_with_cache)
        if "bad" not in self._warned and (bad := bad_detections(by_type[self.iou_type[0]])):
            self._warned.add("bad")
            rank_zero_warn(bad_detections_warning(bad))
        return by_type

    def _warn_of_many_detections(self, counts: list[int]) -> None:
        settings = self._evaluator.settings
        if counts and max(counts) > settings.lowest_cap:
            self._warned.add("cap")
            rank_zero_warn(
                f"Encountered more than {settings.lowest_cap} detections in a single image. Only "
                f"the best {settings.lowest_cap} of each {settings.protocol.cap_scope} count: "
                "raise `max_detection_thresholds` if that is too few, or set "
                "`warn_on_many_detections=False`."
            )

    # Ranks

    @override
    def sync(
        self,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        """Hold every rank's match records until `unsync()`."""
        super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
        if should_sync and self._is_synced:
            own, group = self._evaluator, process_group or self.process_group
            gather = dist_sync_fn or self.dist_sync_fn
            records = gather_records(
                own.records(), own.settings, gather, group, self.compute_on_cpu
            )
            vars(self)["_cache"]["_evaluator"] = own  # which `unsync` puts back
            self._evaluator = own.with_records(records)

    @contextmanager
    def _all_ranks(self) -> Iterator[None]:
        """It gathers every time: a rank that answered from a cache would leave others waiting."""
        should_sync = self._to_sync and not self._is_synced
        try:
            self.sync(self.dist_sync_fn, should_sync=should_sync)
            yield
        finally:
            self.unsync(should_sync and self._is_synced)

    # The stock wrappers count failed updates, cache on single ranks and squeeze one-class vectors.

    @override
    def _wrap_update(self, update: Callable) -> Callable:
        return update

    @override
    def _wrap_compute(self, compute: Callable) -> Callable:
        @functools.wraps(compute)
        def on_all_ranks(*args: Any, **kwargs: Any) -> Any:
            with self._all_ranks():
                return compute(*args, **kwargs)

        return on_all_ranks

    # State

    @property
    @override
    def metric_state(self) -> dict[str, Any]:
        packed = pack_records(self._evaluator.records(), self.settings)
        return super().metric_state | {_STATE_KEY: packed}

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add another `MeanAP`'s images, or those of its `metric_state`, after this one's."""
        state = (
            incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        )
        if not isinstance(state, Mapping) or _STATE_KEY not in state:
            raise ValueError(
                f"Expected a MeanAP or its `metric_state`, but got {incoming_state!r:.80}"
            )
        self._evaluator.add_records(self._unpacked(state[_STATE_KEY]))
        self._count_update()
        self._reduce_states(state)  # those that a subclass has added

    @override
    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent[_STATE_KEY]:
            destination[prefix + _STATE_KEY] = self.metric_state[_STATE_KEY]

    @override
    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if prefix + _STATE_KEY in state_dict:
            records = self._unpacked(state_dict.pop(prefix + _STATE_KEY))
            self._evaluator, self._is_empty = self._evaluator.emptied(), False
            self._evaluator.add_records(records)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _unpacked(self, data: Any) -> MatchRecords:
        return unpack_records(data.to(working_device(data.device), copy=True), self.settings)

    @override
    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """The state follows a move to another device, and is never cast."""
        before, self._forward_cache = self.device, None
        super()._apply(fn, exclude_state)
        if self.device != before and self.device.type != "meta" and not self._is_empty:
            self._evaluator.move_to(self.device)
        return self


def mean_ap(
    preds: Annotations,
    target: Annotations,
    *,
    sample_ids: SampleIds | None = None,
    subsets: Subsets | None = None,
    class_names: ClassNames | None = None,
    **options: Any,
) -> Report:
    """Analyse these images alone, also under DDP.

    Args:
        preds: As for `MeanAP.update`.
        target: As for `MeanAP.update`.
        sample_ids: As for `MeanAP.update`.
        subsets: As for `MeanAP.update`.
        class_names: A list, or a dict by label.
        options: The arguments of `MeanAP`.

    Returns:
        The report of the first IoU type.

    Raises:
        ValueError: If an option, a field or a target is not valid.
    """
    metric = MeanAP(**{"sync_on_compute": False, **options})
    metric.update(preds, target, sample_ids, subsets)
    return metric.report(class_names)


def scalars(result: Mapping[str, Any]) -> dict[str, Tensor]:
    """Keep the part of a result that can be logged: `self.log_dict(scalars(metric.compute()))`.

    Args:
        result: Of a `MeanAP`, or of a `MetricCollection` that holds some.

    Returns:
        Its 0-dimensional float tensors, without those of our scores that are undefined.
    """
    return {
        key: value
        for key, value in result.items()
        if isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
        if not (any(word in key for word in ("map", "mar_", "fitness")) and value == -1)
    }
