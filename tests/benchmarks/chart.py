"""The chart of docs/performance.md."""

from matplotlib.figure import Figure


def draw_chart(ratios, path):
    """`ratios` maps a label to (measured, target)."""
    figure = Figure(figsize=(8, 0.5 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    measured, targets = zip(*ratios.values(), strict=True)
    axes.bar_label(axes.barh(list(ratios), measured, color="#7fb8a4"), fmt="%.1fx", padding=8)
    axes.scatter(targets, list(ratios), marker="|", s=400, color="black", zorder=2, label="target")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
