"""Draw the CPU race: each contender's speed, where anychip's is 1."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_COLOURS = {"anychip": "#0072b2", "OpenVINO": "#e69f00", "ONNX Runtime": "#009e73", "torch.compile": "#cc79a7"}
_COLOURS |= {"PyTorch eager": "#999999"}


def draw(times: dict[str, dict[str, float]], title: str, path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "anychip", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.3), layout="constrained")
    names = [name for name in _COLOURS if all(name in row for row in times.values())]
    places, width = np.arange(len(times)), 0.84 / len(names)
    for number, name in enumerate(names):
        speeds = [row["anychip"] / row[name] for row in times.values()]
        axes.bar(places + (number - (len(names) - 1) / 2) * width, speeds, width, label=name, color=_COLOURS[name])
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(places, ["\n".join(name.rsplit("-", 1)) for name in times])
    axes.set(ylabel="speed, where anychip's is 1", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
