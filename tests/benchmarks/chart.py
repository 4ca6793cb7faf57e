"""The chart of docs/performance.md."""

from matplotlib.figure import Figure


def draw_chart(results, path):
    """One bar for each ratio that must reach a target."""
    shown = [result for result in results if result.at_least and result.unit == "x"]
    labels = [f"{result.label}: {result.value:.1f}x" for result in shown]
    figure = Figure(figsize=(11, 0.4 * len(shown) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["#7fb8a4" if result.is_met else "#e0a080" for result in shown]
    axes.barh(labels, [result.value for result in shown], color=colors)
    targets = [result.at_least for result in shown]
    axes.scatter(targets, labels, marker="|", s=300, color="black", zorder=2, label="target")
    axes.set_xscale("log")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
