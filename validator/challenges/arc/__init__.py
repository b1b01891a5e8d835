"""Arc's Virtual Cell Challenge, 2026: its metrics and total (cell-eval2 0.20.0), and its archive (vcc-cli 0.3.0).

`screen` reads the cells of each perturbation, `summaries` reduces them to per-gene statistics, `comparison` compares
those with the true ones for `metrics`, `anchors` scales the metrics, and `target` runs these steps for each context.
`archive` writes a .vcc.
"""
