"""Check every case and print the results as Markdown: python -m tests.detection_benchmark.sixth_family [--dry-run]."""

from tests.detection_benchmark.family_runner import Family, run_family
from tests.detection_benchmark.sixth_family.datasets import generate_pairs
from tests.detection_benchmark.sixth_family.mistakes import EXPRESSION_MISTAKES, POSITION_MISTAKES
from tests.detection_benchmark.sixth_family.models import MODELS, SPATIAL_MODELS, sample_posterior_counts

FAMILY = Family(generate_pairs, EXPRESSION_MISTAKES, POSITION_MISTAKES, MODELS, SPATIAL_MODELS, sample_posterior_counts)

if __name__ == "__main__":
    run_family(FAMILY)
