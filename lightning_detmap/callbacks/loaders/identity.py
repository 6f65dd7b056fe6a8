"""From what each rank loaded, a sample id per image: equal for copies, and in dataset order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from lightning_detmap.callbacks.loaders.tracking import ImageSource, Index, LoadedSamples


class Identities(NamedTuple):
    ids: list[list[int]]  # by rank and image
    left_out: int  # samples that no rank fetched
    is_certain: bool  # False if an image may count twice
    unrepeated: dict[int, int]  # if the sampler repeats on purpose: what each id would otherwise be


class _ImageKey(NamedTuple):
    """Equal for copies of one image. Its order is the dataset order."""

    position: int  # of its sample
    dataset: int = 0
    repeat: int = 0
    part: int = 0
    other_candidates: str = ""


def identify(loaded: Sequence[LoadedSamples], images: Sequence[list[ImageSource]]) -> Identities:
    """Both arguments have an entry per rank."""
    datasets, is_certain = _datasets(loaded)
    keys: list[list[_ImageKey]] = [[] for _ in loaded]
    left_out = 0
    for dataset, ranks in enumerate(datasets):
        samples = [loaded[rank] for rank in ranks]
        sampled = _commonly_sampled(samples)
        fetched = Counter(_interleaved([one.fetched for one in samples]))
        wanted = Counter(sampled or ())  # only a sampler that all ranks share repeats on purpose
        position = _dataset_order([*(sampled or ()), *fetched])
        seen: dict[ImageSource, int] = defaultdict(int)
        for rank in ranks:
            for source in images[rank]:
                repeat = seen[source] % (wanted[source.sample] or 1)
                seen[source] += 1
                key = position[source.sample], dataset, repeat, source.part, source.other_candidates
                keys[rank].append(_ImageKey(*key))
        distinct = sum(min(count, wanted[index] or 1) for index, count in fetched.items())
        size = samples[0].dataset_size if sampled is None else samples[0].sampler_size
        left_out += max(0, (size or 0) - distinct)
        is_ambiguous = any(source.other_candidates for source in seen)
        is_certain &= distinct == fetched.total() or not is_ambiguous
    id_of, unrepeated = _ids_of(set(chain(*keys))), {}
    if any(key.repeat for key in id_of):
        of_firsts = _ids_of({key._replace(repeat=0) for key in id_of})
        unrepeated = {number: of_firsts[key._replace(repeat=0)] for key, number in id_of.items()}
    ids = [[id_of[key] for key in own] for own in keys]
    return Identities(ids, left_out, is_certain, unrepeated)


def _ids_of(keys: set[_ImageKey]) -> dict[_ImageKey, int]:
    """The dataset index, wherever it is enough."""
    by_index = all(key == _ImageKey(key.position) for key in keys)
    return {key: key.position if by_index else number for number, key in enumerate(sorted(keys))}


def _datasets(loaded: Sequence[LoadedSamples]) -> tuple[list[list[int]], bool]:
    """The ranks, grouped by the data set that they load from, and whether that is certain."""
    groups: list[list[int]] = []
    is_certain = True
    for rank, samples in enumerate(loaded):
        for group in groups:
            verdicts = {_same_dataset(samples, loaded[other]) for other in group}
            if verdicts == {True}:
                group.append(rank)
                break
            is_certain &= None not in verdicts
        else:
            groups.append([rank])
    return groups, is_certain


def _same_dataset(a: LoadedSamples, b: LoadedSamples) -> bool | None:
    """None if it can't be told."""
    if a.dataset_size != b.dataset_size:
        return False
    if a.is_sharded and b.is_sharded:
        return True
    pairs = [(a.digests[i], b.digests[i]) for i in a.digests.keys() & b.digests.keys()]
    if all(ours == theirs for ours, theirs in pairs):
        return True
    if not (a.is_augmented or b.is_augmented) or any(x.labels != y.labels for x, y in pairs):
        return False
    # Equal labels are evidence only if they differ from image to image.
    return 2 * len({one.labels for one in a.digests.values()}) > len(a.digests) or None


def _commonly_sampled(samples: Sequence[LoadedSamples]) -> list[Index] | None:
    """The sampler's indices, if every rank got the same ones and batched them plainly."""
    first = Counter(samples[0].sampled)
    same = all(one.has_plain_batches and Counter(one.sampled) == first for one in samples)
    return samples[0].sampled if same else None


def _dataset_order(indices: list[Index]) -> dict[Index, int]:
    """Integers order themselves. Other indices keep the order in which they came."""
    if all(isinstance(index, int) for index in indices):
        return {index: int(index) for index in indices}
    return {index: number for number, index in enumerate(dict.fromkeys(indices))}


def _interleaved(by_rank: list[list[Index]]) -> Iterator[Index]:
    return (index for row in zip_longest(*by_rank) for index in row if index is not None)
