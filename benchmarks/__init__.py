"""anychip's benchmarks: `python -m benchmarks --help`. docs/benchmarks.md has the method and the figures.

A worker process imports the module of each function that it is sent, perhaps beside another release of anychip. So
such a module imports anychip's internals, and any peer, only inside the function that needs them.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for `cases`

# No peer may send usage reports, here or in a child process. Each decides when it is imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
sys.modules["openvino_telemetry"] = None
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or else importing a model would start CUDA, before --jobs forks
