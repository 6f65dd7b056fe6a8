"""The per-class tables that are printed when a Trainer's call ends."""

import sys
from collections.abc import Mapping
from typing import Any

from lightning_detmap.ops.text import encodable
from lightning_detmap.table import class_table


def print_tables(title: str, summaries: Mapping[str, Mapping[str, Any]], note: str = "") -> None:
    """`summaries` are by IoU type. `note` says where their confidence threshold came from."""

    def escape(text: str) -> str:
        return encodable(text, getattr(sys.stdout, "encoding", None) or "utf-8")

    for iou_type, summary in summaries.items():
        fitness, confidence = summary["scores"]["fitness"], summary["confidence"]
        facts = [f"{summary['protocol']} {iou_type}"]
        facts += [] if fitness is None else [f"fitness {fitness:.4f}"]
        facts += [] if confidence is None else [f"P and R at confidence {confidence:.3g}{note}"]
        table = class_table(summary, escape=escape)
        print(f"\n{escape(title)}: {', '.join(facts)}\n{table}", flush=True)
