# The static checks of .ci/run, with the tools of the `dev` extra. Turn them on with `pre-commit install`.
exclude: ^tests/stored/
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: lint-imports
        name: the layers of imports
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
