"""Draw how often each algorithm is certified on each task, from the CSV file of `learning.py all --csv FILE`.

python benchmarks/learning_figure.py
"""

import csv
from pathlib import Path

import numpy as np

from jaxltl.reporting import figure_style

TABLE_PATH = Path(__file__).parent / "results" / "learning.csv"
PANEL_LABELS = {"Thresholds met": "All thresholds certified", "Certified": "Equilibrium certified"}


@figure_style.use_figure_style()
def main():
    with TABLE_PATH.open(newline="") as file:
        rows = list(csv.DictReader(file))
    tasks, algorithms = (list(dict.fromkeys(row[name] for row in rows)) for name in ("Task", "Algorithm"))
    figure, panels = figure_style.make_panels(len(PANEL_LABELS), panel_height=4.2, sharey=True)
    for axes, (column, label) in zip(panels, PANEL_LABELS.items(), strict=True):
        fractions = np.full((len(algorithms), len(tasks)), np.nan)
        for row in rows:
            y, x = algorithms.index(row["Algorithm"]), tasks.index(row["Task"])
            seed_count = int(row["Seeds"].split(",")[0])
            fractions[y, x] = int(row[column]) / seed_count
            color = "white" if fractions[y, x] > 0.5 else "black"
            axes.text(x, y, f"{row[column]}/{seed_count}", ha="center", va="center", fontsize=6, color=color)
        axes.imshow(fractions, cmap="Blues", vmin=-0.1, vmax=1.1, aspect="auto")
        axes.set_xticks(range(len(tasks)), [task.removeprefix("pursuit/") for task in tasks], rotation=45, ha="right")
        axes.set_yticks(range(len(algorithms)), algorithms)
        figure_style.set_panel_label(axes, label)
    figure.savefig(TABLE_PATH.with_suffix(".png"))


if __name__ == "__main__":
    main()
