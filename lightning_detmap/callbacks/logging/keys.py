"""The names under which one loader's scores and figures are logged."""

from dataclasses import dataclass

from lightning_detmap.rules.scores import OPERATING_SCORES, score_table
from lightning_detmap.rules.settings import Settings


@dataclass(frozen=True)
class LoaderKeys:
    settings: Settings
    stage: str  # "val" or "test"
    loader: int = 0

    @classmethod
    def of_validation_key(cls, key: str, settings: Settings) -> "LoaderKeys | None":
        """The keys among which this one is. None if it is not ours."""
        number = key.partition("/")[0].removeprefix("val_").partition("_")[0]
        keys = cls(settings, "val", int(number) if number.isdecimal() else 0)
        return keys if key in keys else None

    @property
    def group(self) -> str:
        return f"{self.stage}_{self.loader}" if self.loader else self.stage

    def of_type(self, iou_type: str, name: str) -> str:
        """As in "val/map" or "val/segm_pr_curve"."""
        return f"{self.group}/{self.settings.type_prefix(iou_type)}{name}"

    def by_class(self, iou_type: str, name: str) -> str:
        """The group of a value that each class has, as in "val_ap"."""
        return f"{self.group}_{self.settings.type_prefix(iou_type)}{name}"

    def __contains__(self, key: str) -> bool:
        """Whether it names one of this loader's scores, be it defined or not."""
        return key == f"{self.group}/fitness" or any(
            key.startswith(self.by_class(kind, "ap/"))
            or any(
                key == self.of_type(kind, name)
                for name in ("fitness", *score_table(rules), *OPERATING_SCORES)
            )
            for kind, rules in self.settings.rules.items()
        )
