"""Numbers and tables as Markdown."""


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header, rows, n_text=1):
    """Give a table whose first `n_text` columns are aligned left, and the rest right."""
    sides = ["---"] * n_text + ["--:"] * (len(header) - n_text)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, sides, *rows]) + "\n"
