"""The match records of each named subset of the images."""

from collections import defaultdict
from dataclasses import replace

from lightning_detmap.analysis.matches import EpochMatches
from lightning_detmap.ops.devices import integers
from lightning_detmap.rules.limits import check_limit
from lightning_detmap.state.records import SUBSETS


def subset_matches(matches: EpochMatches) -> dict[str, EpochMatches]:
    """By name, in alphabetical order. Images keep the sample ids that they have in the whole."""
    records, members = matches.records, defaultdict(list)
    for image, names in enumerate(records.texts.get(SUBSETS, ())):
        for name in names or ():
            members[name].append(image)
    check_limit("subsets", len(members))
    texts = {name: values for name, values in records.texts.items() if name != SUBSETS}
    records = replace(records.with_positions_as_ids(), texts=texts)
    return {
        name: replace(
            matches, records=records.select_images(integers(members[name], records.device))
        )
        for name in sorted(members)
    }
