"""A COCO results file of what `validate` or `test` scored."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import fsspec

from lightning_detmap.inputs.adapters.coco_writer import coco_entries, image_ids, stated_image_id
from lightning_detmap.inputs.fields import Annotations
from lightning_detmap.inputs.sample_ids import SampleId
from lightning_detmap.ops.text import as_file_name
from lightning_detmap.rules.settings import Settings
from lightning_detmap.state.records import MatchRecords

# They travel among the match records' texts, and so are gathered and counted once as those are.
PREDICTIONS = "predictions"


def encoded_predictions(preds: Annotations, targets: Annotations, settings: Settings) -> list[Any]:
    """For each image, its `image_id` or None, and its results as JSON."""
    return [
        [stated_image_id(pred, target), json.dumps(coco_entries(pred, "preds", settings))]
        for pred, target in zip(preds, targets, strict=True)
    ]


def predictions_by_id(records: MatchRecords, unrepeated: Mapping[Any, int]) -> dict[SampleId, Any]:
    """Each image once, also if the sampler repeats it on purpose."""
    ids = records.sample_ids()
    if len(set(ids)) < len(ids):  # the position of an image without an id is another's id
        ids = [*range(len(ids))]
    pairs = zip(ids, records.text(PREDICTIONS), strict=True)
    return {unrepeated.get(sample_id, sample_id): encoded for sample_id, encoded in pairs}


def write_predictions(folder: str, group: str, predictions: Mapping[SampleId, Any]) -> str:
    """Beside any earlier file. Returns the path."""
    stem = f"{folder}/{as_file_name(group)}_predictions"
    files, _ = fsspec.url_to_fs(stem)
    paths = (f"{stem}{f'-v{n}' if n else ''}.json" for n in itertools.count())
    path = next(path for path in paths if not files.exists(path))
    ids = image_ids([stated for stated, _ in predictions.values()], [*predictions], "sample ids")
    results = [
        {"image_id": image_id, **entry}
        for image_id, (_, entries) in zip(ids, predictions.values(), strict=True)
        for entry in json.loads(entries)
    ]
    files.makedirs(folder, exist_ok=True)
    files.pipe_file(path, json.dumps(results).encode())
    return path
