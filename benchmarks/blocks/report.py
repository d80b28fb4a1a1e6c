"""Tables and a chart. `results` maps each cell to each library's GB/s in every round."""

import statistics
from typing import NamedTuple

from benchmarks.tables import print_table

SHAPES = {"4K": (16000, 4 << 10), "32K": (2000, 32 << 10), "4M": (16, 4 << 20)}
COLORS = {"ferrule": "C0", "nixl": "#fdbf6f", "nixl-tuned": "C1", "mooncake": "C2"}
CEILING_COLORS = {"process_vm": "0.55", "socket": "0.55", "memcpy": "0.8"}


class Cell(NamedTuple):
    transport: str
    owner: str
    verb: str
    shape: str

    def blocks(self):
        return f"{SHAPES[self.shape][0]:,} x {self.shape[:-1]} {self.shape[-1]}iB"

    def __str__(self):
        return f"{self.blocks()}, {self.verb}, {self.owner}"


def by_round(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def ratios(rates):
    """Taken within each round, since a shared machine's speed drifts."""
    return {
        name: [ours / theirs for ours, theirs in zip(rates["ferrule"], rates[name], strict=True)]
        for name in rates
        if name != "ferrule"
    }


def print_tables(results):
    for transport in dict.fromkeys(cell.transport for cell in results):
        cells = {
            str(c): rates for c, rates in results.items() if c.transport == transport and rates
        }
        print_table(f"{transport}, GB/s", {label: by_round(cells[label]) for label in cells})
        compared = {
            label: by_round(ratios(rates))
            for label, rates in cells.items()
            if "ferrule" in rates and len(rates) > 1
        }
        print_table(f"{transport}, ferrule's speed over that of", compared)


def draw(results, path):
    import matplotlib.pyplot as plt

    transports = list(dict.fromkeys(cell.transport for cell in results))
    uses = list(dict.fromkeys((cell.verb, cell.owner) for cell in results))
    size = 1.5 + 2.6 * len(uses), 3 * len(transports)
    figure, grid = plt.subplots(
        len(transports), len(uses), figsize=size, sharey="row", squeeze=False, layout="constrained"
    )
    for transport, axes in zip(transports, grid, strict=True):
        bars = {}
        for (verb, owner), axis in zip(uses, axes, strict=True):
            panel = {c: rates for c, rates in results.items() if c[:3] == (transport, owner, verb)}
            bars |= draw_panel(axis, panel)
            axis.set_title(f"{transport}: {verb}, owner {owner}", fontsize=10)
        axes[0].set_ylabel("GB/s (median and range)")
        axes[-1].legend(bars.values(), bars, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=90)


def draw_panel(axis, panel):
    """Returns a bar of each library, for the legend."""
    names, bars = list(dict.fromkeys(name for rates in panel.values() for name in rates)), {}
    for group, rates in enumerate(panel.values()):
        for name, values in rates.items():
            middle, width = statistics.median(values), 0.85 / len(names)
            bars[name] = axis.bar(
                group + (names.index(name) - (len(names) - 1) / 2) * width,
                middle,
                width,
                yerr=[[middle - min(values)], [max(values) - middle]],
                color=(COLORS | CEILING_COLORS)[name],
                error_kw={"linewidth": 0.7},
            )
    axis.set_xticks(range(len(panel)), [cell.blocks().replace(" x ", " x\n") for cell in panel])
    axis.set_axisbelow(True)
    axis.grid(axis="y", alpha=0.3)
    return bars
