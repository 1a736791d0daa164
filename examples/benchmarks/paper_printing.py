"""Print Markdown tables, a row as soon as it is known."""

MISSING = "-"


def header(*columns: str) -> None:
    print()
    row(*columns)
    print("|" + "---|" * len(columns), flush=True)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def percent(*rates: float) -> list[str]:
    """Measured fractions."""
    return [f"{rate:.1%}" for rate in rates]


def as_published(*percentages: float) -> list[str]:
    """The paper's percentages, to all of its digits."""
    return [f"{percentage:.2f}%" for percentage in percentages]
