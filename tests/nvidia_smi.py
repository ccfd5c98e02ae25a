"""A stand-in for `nvidia-smi --query-gpu=FIELDS --format=csv,noheader`."""

import shutil
from typing import NamedTuple

BASH = shutil.which("bash")


class Machine(NamedTuple):
    driver: str
    gpus: dict[str, str]  # name: compute capability
    extra: str | None  # the one that it needs


MACHINES = {
    "new": Machine("580.65.06", {"NVIDIA H100 80GB HBM3": "9.0"}, "cuda"),
    "newer": Machine("590.44", {"NVIDIA B200": "10.0"}, "cuda"),
    "T4": Machine("580.65.06", {"Tesla T4": "7.5"}, "cuda"),
    "capability unknown": Machine("580.65.06", {"NVIDIA A100": "[N/A]"}, "cuda"),
    "old driver": Machine("575.57.08", {"NVIDIA A100": "8.0"}, "cuda12"),
    "V100": Machine("580.65.06", {"Tesla V100": "7.0"}, "cuda12"),
    "mixed": Machine("580.65.06", {"NVIDIA A100": "8.0", "Tesla P100": "6.0"}, "cuda12"),
    "ancient driver": Machine("470.256.02", {"Tesla V100": "7.0"}, None),
}


def install_nvidia_smi(folder, machine):
    driver, gpus, extra = MACHINES[machine]
    lines = [f"#!{BASH}", "[[ $1 == --query-gpu=* && $2 == --format=csv,noheader ]] || exit 64"]
    if extra is None:
        lines.append("[[ $1 != *compute_cap* ]] || { echo 'compute_cap is not a valid field to query.'; exit 2; }")
    for name, capability in gpus.items():
        lines.append("row=${1#*=} && row=${row//,/, }")
        for field, value in {"name": name, "driver_version": driver, "compute_cap": capability}.items():
            lines.append(f'row=${{row/{field}/"{value}"}}')
        lines.append('echo "$row"')
    (folder / "nvidia-smi").write_text("\n".join(lines) + "\n")
    (folder / "nvidia-smi").chmod(0o755)
