"""AI Core counters on runs, and msprof's columns for them."""

import csv
import gzip
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from cannstream.capture.folder import Folder
from cannstream.capture.slices import list_slices
from cannstream.demo import records as r
from cannstream.demo.records import Core
from cannstream.demo.writer import CaptureWriter, Process
from cannstream.state import checkpoint
from engine.test_convergence import follow
from support.counters import PIPES, T, clock_rates, counted_run, counter_cells, launch, sample, write_counted_job
from support.engine import Live, replayed
from support.shared import CORPUS, SHARED, needs_shared

# At 1800 MHz, 24 blocks of 50 us each. The events are 1/10 to 8/10 of that.
CYCLES = 2_160_000
COUNTS = [CYCLES, *(CYCLES * tenths // 10 for tenths in range(1, 9))]
COUNTER_FILE = "device_0/data/ffts_profile.data.0.slice_0"


def one_kernel(path, core, *counts, counters=None, platform=5, blocks=24, ratio=0):
    with CaptureWriter(path / "PROF", Process(platform=platform)) as capture:
        launch(capture, T, 0, core, blocks, ratio)
        capture.device(counters=counters or sample()).add(*counted_run(T + 100, 0, core, *counts))
    (run,), cells = counter_cells(capture.path)
    return run, cells.get(0)


def pipes(prefix="", suffix="", **shares):
    pairs = (
        ((f"{prefix}{unit}{suffix}_time(us)", 50 * share), (f"{prefix}{unit}{suffix}_ratio", share))
        for unit, share in shares.items()
    )
    return dict(cell for pair in pairs for cell in pair)


def speeds(prefix="", **bytes_in_a_cycle):
    return {f"{prefix}{name}(GB/s)": each * 1.8e9 / 2**30 for name, each in bytes_in_a_cycle.items()}


def named(prefix, unit="", **values):
    return {prefix + name + unit: value for name, value in values.items()}


def hits(prefix):
    names = (f"{way}_cache_{end}" for way in ("write", "r0_read", "r1_read") for end in ("hit", "miss_allocate"))
    return {prefix + name: count for name, count in zip(names, COUNTS[1:], strict=False)}


def moved(prefix):
    tenth = CYCLES / 10 / 8
    sizes = {"read_main_memory": 7 + 8, "write_main_memory": 6, "GM_to_L1": 2 * (4 - 1), "L0C_to_L1": 1}
    sizes |= {"L0C_to_GM": 5 - 1, "GM_to_UB": 3, "UB_to_GM": 2}
    return {f"{prefix}{name}_datas(KB)": size * tenth for name, size in sizes.items()}


MAC_TYPES = {"mac_fp16_ratio": 0.1, "mac_int8_ratio": 0.2}
VEC_TYPES = {"vec_fp32_ratio": 0.3, "vec_fp16_ratio": 0.9, "vec_int32_ratio": 0.6, "vec_misc_ratio": 0.7}
CUBE_FOPS, VECTOR_FOPS = CYCLES * 4096, CYCLES * (3 * 64 + 4 * 128 + 5 * 64 + 6 * 64 + 7 * 32) // 10
CONFLICTS = {"vec_bankgroup_cflt_ratio": 0.1, "vec_bank_cflt_ratio": 0.2, "vec_resc_cflt_ratio": 0.3}
VECTOR_PIPES = pipes("aiv_", vec=0.1, scalar=0.3, mte2=0.5, mte3=0.6) | {"aiv_icache_miss_rate": 8 / 7}
MAIN_MEMORY = {"main_mem_read_bw": 5.6, "main_mem_write_bw": 6.4}
L2 = {"l2_read_bw": 128, "l2_write_bw": 153.6}
UB_SCALAR = {"ub_read_bw_scalar": 1.6, "ub_write_bw_scalar": 3.2}
L0_EVENTS, L2_EVENTS = "0x1b,0x1c,0x21,0x22,0x27,0x29,0x28,0x2a", "0x500,0x502,0x504,0x506,0x508,0x50a"
ARITHMETIC, MEMORY = "0x49,0x4a,0x4b,0x4c,0x4d,0x4e,0x4f", "0x15,0x16,0x31,0x32,0xf,0x10,0x12,0x13"

# Each set's events, and then the columns of the cube cores and of the vector cores.
ON_910B = {
    "PipeUtilization": (
        PIPES,
        pipes("aic_", mac=0.2, scalar=0.3, mte1=0.4, mte2=0.5, mte3=0.6) | {"aic_icache_miss_rate": 8 / 7},
        VECTOR_PIPES | {"cube_utilization(%)": 50},
    ),
    "PipeUtilizationExct": (
        "0x416,0x417,0x9,0x302,0xc,0x303,0x54,0x55",
        pipes("aic_", mac=0.3, scalar=0.3, mte1=0.4, mte2=0.5, fixpipe=0.6) | {"aic_icache_miss_rate": 8 / 7},
        VECTOR_PIPES | {"cube_utilization(%)": 50},
    ),
    "ArithmeticUtilization": (
        ARITHMETIC,
        named("aic_", **MAC_TYPES, cube_fops=CUBE_FOPS),
        named("aiv_", **VEC_TYPES, vector_fops=VECTOR_FOPS),
    ),
    "Memory": (
        MEMORY,
        speeds("aic_", l1_read_bw=153.6, l1_write_bw=51.2, **MAIN_MEMORY, **L2),
        speeds("aiv_", ub_read_bw=12.8, ub_write_bw=25.6, **MAIN_MEMORY, **L2),
    ),
    "MemoryL0": (
        L0_EVENTS,
        speeds("aic_", l0a_read_bw=51.2, l0a_write_bw=102.4, l0b_read_bw=153.6, l0b_write_bw=102.4)
        | speeds("aic_", l0c_read_bw_cube=716.8, l0c_write_bw_cube=819.2),
        speeds("aiv_", l0c_read_bw=128, l0c_write_bw=153.6),
    ),
    "MemoryUB": (
        "0x37,0x38,0x43,0x44",
        speeds("aic_", **UB_SCALAR),
        speeds("aiv_", ub_read_bw_vector=9.6, ub_write_bw_vector=12.8, **UB_SCALAR),
    ),
    "MemoryAccess": ("0x206,0x3d,0x3e,0x32,0x20c,0x50c,0x50d,0x50e", moved("aic_"), moved("aiv_")),
    "ResourceConflictRatio": ("0x64,0x65,0x66", {}, named("aiv_", **CONFLICTS)),
    "L2Cache": (L2_EVENTS, hits("aic_"), hits("aiv_")),
    "Custom:0x1,0x2a": ("0x1,0x2a", *(named(p, r1=COUNTS[1], r2a=COUNTS[2]) for p in ("aic_", "aiv_"))),
}
ON_310B = {
    "PipelineExecuteUtilization": (
        "0x12c,0x49,0x4a,0x9,0x302,0xc,0xd,0x303",
        pipes("", "_exe", vec=0.1, mac=0.5, scalar=0.4, mte1=0.5, mte2=0.6, mte3=0.7, fixpipe=0.8)
        | {"memory_bound": 1.2},
    ),
    "PipeUtilization": (
        PIPES,
        pipes(vec=0.1, mac=0.2, scalar=0.3, mte1=0.4, mte2=0.5, mte3=0.6)
        | {"icache_miss_rate": 8 / 7, "memory_bound": 2.5, "cube_utilization(%)": 50},
    ),
    "ArithmeticUtilization": (ARITHMETIC, MAC_TYPES | VEC_TYPES | {"cube_fops": CUBE_FOPS, "vector_fops": VECTOR_FOPS}),
    "Memory": (MEMORY, speeds(ub_read_bw=12.8, ub_write_bw=25.6, l1_read_bw=153.6, l1_write_bw=102.4, **MAIN_MEMORY)),
    "MemoryL0": (
        L0_EVENTS,
        speeds(l0a_read_bw=51.2, l0a_write_bw=102.4, l0b_read_bw=76.8, l0b_write_bw=102.4, l0c_read_bw=128)
        | speeds(l0c_write_bw=153.6, l0c_read_bw_cube=179.2, l0c_write_bw_cube=204.8),
    ),
    "MemoryUB": (
        "0x37,0x38,0x1a5,0x1a6,0x17f,0x180,0x191",
        speeds(ub_read_bw_vector=35.2, ub_write_bw_vector=22.4, **UB_SCALAR),
    ),
    "ResourceConflictRatio": ("0x64,0x65,0x66", CONFLICTS),
    "L2Cache": (L2_EVENTS, hits("")),
}


def assert_cells(cells, expected):
    assert list(cells) == list(expected)
    assert cells == pytest.approx(expected, abs=0.00051, rel=0)


@pytest.mark.parametrize("name", ON_910B)
@pytest.mark.parametrize("core", [Core.MIX_AIC, Core.MIX_AIV])
def test_each_set_of_a_910b_on_both_kinds_of_core(tmp_path, name, core):
    events, on_cube, on_vector = ON_910B[name]
    counters, halves = sample(name, events, PIPES if "Exct" in name else None), [[n // 2 for n in COUNTS]] * 2
    run, cells = one_kernel(tmp_path, core, COUNTS, *halves, counters=counters, ratio=1)
    cube, vector = {"aicore_time(us)": 50, "aic_total_cycles": CYCLES}, {"aiv_time(us)": 50, "aiv_total_cycles": CYCLES}
    assert_cells(cells, cube | on_cube | vector | on_vector)
    assert run.get("bound") == ("memory" if "Pipe" in name else None)
    assert run["counters"]["main_core"] == ("cube_core" if core == Core.MIX_AIC else "vector_core")


@pytest.mark.parametrize("name", ON_310B)
def test_each_set_of_a_310b(tmp_path, name):
    events, expected = ON_310B[name]
    _, cells = one_kernel(tmp_path, Core.AI_VECTOR_CORE, COUNTS, counters=sample(name, events), platform=7)
    assert_cells(cells, {"aicore_time(us)": 50, "total_cycles": CYCLES} | expected)


def test_an_event_has_plain_figures_for_the_kind_of_core_that_ran(tmp_path):
    run, cells = one_kernel(tmp_path, Core.AI_VECTOR_CORE, [9000, 7000, 0, 500, 0, 4000, 900, 60, 3], blocks=50)
    figures = {"cores": 48, "blocks": 50, "cycles": 9000, "duration_ns": 200, "vector_cycles": 7000}
    figures |= {"scalar_cycles": 500, "load_cycles": 4000, "store_cycles": 900, "icache_requests": 60}
    head = {"metric_set": "PipeUtilization", "rated_mhz": 1800, "mhz": 1800}
    assert run["counters"] == head | {"vector_core": figures | {"icache_misses": 3}}
    assert (run["bound"], cells["aic_total_cycles"], cells["aiv_time(us)"]) == ("vector", 0, 0.2)


def test_a_mix_kernel_with_no_block_counts_keeps_the_second_core_that_msprof_drops(tmp_path):
    vector = [1000, 950, *[0] * 7]
    run, cells = one_kernel(tmp_path, Core.MIX_AIC, [1000, 0, 400, *[0] * 6], vector, vector, blocks=0)
    assert (run["bound"], run["counters"]["vector_core"]["vector_cycles"]) == ("vector", 1900)
    assert (cells["aic_mac_ratio"], cells["aiv_total_cycles"], cells["aiv_vec_ratio"]) == (0.4, 0, 0)


@pytest.mark.parametrize("counts", [[10**13, *COUNTS[1:]], [CYCLES, 0, 3 * CYCLES, *[0] * 6], [9, *[0] * 7, 2**64 - 1]])
def test_an_impossible_counter_is_in_the_table_and_nowhere_else(tmp_path, counts):
    run, cells = one_kernel(tmp_path, Core.AI_CORE, counts)
    assert ("bound" in run, list(run["counters"])) == (False, ["metric_set", "rejected"])
    assert cells["aic_total_cycles"] == counts[0]


@pytest.mark.parametrize(
    "change", [{"ai_core_profiling_mode": "sample-based"}, {"ai_core_metrics": "New"}, {"ai_core_profiling_events": 7}]
)
def test_a_setup_with_no_counters_for_tasks_costs_only_those(tmp_path, change):
    run, cells = one_kernel(tmp_path, Core.AI_CORE, COUNTS, counters=sample() | change)
    assert (run["op_type"], "counters" in run, cells) == ("AI_CORE", False, None)
    with Folder.open(tmp_path / "PROF/device_0/data") as data:
        assert list_slices(data).unknown_files == 0


def graph_job(path, count, **options):
    """One task that runs many times. Returns the writer and each run's records, which have its number as cycles."""
    capture = CaptureWriter(path / "PROF")
    launch(capture, T, 0, Core.AI_CORE)
    capture.flush_names()
    capture.device(counters=sample(), **options)
    runs = (counted_run(T + n * 200_000, 0, Core.AI_CORE, [n, 0, n, *[0] * 6]) for n in range(1, count + 1))
    return capture, list(runs)


def cycles_of(events):
    return [run["counters"]["cube_core"]["cycles"] if "counters" in run else None for run in events.settled("run")]


def test_times_follow_the_clock_rate_as_each_kernel_ended(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        launch(capture, T, 0, Core.AI_CORE)
        for begin in (T + 10**6, T + 2 * 10**6, T + 3 * 10**6):
            capture.device(counters=sample()).add(*counted_run(begin, 0, Core.AI_CORE, COUNTS))
        changes = clock_rates((T + 2 * 10**6 + 50, 900), (T + 3 * 10**6, 2000))
        capture.device().data.add("lpmFreqConv.data.0", clock_rates() + changes)
    assert [row["aicore_time(us)"] for row in counter_cells(capture.path)[1].values()] == [50, 100, 45]
    assert replayed(capture.path).losses() == []


@pytest.mark.parametrize("kept", [0, 8, 50, 127])
def test_a_torn_or_missing_record_costs_only_its_own_run(tmp_path, kept):
    capture, runs = graph_job(tmp_path, 3)
    runs[1][1] = r.CounterRecord(runs[1][1][:kept])
    with capture:
        capture.device().add(*(record for run in runs for record in run))
    events = replayed(capture.path)
    assert cycles_of(events) == [1, None, 3]
    assert [loss["bytes"] for loss in events.losses()] == [kept] * (kept > 0)


def test_a_slice_that_has_aged_away_costs_only_its_counters(tmp_path):
    capture, runs = graph_job(tmp_path, 5, slice_bytes=256)
    with capture:
        capture.device().add(*(record for run in runs for record in run))
    (capture.path / COUNTER_FILE).unlink()
    events = replayed(capture.path)
    assert cycles_of(events) == [None, None, 3, 4, 5]
    assert [loss["reason"] for loss in events.losses()] == ["deleted"]


def test_counters_that_trail_far_behind_send_each_run_once_more(tmp_path):
    capture, runs = graph_job(tmp_path, 900)
    device = capture.device()
    with Live(capture.path) as live:
        for first in range(0, 1400, 100):
            device.add(*(log for log, _ in runs[first : first + 100]))
            device.add(*(counted for _, counted in runs[max(first - 500, 0) : max(first - 400, 0)]))
            device.flush()
            live.step()
            live.save()
            live.crash()
        capture.close()
        live.end()
    assert set(Counter(event["id"] for event in live.events if event["type"] == "run").values()) == {2}
    assert cycles_of(live) == list(range(1, 901))
    assert live.facts() == replayed(capture.path).facts()
    assert sum(sum(each["operators"]["cube_bound_ns"]) for each in live.settled("summary")) == 900 * 100_000


def test_runs_wait_a_moment_for_counters_and_no_longer(tmp_path):
    capture, ((log, counted), (later_log, _)) = graph_job(tmp_path, 2)
    capture.add(r.span(r.LAUNCH, T + 10**9, T + 10**9 + 1, "later"))
    capture.flush_names()
    with Live(capture.path) as live:
        for records, seconds, expected in (([log, later_log], 1, []), ([counted], 0.5, []), ([], 0.5, [1, None])):
            capture.device().add(*records)
            capture.device().flush()
            live.step(2**62, seconds=seconds)
            assert cycles_of(live) == expected
        assert live.counters.revisions["run"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_arrival_with_crashes(tmp_path, seed):
    rng, source = random.Random(seed), tmp_path / "source/PROF"
    write_counted_job(source, rng)
    live = follow(source, tmp_path / "live/PROF", rng, crashes=0.05 * (seed % 2), in_order=seed % 3 > 0)
    assert live.settled("run", "summary") == replayed(source).settled("run", "summary")
    assert all("counters" in run for run in live.settled("run"))


def test_runs_gain_counters_after_a_checkpoint_that_knew_none(tmp_path):
    """Release 0.1.0 did not read these files, as is also the case until `sample.json` has come."""
    write_counted_job(tmp_path / "source/PROF", random.Random(0))
    path = shutil.copytree(tmp_path / "source/PROF", tmp_path / "PROF")
    (path / "device_0/sample.json").rename(tmp_path / "sample.json")
    with Live(path) as live:
        live.step()
        assert {"counters" in run for run in live.settled("run")} == {False}
        live.saved = checkpoint.dump(replace(live.engine.checkpoint(), analysis=None))
        (tmp_path / "sample.json").rename(path / "device_0/sample.json")
        live.crash()
        live.end()
    assert live.settled("run", "summary") == replayed(tmp_path / "source/PROF").settled("run", "summary")


@needs_shared
@pytest.mark.parametrize("case", sorted(path.name for path in SHARED.glob("answers/real-*")))
def test_real_captures_give_msprofs_cells(case):
    runs, cells = counter_cells(next((CORPUS / case).glob("PROF_*")))
    with gzip.open(SHARED / "answers" / case / "op_summary.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    first = header.index("Context ID") + 1
    expected = [row[first:] for row in rows if row[first] != "N/A"]
    assert len(cells) == len(expected) > 0
    for ours, theirs in zip(cells.values(), expected, strict=True):
        assert list(ours) == header[first:]
        for (name, value), text in zip(ours.items(), theirs, strict=True):
            assert abs(value - float(text)) <= (value / 1000 if name == "cube_utilization(%)" else 0), name
    assert {"bound" in runs[row] for row in cells} == {case != "real-910b-eye"}
