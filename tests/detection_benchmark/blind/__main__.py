"""Print the result of every case: python -m tests.detection_benchmark.blind [--dry-run]."""

from tests.detection_benchmark.blind.datasets import generate_pairs
from tests.detection_benchmark.blind.mistakes import EXPRESSION_MISTAKES, POSITION_MISTAKES
from tests.detection_benchmark.blind.models import MODELS, SPATIAL_MODELS, shift_cell_types
from tests.detection_benchmark.family_runner import Family, run_family

FAMILY = Family(generate_pairs, EXPRESSION_MISTAKES, POSITION_MISTAKES, MODELS, SPATIAL_MODELS, shift_cell_types)

if __name__ == "__main__":
    run_family(FAMILY)
