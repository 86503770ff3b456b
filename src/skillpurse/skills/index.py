"""An inverted index of skill texts. It keeps counts and no statistics, so any subset can be ranked on its own."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from skillpurse.skills import cache
from skillpurse.skills.words import count_words, stems


class Text(NamedTuple):
    head: str  # name and description
    whole: str  # all of SKILL.md


class _Stored(Struct):
    """Flat arrays, so that loading makes no object for each posting."""

    lengths: list[int] = []  # of each text, in words
    terms: str = ""  # sorted, one a line
    starts: bytes = b""  # where each term's postings start, and then where the last end
    postings: bytes = b""  # pairs of a text's number and the term's count in it


class _File(Struct):
    keys: list[str] = []
    fields: tuple[_Stored, _Stored] = (_Stored(), _Stored())


class Field:
    """The index of one part of every text."""

    def __init__(self, stored: _Stored) -> None:
        self.lengths = stored.lengths
        self._terms = stored.terms.split("\n") if stored.terms else []
        self._starts = memoryview(stored.starts).cast("I")
        self._postings = memoryview(stored.postings).cast("I")

    def postings(self, term: str) -> tuple[list[int], list[int]]:
        """The numbers of the texts that have a term, and its count in each."""
        at = bisect_left(self._terms, term)
        if at == len(self._terms) or self._terms[at] != term:
            return [], []
        pairs = self._pairs(at)
        return pairs[::2].tolist(), pairs[1::2].tolist()

    def extended(self, texts: Iterable[str]) -> _Stored:
        lengths = list(self.lengths)
        added: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        stem: dict[str, str] = {}
        for batch in _counted(texts):
            stem |= stems({word for counts in batch for word in counts if word not in stem})
            for counts in batch:
                number = len(lengths)
                lengths.append(counts.total())
                for word, count in counts.items():
                    pairs = added[stem[word]]
                    if pairs and pairs[-2] == number:
                        pairs[-1] += count
                    else:
                        pairs.extend((number, count))
        old = {term: at for at, term in enumerate(self._terms)}
        terms = sorted(old.keys() | added.keys())
        starts, postings = array("I", [0]), bytearray()
        for term in terms:
            if term in old:
                postings += self._pairs(old[term])
            if term in added:
                postings += added.pop(term)
            starts.append(len(postings) // starts.itemsize)
        return _Stored(lengths, "\n".join(terms), starts.tobytes(), bytes(postings))

    def _pairs(self, at: int) -> memoryview:
        return self._postings[self._starts[at] : self._starts[at + 1]]


class Index(NamedTuple):
    numbers: dict[str, int]  # a text's key: its number in the postings
    fields: list[Field]


def open_index(path: Path | None, texts: Mapping[str, Callable[[], Text | None]]) -> Index:
    """The index at ``path``, with any of ``texts`` that it lacks added. A key must name its text's content."""
    file = cache.load(path, _File) or _File()
    known = set(file.keys)
    if texts.keys() - known and len(known - texts.keys()) > max(len(texts), 2_000):
        file, known = _File(), set()
    if new := {key: text for key, read in texts.items() if key not in known and (text := read())}:
        heads = Field(file.fields[0]).extended(text.head for text in new.values())
        wholes = Field(file.fields[1]).extended(text.whole for text in new.values())
        file = _File([*file.keys, *new], (heads, wholes))
        cache.save(path, file)
    return Index({key: number for number, key in enumerate(file.keys)}, [Field(stored) for stored in file.fields])


def _counted(texts: Iterable[str]) -> Iterable[list[Counter[str]]]:
    """In batches: stemming has a cost for each call, and counting everything first has one in memory."""
    batch = []
    for text in texts:
        batch.append(count_words(text))
        if len(batch) == 100:
            yield batch
            batch = []
    yield batch
