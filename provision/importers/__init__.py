"""From `environment.yml`, `requirements.txt` and `pyproject.toml` to a recipe, without running any of their code."""
