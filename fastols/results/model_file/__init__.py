"""Model files. `docs/model-file.md` describes their format."""
