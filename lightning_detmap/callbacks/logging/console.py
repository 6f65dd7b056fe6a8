"""The per-class tables that are printed when a Trainer's call ends."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_detmap.callbacks.checkpoints.record import Record
from lightning_detmap.callbacks.loaders.evaluation import LoaderEvaluation
from lightning_detmap.comparison import compare_records
from lightning_detmap.ops.text import encodable, printable
from lightning_detmap.table import class_table, fitness_line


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


def print_verdict(best: Record, last: Record) -> None:
    """Whether choosing the best epoch over the last gained more than noise."""
    if best["global_step"] == last["global_step"]:
        sentence = "The last epoch is the best."
    elif None in (best["scores"]["fitness"], last["scores"]["fitness"]):
        sentence = "The best epoch or the last has no fitness, so they are not compared."
    else:
        try:
            comparison = compare_records(last, best)
            sentence = comparison.verdict("the last", f"The best epoch ({best['epoch']})")
        except ValueError:
            sentence = "The best epoch and the last had other targets, so they are not compared."
    print(f"\n{_escape(sentence)}", flush=True)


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
    for iou_type, summary in summaries.items():
        confidence = summary["confidence"]
        facts = [f"{printable(title)}: {summary['protocol']} {iou_type}", fitness_line(summary)]
        facts += [] if confidence is None else [f"P and R at confidence {confidence:.3g}{note}"]
        table = class_table(summary, escape=_escape)
        print(f"\n{_escape(', '.join(filter(None, facts)))}\n{table}", flush=True)


def _escape(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return encodable(text, encoding).replace("\\xb1", "+/-")
