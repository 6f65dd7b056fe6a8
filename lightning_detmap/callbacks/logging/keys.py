"""The names under which one loader's scores and figures are logged."""

from dataclasses import dataclass, replace

from lightning_detmap.geometry import GEOMETRIES
from lightning_detmap.rules.scores import OPERATING_SCORES, score_table
from lightning_detmap.rules.settings import Settings


@dataclass(frozen=True)
class LoaderKeys:
    settings: Settings
    prefix: str
    stage: str  # "val" or "test"
    loader: int = 0
    name: str = ""  # the loader's key, if the loaders came in a dict

    @classmethod
    def of_validation_key(cls, key: str, settings: Settings, prefix: str) -> "LoaderKeys | None":
        """The keys among which this one is, or will be. None if it is not ours."""
        number = key.removeprefix(f"{prefix}val_").partition("/")[0].partition("_")[0]
        keys = cls(settings, prefix, "val", int(number) if number.isdecimal() else 0)
        # The IoU types may yet be taken from the user's metric.
        every_type = tuple(
            dict.fromkeys(kind.iou_type for kind in GEOMETRIES if kind.is_in_torchmetrics)
        )
        widest = replace(keys, settings=replace(settings, iou_types=every_type))
        return keys if key in keys or key in widest else None

    @property
    def group(self) -> str:
        return self.prefix + (f"{self.stage}_{self.loader}" if self.loader else self.stage)

    @property
    def title(self) -> str:
        return f"{self.group} ({self.name})" if self.name else self.group

    def of_type(self, iou_type: str, name: str) -> str:
        """As in "val/map" or "val/segm_pr_curve"."""
        return f"{self.group}/{self.settings.type_prefix(iou_type)}{name}"

    def by_class(self, iou_type: str, name: str) -> str:
        """The group of a value that each class or error type has, as in "val_ap"."""
        return f"{self.group}_{self.settings.type_prefix(iou_type)}{name}"

    @property
    def by_subset(self) -> str:
        """The group of each subset's fitness."""
        return f"{self.group}_fitness"

    def __contains__(self, key: str) -> bool:
        """Whether it names a score of this loader for which higher is better, defined or not."""
        for kind, rules in self.settings.rules.items():
            names = ("fitness", *score_table(rules), *OPERATING_SCORES)
            if key in [self.of_type(kind, name) for name in names]:
                return True
            if key.startswith(self.by_class(kind, "ap/")):
                return True
        return key == f"{self.group}/fitness" or key.startswith(f"{self.by_subset}/")
