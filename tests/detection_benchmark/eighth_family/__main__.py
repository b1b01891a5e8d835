"""Print the result of every case: python -m tests.detection_benchmark.eighth_family [--dry-run]."""

from tests.detection_benchmark.eighth_family.datasets import generate_pairs
from tests.detection_benchmark.eighth_family.mistakes import EXPRESSION_MISTAKES, POSITION_MISTAKES
from tests.detection_benchmark.eighth_family.models import MODELS, SPATIAL_MODELS, apply_local_fold_changes
from tests.detection_benchmark.family_runner import Family, run_family

FAMILY = Family(
    generate_pairs, EXPRESSION_MISTAKES, POSITION_MISTAKES, MODELS, SPATIAL_MODELS, apply_local_fold_changes
)

if __name__ == "__main__":
    run_family(FAMILY)
