"""The match records of each named subset of the images."""

from collections import defaultdict
from dataclasses import replace

import torch

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.indexing import positions
from lightning_detmap.rules.limits import check_limit
from lightning_detmap.state.records import SUBSETS


def subset_matches(matches: EpochMatches) -> dict[str, EpochMatches]:
    """By name, in alphabetical order. Images keep the sample ids that they have in the whole."""
    records, members = matches.records, defaultdict(list)
    for image, names in enumerate(records.texts.get(SUBSETS, ())):
        for name in names or ():
            members[name].append(image)
    check_limit("subsets", len(members))
    images = records.images
    ids = images.ids.where(images.has_id, positions(images.ids))
    records = replace(
        records,
        images=replace(images, ids=ids, has_id=torch.ones_like(images.has_id)),
        texts={name: values for name, values in records.texts.items() if name != SUBSETS},
    )
    return {
        name: replace(matches, records=records.select_images(ids.new_tensor(members[name])))
        for name in sorted(members)
    }
