"""A window's `hccl_op` events: one for each node span that holds communication."""

from typing import Any

import numpy as np

from cannstream.associate import digest
from cannstream.associate.naming import Namer, enum_name, known
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.paths import NONE, padded
from cannstream.associate.placement import Placement
from cannstream.associate.tasks import model_columns, operator_at, operator_digests, span_at, span_digests
from cannstream.associate.view import View, event_keys
from cannstream.capture.enums import HCCL_DATA_TYPE
from cannstream.capture.records import HCCL, NO_ID, Ints
from cannstream.events.table import Column, EventTemplate, Fields, Slot, Table, present

_ELEMENT_BYTES = {
    **dict.fromkeys(("INT8", "UINT8", "HIF8", "FP8E4M3", "FP8E5M2", "FP8E8M0"), 1),
    **dict.fromkeys(("INT16", "UINT16", "FP16", "BFP16"), 2),
    **dict.fromkeys(("INT32", "UINT32", "FP32"), 4),
    **dict.fromkeys(("INT64", "UINT64", "FP64"), 8),
    "INT128": 16,
}


class Collectives:
    """In order of begin. Which they are, and their groups, depend on no name."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        spans = placement.window.own_spans
        self.nodes = self._first_tasks = self.begins = np.zeros(0, np.int64)
        self.groups: list[int] = []
        may_reach_hccl = (spans["level"] == HCCL) | (spans.last > placement.window.until)
        if not may_reach_hccl.any():
            return
        tasks, begins = placement.all_tasks, placement.paths.column("begin")
        rows = np.flatnonzero((tasks.hccl != NONE) & (tasks.node != NONE) & placement.window.owns(begins[tasks.node]))
        nodes, firsts = np.unique(tasks.node[rows], return_index=True)
        order = np.argsort(begins[nodes], kind="stable")
        self.nodes, self._first_tasks, self.begins = nodes[order], rows[firsts][order], begins[nodes][order]
        if len(nodes):
            infos = placement.collectives
            self.groups = padded(infos.records["group"])[infos.earliest[self.nodes]].tolist()

    def __len__(self) -> int:
        return len(self.nodes)

    def table(self, view: View, operators: OperatorLookup, seqs: Ints) -> Table:
        placement, nodes, paths = self._placement, self.nodes, self._placement.paths
        firsts = placement.all_tasks.take(self._first_tasks)
        models, requests = model_columns(placement, firsts, view.batches.ids(firsts.records, view.traits)[0], view)
        inner = paths.last_node_directly_in()[nodes]
        basics, infos = placement.basics.earliest[nodes], placement.collectives.earliest[nodes]
        transfers = placement.transfers_by_node
        ranks, rank_sizes = (
            padded(transfers.records[field], NO_ID)[transfers.earliest[nodes]] for field in ("local_rank", "rank_size")
        )

        def make(row: int, namer: Namer) -> EventTemplate:
            operator = operator_at(placement.basics, basics[row])
            fields = present(
                time_ns=Slot("time_ns"),
                end_ns=Slot("end_ns"),
                name=namer.text(span_at(placement, nodes[row]).item),
                op_type=operator and namer.text(operator.op_type),
                thread_id=Slot("thread_id"),
                device_id=int(firsts.records["device"][row]),
                model_id=known(int(models[row])),
                request_id=None if requests[row] == NO_ID else Slot("request_id"),
                dynamic=operator and operator.dynamic,
                **({} if infos[row] == NONE else _described(placement.collectives.records.rows[infos[row]], namer)),
                rank=known(int(ranks[row])),
                rank_size=known(int(rank_sizes[row])),
                seq=Slot("seq"),
                kfc=None if inner[row] == NONE else namer.span(span_at(placement, inner[row]), "kfc_"),
            )
            return EventTemplate(fields)

        spans, described = span_digests(placement), placement.collectives.records
        contents = digest.combine(
            *(described[field] for field in ("flags", "data_type", "algorithm", "count", "group"))
        )
        digests = digest.combine(
            *(spans[nodes], spans[inner], padded(operator_digests(placement.basics))[basics], padded(contents)[infos]),
            *(firsts.records["device"], models, requests == NO_ID, ranks, rank_sizes),
        )
        begins, ends = view.clock.wall_ns(paths.column("begin")), view.clock.wall_ns(paths.column("end"))
        columns: dict[str, Column] = {
            "time_ns": begins[nodes],
            "end_ns": ends[nodes],
            "thread_id": paths.spans["thread"][nodes].astype(np.int64),
            "request_id": requests,
            "seq": seqs,
            "kfc_begin_ns": begins[inner],
            "kfc_end_ns": ends[inner],
        }
        keys = event_keys(paths.spans.places[nodes], self.begins)
        return Table("hccl_op", keys, operators.choose(operators.templates, digests, make), columns)


def _described(record: Any, namer: Namer) -> Fields:
    *_, flags, number, algorithm, count, group, _ = record.item()
    data_type = enum_name(HCCL_DATA_TYPE, number)
    size = count * _ELEMENT_BYTES[data_type] if data_type in _ELEMENT_BYTES else 2**63
    return {
        "relay": bool(flags & 1),
        "retry": bool(flags & 2),
        "data_type": data_type,
        "algorithm": namer.text(algorithm),
        "count": count if count < 2**63 else None,
        "group": namer.text(group),
        "bytes": size if size < 2**63 else None,
    }
