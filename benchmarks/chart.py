"""Draw the CPU race: each contender's speed, where anychip's is 1."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

_BARS = {  # by a figure's name
    "ours": ("anychip", "#0072b2"),
    "openvino": ("OpenVINO", "#e69f00"),
    "onnx": ("ONNX Runtime", "#009e73"),
    "inductor": ("torch.compile", "#cc79a7"),
    "eager": ("PyTorch eager", "#999999"),
}


def draw(result: dict[str, Any], path: Path) -> None:
    rows = {name: {"ours": 1} | row for name, row in result["rows"].items() if name != "geometric mean"}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "anychip", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.3), layout="constrained")
    places, width = np.arange(len(rows)), 0.84 / len(_BARS)
    for number, (key, (label, colour)) in enumerate(_BARS.items()):
        speeds = [1 / row[key] for row in rows.values()]
        axes.bar(places + (number - (len(_BARS) - 1) / 2) * width, speeds, width, label=label, color=colour)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(places, ["\n".join(name.rsplit("-", 1)) for name in rows])
    axes.set(ylabel="speed, where anychip's is 1", title=f"f32 on {result['machine']}; higher is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_BARS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
