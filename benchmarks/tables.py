"""Sums up the rounds of a measurement."""

import statistics


def figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    low, middle, high = map(figure, (min(values), statistics.median(values), max(values)))
    return f"{middle} [{low}-{high}]"


def print_table(corner, rounds):
    """`rounds` holds, for each row's label, a list of results. Markdown, ready for the docs."""
    columns = list(dict.fromkeys(key for results in rounds.values() for key in results[0]))
    rows = [[corner, *columns]]
    for label, results in rounds.items():
        cells = [spread([r[key] for r in results]) if key in results[0] else "" for key in columns]
        rows.append([label, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
