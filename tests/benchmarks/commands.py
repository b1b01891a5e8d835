"""Benchmarks of the remaining commands, on small and large inputs."""

import shutil

from tests.benchmarks.scoring import ensure_scoring_inputs
from tests.benchmarks.timing import (
    DATA_DIRECTORY,
    T1_PREDICTION,
    VERDICT_EXIT_STATUSES,
    build_peer_command,
    build_vecheck_command,
    ensure_inputs,
    measure_command,
    measure_interleaved,
    print_row,
    print_table_header,
    time_expression,
)

CELL_COUNTS = (2500, 25_000, 250_000)
# Row title → templates of the CLI arguments (None if there is no such command) and of the equivalent Python call.
SCALING_COMMANDS = {
    "check": ("check {prediction}", "check({prediction!r}, {contract!r})"),
    "check --format html": ("check {prediction} --format html", "check({prediction!r}, {contract!r})._repr_html_()"),
    "check --against": (
        "check {prediction} --against {reference}",
        "check({prediction!r}, {contract!r}, against={reference!r})",
    ),
    "fix": ("fix {invalid} -o out.h5ad --force", "fix({invalid!r}, 'out.h5ad', {contract!r}, force=True)"),
    "fix --allow calibrate": (
        "fix {smooth} --allow calibrate --against {reference} -o out.h5ad --force",
        "fix({smooth!r}, 'out.h5ad', {contract!r}, allow=['calibrate'], against={reference!r}, force=True)",
    ),
    "build_submission": (None, "build_submission(anndata.read_h5ad({prediction!r}), {contract!r})"),
    "baseline carry-forward": (
        "baseline carry-forward {reference} -o baseline.h5ad --force",
        "baseline('carry-forward', {reference!r}, 'baseline.h5ad', {contract!r}, force=True)",
    ),
    "baseline linear": (
        "baseline linear E9.5={reference} E10.5={target} --to E11 -o baseline.h5ad --force",
        "baseline('linear', {{'9.5': {reference!r}, '10.5': {target!r}}}, "
        "'baseline.h5ad', {contract!r}, to=11, force=True)",
    ),
    "metrics": (
        "metrics {prediction} --target {target} --reference {reference}",
        "metrics({prediction!r}, {target!r}, {reference!r}, {contract!r})",
    ),
    "metrics --task-page": (
        "metrics {prediction} --target {target} --reference {reference} --task-page",
        "metrics({prediction!r}, {target!r}, {reference!r}, {contract!r}, task_page=True)",
    ),
    "score": (
        "score {prediction} --target {target} --reference {reference}",
        "score({prediction!r}, {target!r}, {reference!r}, {contract!r})",
    ),
    "score --why": (
        "score {prediction} --target {target} --reference {reference} --why",
        "score({prediction!r}, {target!r}, {reference!r}, {contract!r}, why=True)",
    ),
    "score by group": (
        "score {prediction} --target {target} --reference {reference} -c groups.toml",
        "score({prediction!r}, {target!r}, {reference!r}, 'groups.toml')",
    ),
    "score, two files": (
        "score {prediction} {reference} --target {target} --reference {reference}",
        "score([{prediction!r}, {reference!r}], {target!r}, {reference!r}, {contract!r})",
    ),
    "backtest": (
        "backtest model:predict E9.5={reference} E10.5={target}",
        "backtest(lambda stages, _: stages[9.5], {{9.5: {reference!r}, 10.5: {target!r}}}, {contract!r})",
    ),
    "audit": (
        "audit --target {target} --reference {reference}",
        "audit_contract({target!r}, {reference!r}, {contract!r})",
    ),
}


