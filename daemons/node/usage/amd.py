"""AMD's GPUs, from sysfs."""

import glob
import os
from collections.abc import Collection

from stepwire.daemons.node.usage.files import field, number_in, read
from stepwire.daemons.node.usage.gpus import Gpu
from stepwire.schemas.text import printable


class AmdGpus:
    def __init__(self, classes: str = "/sys/class") -> None:
        self._classes = classes
        self._first_errors: dict[int, int] = {}

    @property
    def present(self) -> bool:
        return os.path.isdir(f"{self._classes}/kfd/kfd/topology")

    def _devices(self) -> list[tuple[int, str]]:
        """The id and the folder of each. CPUs have none, and a device cgroup hides those of other jobs."""
        nodes = sorted(
            glob.glob(f"{self._classes}/kfd/kfd/topology/nodes/*"), key=lambda each: (len(each), each)
        )
        found = ((number_in(f"{each}/gpu_id"), read(f"{each}/properties")) for each in nodes)
        return [
            (number, f"{self._classes}/drm/renderD{field(properties, b'drm_render_minor')}/device")
            for number, properties in found
            if number
        ]

    def read(self, pids: Collection[int]) -> list[Gpu]:
        return [self._read(index, *device, pids) for index, device in enumerate(self._devices())]

    def _read(self, index: int, number: int, folder: str, pids: Collection[int]) -> Gpu:
        def watts(*names: str) -> float:
            files = (file for name in names for file in glob.glob(f"{folder}/hwmon/*/{name}"))
            return next(filter(None, map(number_in, files)), 0) / 1e6

        held = {pid: number_in(f"{self._classes}/kfd/kfd/proc/{pid}/vram_{number}") for pid in pids}
        errors = field(read(f"{folder}/ras/umc_err_count"), b"ue")
        return Gpu(
            index=index,
            name=printable(read(f"{folder}/product_name").strip()),
            used_bytes=number_in(f"{folder}/mem_info_vram_used") or 0,
            total_bytes=number_in(f"{folder}/mem_info_vram_total") or 0,
            busy_percent=number_in(f"{folder}/gpu_busy_percent"),
            watts=watts("power1_average", "power1_input"),
            most_watts=watts("power1_cap"),
            processes={pid: size for pid, size in held.items() if size},
            faults=["an uncorrectable ECC error"] * (errors > self._first_errors.setdefault(index, errors)),
        )
