"""A second simulator: negative binomial counts along branching lineages, in a bent tube that grows."""

import numpy as np

from tests.detection_benchmark.held_out.operations import log_normalize
from vecheck.fixtures.samples import Sample, StagePair

GENE_PREFIXES = (
    "Sox",
    "Hoxb",
    "Tbx",
    "Myl",
    "Wnt",
    "Fgf",
    "Krt",
    "Rpl",
    "Slc",
    "Zfp",
    "Gm",
    "Cdh",
    "Nkx2-",
    "Tmem",
    "mt-Nd",
)
PROGRAM_COUNT = 24

# Cell type -> (parent, fraction of the released stage, fraction of the later stage).
LINEAGE_TREE = {
    "Progenitor": (None, 0.12, 0.0),
    "Mesoderm": ("Progenitor", 0.22, 0.12),
    "Neuroectoderm": ("Progenitor", 0.20, 0.13),
    "Endoderm": ("Progenitor", 0.12, 0.10),
    "Surface ectoderm": ("Progenitor", 0.10, 0.09),
    "Cardiomyocyte": ("Mesoderm", 0.07, 0.14),
    "Somite": ("Mesoderm", 0.09, 0.13),
    "Endothelium": ("Mesoderm", 0.05, 0.07),
    "Erythroid": ("Mesoderm", 0.03, 0.07),
    "Neuron": ("Neuroectoderm", 0.0, 0.10),
    "Hepatoblast": ("Endoderm", 0.0, 0.05),
}


def sample_gene_symbols(gene_count, rng):
    numbers = rng.choice(gene_count * len(GENE_PREFIXES), gene_count, replace=False)
    return tuple(
        f"{GENE_PREFIXES[number % len(GENE_PREFIXES)]}{number // len(GENE_PREFIXES) + 1}" for number in numbers
    )


def sample_sparse_effects(row_count, gene_count, fraction, effect_size, rng):
    return (rng.random((row_count, gene_count)) < fraction) * rng.normal(
        0.4 * effect_size, effect_size, (row_count, gene_count)
    )


class LineageSimulator:
    def __init__(self, gene_count, rng):
        self.genes = sample_gene_symbols(gene_count, rng)
        self.baseline = rng.normal(0, 1.4, gene_count)
        self.dispersion = rng.lognormal(0.8, 0.6, gene_count)
        self.program_effects = sample_sparse_effects(PROGRAM_COUNT, gene_count, 0.07, 1.1, rng)
        self.spatial_effects = sample_sparse_effects(3, gene_count, 0.08, 0.7, rng)
        self.cell_cycle_effects = sample_sparse_effects(2, gene_count, 0.05, 0.5, rng)
        self.stage_effects = sample_sparse_effects(1, gene_count, 0.35, 0.45, rng)[0]
        activity = {None: np.zeros(PROGRAM_COUNT)}
        for name, (parent, *_) in LINEAGE_TREE.items():
            activity[name] = 0.6 * activity[parent]
            activity[name][rng.choice(PROGRAM_COUNT, 3, replace=False)] += rng.uniform(0.7, 1.3, 3)
        self.start_activities = np.array([activity[parent] for parent, *_ in LINEAGE_TREE.values()])
        self.end_activities = np.array([activity[name] for name in LINEAGE_TREE])
        self.centroids = rng.normal(0, 1, (len(LINEAGE_TREE), 3))
        self.centroids /= np.linalg.norm(self.centroids, axis=1, keepdims=True)

    def sample_cell_types(self, unit_coordinates, stage_index, rng):
        """Sample types by distance to their centroids, with weights fitted to the fractions in LINEAGE_TREE."""
        fractions = np.array([entry[1 + stage_index] for entry in LINEAGE_TREE.values()])
        probabilities = np.exp(-4 * ((unit_coordinates[:, None] - 0.7 * self.centroids) ** 2).sum(axis=2))
        for _ in range(20):
            probabilities *= fractions / (probabilities.mean(axis=0) + 1e-12)
            probabilities /= probabilities.sum(axis=1, keepdims=True)
        return rng.multinomial(1, probabilities).argmax(axis=1)

    def sample_stage(self, cell_count, stage_index, rng):
        angle = rng.uniform(0, 2 * np.pi, cell_count)
        radius = np.sqrt(rng.uniform(0.1, 1, cell_count))
        unit_coordinates = np.column_stack(
            [2 * rng.beta(1.3, 1.3, cell_count) - 1, radius * np.cos(angle), radius * np.sin(angle)]
        )
        type_indices = self.sample_cell_types(unit_coordinates, stage_index, rng)
        progress = rng.beta(3 + 2 * stage_index, 1.5, (cell_count, 1))
        activity = (1 - progress) * self.start_activities[type_indices] + progress * self.end_activities[type_indices]
        activity += rng.normal(0, 0.12, activity.shape)
        phase = rng.uniform(0, 2 * np.pi, cell_count)
        log_rates = (
            self.baseline
            + activity @ self.program_effects
            + unit_coordinates @ self.spatial_effects
            + stage_index * self.stage_effects
        )
        rates = np.exp(log_rates + np.column_stack([np.cos(phase), np.sin(phase)]) @ self.cell_cycle_effects)
        depth = rng.lognormal(np.log(0.4 * len(self.genes) + 30), 0.45, (cell_count, 1))
        means = depth * rates / rates.sum(axis=1, keepdims=True)
        counts = rng.negative_binomial(self.dispersion, self.dispersion / (self.dispersion + means))
        coordinates = (
            unit_coordinates * [420, 170 + 15 * stage_index, 125] * (1 - 0.2 * unit_coordinates[:, :1] * [0, 1, 1])
        )
        coordinates[:, 1] += (130 + 50 * stage_index) * unit_coordinates[:, 0] ** 2
        coordinates = coordinates * (1 + 0.4 * stage_index) + rng.uniform(500, 1500, 3)
        labels = np.array(list(LINEAGE_TREE))[type_indices]
        return Sample(log_normalize(counts), counts.astype(np.float32), labels, self.genes, coordinates)


def simulate_lineage_stage_pair(gene_count=600, cell_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    simulator = LineageSimulator(gene_count, rng)
    return StagePair(simulator.sample_stage(cell_count, 0, rng), simulator.sample_stage(cell_count, 1, rng))
