"""All that decides a capture's events, at one snapshot. The events are a function of this and nothing else."""

from dataclasses import dataclass

import numpy as np

from cannstream.associate.acl_graphs import AclGraphs
from cannstream.associate.batches import Batches
from cannstream.associate.operator_cache import OperatorCache
from cannstream.associate.window import Source, Traits
from cannstream.capture.info import Clock
from cannstream.capture.names import Names
from cannstream.capture.records import Ints, Rows
from cannstream.events.table import KEY


@dataclass(frozen=True, slots=True)
class View:
    """Reads as it did when it was made, though the files have grown since."""

    source: Source
    traits: Traits
    clock: Clock
    names: Names
    batches: Batches
    graphs: AclGraphs
    cache: OperatorCache


def event_keys(places: Ints, stamps: Ints, numbers: Ints | int = 0) -> Rows:
    """The stamp tells apart the records of a capture that was made again under the same name."""
    keys = np.empty(len(places), KEY)
    keys["place"], keys["check"], keys["number"] = places, stamps & 0xFFFFFFFF, numbers
    return keys