def benchmark_intake():
    print_table_header("intake, 200 submissions", "Run", "Cost", "Files a second", "vs load")
    [inbox] = ensure_inputs("inbox")
    paths = sorted((DATA_DIRECTORY / inbox).iterdir())
    load_seconds = sum(measure_command(build_peer_command("load", path, "T2"), (0, 1)).seconds for path in paths)
    print_row("one load process a file", f"{load_seconds:.2f} s", f"{len(paths) / load_seconds:.1f}", "")
    command = build_vecheck_command(f"intake {inbox} --output intake -c T2:heart:val_extrap --wait 0")
    [first_run] = measure_interleaved(
        [command], 3, setup=lambda: shutil.rmtree(DATA_DIRECTORY / "intake", ignore_errors=True)
    )
    for title, run in (("first run", first_run), ("again, nothing changed", measure_command(command))):
        print_row(title, run, f"{len(paths) / run.seconds:.1f}", f"{load_seconds / run.seconds:.1f}x")


def measure_cli_and_api(cli_template, api_template, cell_count):
    prediction, target, reference = ensure_scoring_inputs("T2", [cell_count] * 3)
    invalid, smooth = ensure_inputs(f"T2-{cell_count}-pred-reversed", f"T2-{cell_count}-pred-noisydense")
    paths = {"prediction": prediction, "target": target, "reference": reference, "invalid": invalid, "smooth": smooth}
    cli_measurement = ""
    if cli_template:
        contract_option = "" if " -c " in cli_template else " -c T2.toml"
        command = build_vecheck_command(cli_template.format(**paths) + contract_option)
        cli_measurement = measure_command(command, VERDICT_EXIT_STATUSES)
    expression = "vecheck." + api_template.format(**paths, contract="T2.toml")
    repeat_count = 1 if cell_count > 10**5 or "audit" in expression else 2
    return cli_measurement, f"{time_expression(expression, repeat_count, 'import anndata'):.2f} s"


def benchmark_scaling_commands():
    headers = [header for cell_count in CELL_COUNTS for header in (f"{cell_count:,} cells", "Python API")]
    print_table_header("Commands on 500 genes", "Command", *headers)
    DATA_DIRECTORY.mkdir(exist_ok=True)
    (DATA_DIRECTORY / "model.py").write_text("def predict(stages, time):\n    return stages[max(stages)]\n")
    groups_toml = 'extends = "T2.toml"\nname = "groups"\n[scoring]\ngroup_by = ["embryo"]'
    (DATA_DIRECTORY / "groups.toml").write_text(groups_toml)
    for title, templates in SCALING_COMMANDS.items():
        print_row(
            title, *(value for cell_count in CELL_COUNTS for value in measure_cli_and_api(*templates, cell_count))
        )


def benchmark_other_commands():
    print_table_header("Other commands", "Command", "Cost")
    valid, invalid = ensure_inputs(f"{T1_PREDICTION}-csc", f"{T1_PREDICTION}-reversed")
    smooth, stage = ensure_inputs(f"{T1_PREDICTION}-noisydense", "T1-17000-ref-csc")
    _, target, reference = ensure_scoring_inputs("T2", [25_000] * 3)
    (DATA_DIRECTORY / "index.json").write_text('{"T1:val": {"max_cells": 5000}}')
    for arguments in (
        "--help",
        "skill de_score=0.4 de_direction=0.6 mmd_u=0.02 variogram=0.001",
        "stage E8.5",
        "rules",
        "contract list",
        "contract import index.json -o imported",
        f"contract init --from {valid} -o custom.toml",
        "contract export T3:gata4 -o exported",
        "contract diff T1:val T1:val",
        f"platform codabench -c T2.toml --target {target} --reference {reference} -o bundle",
        "genes add T1.txt -c T1.toml",
        f"fix {invalid} -c T1.toml --genes T1.txt -o out.h5ad --force",
        f"fix {smooth} -c T1.toml --allow calibrate --against {stage} -o out.h5ad --force",
        "explainer -o explainer.html",
        "demo",
    ):
        print_row(f"`{arguments}`", *measure_interleaved([build_vecheck_command(arguments)], 3))


def benchmark_commands():
    benchmark_scaling_commands()
    benchmark_other_commands()
