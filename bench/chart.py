"""Draws each ratio beside its target."""

from matplotlib.figure import Figure

from bench.measure import Row

TICKS = [0.03, 0.1, 0.3, 1, 3]


def draw(rows: list[Row], path: str) -> None:
    figure = Figure((9, 1 + 0.28 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    widths, colours = [row.value - 1 for row in rows], ["tab:blue" if row.met else "tab:orange" for row in rows]
    axes.barh(places, widths, left=1, color=colours)
    axes.plot([row.target or 1 for row in rows], places, "k|", markersize=12, label="target (orange: missed)")
    axes.set_yticks(places, [f"{row.name} / {row.peer_name}" for row in rows])
    axes.set(xscale="log", xlabel="our time as a share of the peer's; less is faster", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.secondary_yaxis("right").set_yticks(places, [f"{row.value:.2f}" for row in rows])
    axes.axvline(1, color="grey", linewidth=0.8)
    figure.legend(loc="outside lower left", frameon=False)
    figure.savefig(path, metadata={"Software": None})
