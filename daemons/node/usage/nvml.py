"""A process that prints what NVML says of the GPUs, a line of JSON every few seconds.

Its calls can block on a sick GPU, and its library can crash. So it runs apart from all that carries output,
and it loads nothing of Stepwire's. Its arguments are the folders of modules.
"""

import json
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any

sys.path[:] = sys.argv[1:] or sys.path
import pynvml  # noqa: E402

_SECONDS = 2.0
_MOST_XIDS = 16


class _Device:
    def __init__(self, index: int, events: Any) -> None:
        self._index = index
        self.xids: list[int] = []
        self._faults: list[str] = []
        self._handle = None
        self._handle = self._ask(lambda _: pynvml.nvmlDeviceGetHandleByIndex(index), needs_handle=False)
        self.uuid = self._ask(pynvml.nvmlDeviceGetUUID)
        self._name = self._ask(pynvml.nvmlDeviceGetName) or ""
        self._most_milliwatts = self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit) or 0
        self._first_errors = self._errors()
        if events:
            self._ask(pynvml.nvmlDeviceRegisterEvents, pynvml.nvmlEventTypeXidCriticalError, events)

    def _ask(self, call: Callable[..., Any], *arguments: Any, needs_handle: bool = True) -> Any:
        """None for what this GPU, or its MIG mode, does not tell."""
        try:
            return call(self._handle, *arguments) if self._handle or not needs_handle else None
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                self._note("no answer: it has fallen off the bus")
            return None

    def _note(self, fault: str) -> None:
        self._faults += [fault] * (fault not in self._faults)

    def _errors(self) -> int:
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return self._ask(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC) or 0

    def read(self) -> dict[str, object]:
        memory, use = (
            self._ask(pynvml.nvmlDeviceGetMemoryInfo),
            self._ask(pynvml.nvmlDeviceGetUtilizationRates),
        )
        running = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage) or 0
        if self._errors() > self._first_errors:
            self._note("an uncorrectable ECC error")
        if (rows := self._ask(pynvml.nvmlDeviceGetRemappedRows)) and rows[3]:
            self._note("a row of memory that could not be remapped")
        return {
            "index": self._index,
            "name": self._name,
            "used_bytes": memory.used if memory else 0,
            "total_bytes": memory.total if memory else 0,
            "busy_percent": use.gpu if use else None,
            "watts": milliwatts / 1000,
            "most_watts": self._most_milliwatts / 1000,
            "processes": {each.pid: each.usedGpuMemory or 0 for each in running},
            "xids": self.xids,
            "faults": self._faults,
        }


def _await_news(events: Any, devices: list[_Device]) -> None:
    """Returns early for a new Xid, since its rank is about to die."""
    deadline = time.monotonic() + _SECONDS
    while (seconds := deadline - time.monotonic()) > 0:
        try:
            event = pynvml.nvmlEventSetWait(events, int(seconds * 1000) + 1)
            uuid = pynvml.nvmlDeviceGetUUID(event.device)
        except pynvml.NVMLError:
            return time.sleep(max(0, deadline - time.monotonic()))
        for device in devices:
            if device.uuid == uuid and event.eventData not in device.xids and len(device.xids) < _MOST_XIDS:
                return device.xids.append(event.eventData)
        time.sleep(min(seconds, 0.01))  # a sick GPU repeats itself without end


def main() -> None:
    try:
        pynvml.nvmlInit()
        events, count = pynvml.nvmlEventSetCreate(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return print(json.dumps(str(error)))
    devices = [_Device(index, events) for index in range(count)]
    while not select.select([0], [], [], 0)[0]:  # its input ends with whoever reads us
        os.write(1, json.dumps([device.read() for device in devices]).encode() + b"\n")
        _await_news(events, devices)


if __name__ == "__main__":
    main()
