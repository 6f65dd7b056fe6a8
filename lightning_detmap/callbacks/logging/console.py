"""The per-class tables that are printed when a Trainer's call ends."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.ops.text import encodable, printable
from lightning_detmap.table import class_table


def print_best(record: Record | None, loaders: Sequence[LoaderEvaluation]) -> None:
    """Without `loaders`, the record still has the deciding one."""
    if not record:
        return
    title = f"Best epoch {record['epoch']}, step {record['global_step']}"
    tables = {one.keys.title: _summaries(one) for one in loaders} or {
        record["loader"]: record["reports"]
    }
    for name, summaries in tables.items():
        _print_tables(title if [*tables] == ["val"] else f"{title}, {name}", summaries)


def print_latest(loaders: Sequence[LoaderEvaluation]) -> None:
    for loader in loaders:
        _print_tables(loader.keys.title, _summaries(loader), _source_of_confidence(loader))


def _summaries(loader: LoaderEvaluation) -> dict[str, Any]:
    return {kind: report.summary() for kind, report in loader.reports.items()}


def _source_of_confidence(loader: LoaderEvaluation) -> str:
    if loader.keys.stage != "test" or loader.keys.settings.protocol.operating_point == "fixed":
        return ""
    if loader.has_given_confidence:
        return " (chosen on the validation data)"
    return " (chosen on this test data, as no validation of these weights is known)"


def _print_tables(title: str, summaries: Mapping[str, Mapping[str, Any]], note: str = "") -> None:
    """`summaries` are by IoU type. `note` says where their confidence threshold came from."""

    def escape(text: str) -> str:
        return encodable(text, getattr(sys.stdout, "encoding", None) or "utf-8")

    for iou_type, summary in summaries.items():
        fitness, confidence = summary["scores"]["fitness"], summary["confidence"]
        facts = [f"{summary['protocol']} {iou_type}"]
        facts += [] if fitness is None else [f"fitness {fitness:.4f}"]
        facts += [] if confidence is None else [f"P and R at confidence {confidence:.3g}{note}"]
        table = class_table(summary, escape=escape)
        print(f"\n{escape(printable(title))}: {', '.join(facts)}\n{table}", flush=True)
