- id: vecheck
  name: vecheck
  description: Check staged .h5ad files against their Virtual Embryo Challenge contracts.
  entry: vecheck check --quiet
  language: python
  language_version: python3.14
  files: (?i)\.h5ad$
  require_serial: true  # one start-up for all files

- id: vecheck-paths
  name: vecheck (configured paths)
  description: Check all that [tool.vecheck.paths] matches, even files that git ignores.
  entry: vecheck check --configured --quiet
  language: python
  language_version: python3.14
  always_run: true
  pass_filenames: false
  verbose: true  # or pre-commit would hide that a glob matched nothing
