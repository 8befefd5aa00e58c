"""Model files. `docs/pipelines.md` describes their format."""
