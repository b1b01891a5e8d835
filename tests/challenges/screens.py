"""Simulated perturbation screens, and contracts for them that extend arc:2026."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd

CONTROL_LABEL = "non-targeting"
PERTURBATIONS = ("G2", "G10", "G31", "G47", "OUTSIDE")  # the last one names no gene of the panel


def simulate_screen(
    seed,
    *,
    effect_size=1.0,
    contexts="A",
    perturbations=PERTURBATIONS,
    cell_count=40,
    control_count=0,
    gene_count=80,
    library_size=None,
):
    """Return shuffled cells with overdispersed counts. The true effects do not depend on `seed`.

    G47 has no effect, and the last genes are too rare to be tested. A fixed `library_size` makes most values tie.
    """
    effect_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    means = np.concatenate([np.geomspace(40, 0.3, gene_count - 4), [0.002, 0.002, 0.001, 0]])
    blocks, labels = [], []
    for context in contexts:
        for label in (*perturbations, CONTROL_LABEL):
            effects = effect_rng.normal(0, 0.9, gene_count) * (effect_rng.random(gene_count) < 0.5)
            rates = means * np.exp(effects * effect_size * (label not in ("G47", CONTROL_LABEL)))
            rates[[label == f"G{index}" for index in range(gene_count)]] *= 0.1
            size = control_count if label == CONTROL_LABEL else cell_count
            rates = rates * rng.gamma(8, 1 / 8, (size, gene_count)) * rng.lognormal(0, 0.3, (size, 1))
            fractions = rates / rates.sum(axis=1, keepdims=True)
            blocks.append(rng.multinomial(library_size, fractions) if library_size else rng.poisson(rates))
            labels += [(context, label)] * size
    order = rng.permutation(len(labels))
    obs = pd.DataFrame(labels, columns=["context", "target_gene"]).iloc[order].rename(index=str)
    var = pd.DataFrame(index=[f"G{index}" for index in range(gene_count)])
    return anndata.AnnData(np.concatenate(blocks)[order].astype(np.float32), obs, var)


def write_arc_contract(genes, perturbations, contexts=None, cell_range=None, directory=Path()):
    """Write Arc's two lists, in the form that Arc publishes, and arc.toml. None keeps the setting of arc:2026."""
    (directory / "gene_names.csv").write_text("\n".join(["gene_name", *genes]) + "\n")
    (directory / "pert_counts.csv").write_text("\n".join(["target_gene", *perturbations]) + "\n", encoding="utf-8")
    text = 'extends = "arc:2026"\nname = "Arc"\ngenes.file = "gene_names.csv"\n'
    text += 'obs.target_gene.file = "pert_counts.csv"\n'
    if contexts:
        text += f"obs.context.values = {list(contexts)}\n"
    if cell_range:
        text += f"cells.per.min = {cell_range[0]}\ncells.per.max = {cell_range[1]}\n"
    (directory / "arc.toml").write_text(text)
    return directory / "arc.toml"


def write_matching_contract(prediction):
    """Write a contract that has the genes and the labels of `prediction`, with groups of any size."""
    perturbations, contexts = (sorted(set(prediction.obs[name])) for name in ("target_gene", "context"))
    return write_arc_contract(prediction.var_names, perturbations, contexts, (1, 10_000))
