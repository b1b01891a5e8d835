"""Print the result of every case: python -m tests.detection_benchmark.seventh_family [--dry-run]."""

from tests.detection_benchmark.family_runner import Family, run_family
from tests.detection_benchmark.seventh_family.datasets import generate_pairs
from tests.detection_benchmark.seventh_family.mistakes import EXPRESSION_MISTAKES, POSITION_MISTAKES
from tests.detection_benchmark.seventh_family.models import MODELS, SPATIAL_MODELS, shift_released_genes

FAMILY = Family(generate_pairs, EXPRESSION_MISTAKES, POSITION_MISTAKES, MODELS, SPATIAL_MODELS, shift_released_genes)

if __name__ == "__main__":
    run_family(FAMILY)
