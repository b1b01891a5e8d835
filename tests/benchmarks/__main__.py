"""`make bench`: print every measurement of docs/performance.md as Markdown."""

import sys

from tests.benchmarks.advice import benchmark_calibration, benchmark_why
from tests.benchmarks.arc import benchmark_arc_check, benchmark_arc_context, benchmark_arc_metrics, benchmark_arc_peer
from tests.benchmarks.check import benchmark_check_against, benchmark_check_layouts, benchmark_check_shapes
from tests.benchmarks.cluster import benchmark_cluster
from tests.benchmarks.commands import benchmark_commands, benchmark_intake
from tests.benchmarks.scoring import benchmark_full_stages, benchmark_metrics, benchmark_scorer
from tests.benchmarks.season import benchmark_rank, benchmark_seasons

SECTIONS = {
    "check": benchmark_check_layouts,
    "against": benchmark_check_against,
    "shapes": benchmark_check_shapes,
    "arc": benchmark_arc_check,
    "arc-metrics": benchmark_arc_metrics,
    "arc-peer": benchmark_arc_peer,
    "arc-context": benchmark_arc_context,
    "metrics": benchmark_metrics,
    "stages": benchmark_full_stages,
    "scorer": benchmark_scorer,
    "why": benchmark_why,
    "calibration": benchmark_calibration,
    "intake": benchmark_intake,
    "seasons": benchmark_seasons,
    "cluster": benchmark_cluster,
    "rank": benchmark_rank,
    "commands": benchmark_commands,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
