"""What a fit gives the user: tables, summaries, plots and model files."""
