"""Steps are the job's own, whatever its layers, graphs and micro-batches look like."""

import random
import zlib
from itertools import pairwise

import numpy as np
import pytest
from msgspec import msgpack

from cannstream.analysis.analyzer import CaptureFacts
from cannstream.analysis.steps import Steps
from cannstream.events.choice import Choice
from cannstream.events.table import EventTemplate

US, MS, S = 10**3, 10**6, 10**9
GRAPH, MODEL = "graph", "model"
LAYER = ["Norm", "MatMul", "Rope", "Cast", "Attention", "MatMul", "AddNorm", "Gemm", "SwiGlu", "Gemm"]


class Tasks:
    """As much of a table of tasks as `Steps` reads."""

    def __init__(self, names, times):
        kinds = sorted(set(names))
        self.templates = Choice([*map(template, kinds)], np.array([*map(kinds.index, names)]))
        self._columns = {"time_ns": np.array(times), "request_id": np.zeros(len(times), int)}

    def numbers(self, name):
        return self._columns[name]


def template(name):
    if name in (GRAPH, MODEL):
        return EventTemplate(
            {"kind": "host", "task_type": "MODEL_EXECUTE"} | ({"model_id": 1} if name == MODEL else {})
        )
    return EventTemplate({"kind": "compute", "compute": {"op_type": name}})


class Host:
    def __init__(self, seed):
        self.rng, self.names, self.times, self.begins, self.now = random.Random(seed), [], [], [], S

    def launch(self, names):
        for name in names:
            self.names.append(name)
            self.times.append(self.now)
            # Python takes longer over attention than over anything else in a layer.
            self.now += self.rng.randrange(15 * US, 40 * US) * (5 if name == "Attention" else 1)

    def step(self, names):
        self.begins.append(self.now)
        self.launch(names)
        self.now += self.rng.randrange(3 * MS, 9 * MS) * (8 if len(names) > 100 else 1)

    def steps(self, cuts=(), saved=None):
        found = []
        for first, end in pairwise([0, *cuts, len(self.names)]):
            finder = Steps(CaptureFacts(), saved)
            found += finder.host_events({"task": Tasks(self.names[first:end], self.times[first:end])})
            saved = finder.state()
        found += finder.finish(clean=True)
        return [each.fields for each in found]

    def spans(self, saved=None):
        whole = self.steps(saved=saved)
        assert self.steps(sorted(self.rng.sample(range(1, len(self.names)), 40)), saved) == whole
        return [(step["time_ns"], step["end_ns"]) for step in whole if "end_ns" in step]


def sampling(rng):
    return ["Logits", *["TopK"] * rng.choice([0, 1, 4]), "ArgMax"]


def eager(rng):
    return ["Gather", *LAYER * 12, *sampling(rng)]


def piecewise(rng):
    return [*[GRAPH, "Cache", "Attention"] * 12, GRAPH, *sampling(rng)]


SERVERS = {
    "a graph for each layer": lambda rng, n: ["Cast", *piecewise(rng)],
    "no kernel before the first graph": lambda rng, n: piecewise(rng),
    "eager prefill": lambda rng, n: eager(rng) if rng.random() < 0.2 else piecewise(rng),
    "regular prefill": lambda rng, n: [*(LAYER * 12 if n % 5 == 4 else [GRAPH, "Attention"] * 12), "Logits", "ArgMax"],
    "prefill only later": lambda rng, n: eager(rng) if n > 250 and n % 7 == 0 else piecewise(rng),
    "one graph": lambda rng, n: ["Fill", GRAPH, *sampling(rng)],
    "one graph and prefill": lambda rng, n: eager(rng) if rng.random() < 0.1 else [GRAPH, *sampling(rng)],
    "one graph among any kernels": lambda rng, n: [*rng.sample(LAYER, 2), GRAPH, *rng.sample(LAYER, 2)],
    "no kernel between graphs": lambda rng, n: [*[GRAPH] * 12, *sampling(rng)],
    "graphs alone": lambda rng, n: [GRAPH],
    "eager and uneven": lambda rng, n: ["Fill", "Cast", *(LAYER + ["Concat"] * (rng.random() < 0.3)) * 6, "ArgMax"],
    "eager and uneven later": lambda rng, n: ["Fill", "Cast", *["Pad"] * (n > 250 and n % 2), *LAYER * 6, "ArgMax"],
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("server", SERVERS)
def test_a_servers_steps_are_its_own(server, seed):
    host = Host(seed)
    for number in range(300):
        host.step(SERVERS[server](host.rng, number))
    replays = [time for name, time in zip(host.names, host.times, strict=True) if name == GRAPH]
    right = list(pairwise(replays if server == "one graph among any kernels" else host.begins))
    assert host.spans() in (right, right[1:])


@pytest.mark.parametrize("runs", [1, 8, 60])
def test_a_warm_up_does_not_hide_the_steps_after_it(runs):
    host = Host(runs)
    host.launch(["Zeros"] * 5)
    host.now += 20 * S
    for _ in range(runs):
        host.launch(["Gather", *LAYER * 12])
        host.now += 100 * MS
    for _ in range(200):
        host.step(piecewise(host.rng))
    assert [span for span in host.spans() if span[0] >= host.begins[1]] == list(pairwise(host.begins[1:]))


def test_replays_alone_are_steps_at_once_until_a_kernel_is_launched():
    host = Host(0)
    for _ in range(3):
        host.step([GRAPH])
    steps = Steps(CaptureFacts(), None).host_events({"task": Tasks(host.names, host.times)})
    assert [step.fields["time_ns"] for step in steps] == host.begins[:2]
    for _ in range(60):
        host.step(piecewise(host.rng))
    assert host.spans()[3:] == list(pairwise(host.begins[4:]))


def test_a_slow_start_does_not_leave_a_graph_for_each_layer_as_the_step():
    host = Host(0)
    for _ in range(5):
        host.launch(["Zeros"])
        host.now += S
    for _ in range(60):
        host.step([*[GRAPH, "Attention"] * 80, "Logits", "ArgMax"])
    assert host.spans()[-55:] == list(pairwise(host.begins[-56:]))


def test_layers_that_were_taken_for_steps_give_way_though_little_comes_between():
    host = Host(0)
    for _ in range(14):
        host.step(["Gather", *LAYER[:4] * 1000, "Logits", "ArgMax"])
    assert host.spans()[-2:] == list(pairwise(host.begins[-3:]))


@pytest.mark.parametrize("steps", [2, 3, 5, 20])
@pytest.mark.parametrize("batches", [2, 8])
def test_micro_batches_with_pauses_of_their_own_are_not_steps(batches, steps):
    host = Host(steps)
    for _ in range(steps):
        host.begins.append(host.now)
        for _ in range(batches):
            host.launch(["Gather", *LAYER * 4, "Loss", *[name + "Grad" for name in LAYER] * 4])
            host.now += 30 * MS
        host.launch(["Clip", *["Adam"] * 8])
        host.now += 90 * MS
    assert host.spans() == list(pairwise(host.begins))


def test_a_model_keeps_its_steps_beside_graphs_and_loses_them_once_it_stops():
    host = Host(0)
    for number in range(200):
        host.step([MODEL] * (number < 100) + piecewise(host.rng))
    spans, right = host.spans(), list(pairwise(host.begins))
    assert spans[:99] == right[:99] and spans[-75:] == right[-75:] and set(spans) <= set(right)


def test_a_state_in_which_each_replay_was_a_step_goes_on_with_whole_steps():
    host = Host(0)
    for _ in range(100):
        host.step(piecewise(host.rng))
    saved = zlib.compress(msgpack.encode({"steps": 7, "declared": True, "leader": -1, "begin_ns": S - MS}))
    assert host.spans(saved) == list(pairwise(host.begins[20:]))


def test_a_stored_opening_still_matches_a_kernel_whose_hash_is_now_a_replays():
    names = [next(name for n in range(9999) if zlib.crc32((name := f"Op{n}").encode()) & 0xFF == 0xFF), *"ABC"]
    host, opening = Host(0), bytes(zlib.crc32(name.encode()) & 0xFF for name in names)
    for _ in range(2):
        host.step(names)
    saved = zlib.compress(msgpack.encode({"pattern": {"opening": opening, "period": 4}}))
    assert [(step["time_ns"], step["end_ns"]) for step in host.steps(saved=saved)] == [tuple(host.begins)]
