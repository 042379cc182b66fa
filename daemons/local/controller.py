"""The controller: a hub with the job layer on top."""

import errno
import os
import signal
import time
from contextlib import suppress

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home, host_name
from stepwire.daemons.hub.dispatch import VIEWERS, Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.local.new_records import invocation_of
from stepwire.daemons.local.requests import JobRequests
from stepwire.daemons.local.scheduler import Scheduler
from stepwire.daemons.local.table import JobTable
from stepwire.daemons.recording.recorder import Recorder
from stepwire.daemons.store.compressor import Compressor
from stepwire.daemons.store.retention import Retention, fair_share
from stepwire.daemons.store.room import Refusal, RoomGauge, within
from stepwire.fabric.journal.disk import read_file, remove_file, replace_file
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing
from stepwire.schemas.errors import Malformed
from stepwire.schemas.messages import Done, FabricStatus, GetStatus, JobList, ListJobs, Shutdown, Waiting
from stepwire.schemas.status import DaemonStatus, NodeStatus, StepStatus
from stepwire.schemas.stored import FabricConfig

_RECONNECT_SECONDS = 3.0
_RECOMPRESSED_STEPS = 32  # the last controller may have ended before it was through with them
_SHUTDOWN_GRACE_SECONDS = 3.0
_SHUTDOWN_SECONDS = 20.0
_TOUCH_SECONDS = 3600.0


def local_node_names(config: FabricConfig) -> list[str]:
    return [f"n{number}" for number in range(1, config.local_nodes + 1)]


class Controller:
    def __init__(self, home: Home, config: FabricConfig) -> None:
        self._home = home
        self._config = config
        self._home_status = os.stat(home.jobs)
        self._hub = hub = Hub(home, config.settings, home.runtime)
        self._endpoints = self._listen() if config.settings.listen else []
        self._table = table = JobTable(home)
        cpus = dict.fromkeys([*local_node_names(config), *config.remote_nodes], config.cpus)
        self._scheduler = Scheduler(hub, home, table, cpus)
        hub.watchdog.job_record = lambda job: table.jobs[job].job if job in table.jobs else None
        self._requests = JobRequests(hub, home, self._scheduler)
        self._retention = Retention(home.jobs, config.settings, hub.step_table.disk.trash)
        self._gauge = RoomGauge(home.jobs)
        self._refusal: Refusal | None = None
        self._compressor = Compressor(home.jobs)
        self._recorder = Recorder(hub, lambda step: invocation_of(step.stored), self._keep_file)
        self._idle_seconds = self._untouched_seconds = 0.0
        self._stop_by: float | None = None
        self._agents_back_at = 0.0
        """An agent that is not connected would miss the order to stop."""
        self._running = True
        hub.step_table.recover()
        hub.loggers.recover()
        self._retention.survey(table.catalog.job_ids(), set(table.jobs), set(hub.step_table.steps))
        with suppress(OSError):
            self._fit_room(self._retention.size_bytes)
        for key in self._retention.newest_steps(_RECOMPRESSED_STEPS):
            self._compressor.add(key)
        hub.step_table.on_released.append(self._released)
        hub.on_tick.append(self._tick)
        hub.dispatcher.on(GetStatus, self._status, VIEWERS)
        hub.dispatcher.on(ListJobs, self._list_jobs, VIEWERS)
        hub.dispatcher.on(Shutdown, self._shutdown)
        self._scheduler.recover()

    def run(self) -> None:
        hub = self._hub
        signals = processes.signal_pipe([signal.SIGTERM])
        hub.readers[signals] = self._stop
        while self._running:
            hub.turn()
            self._scheduler.schedule()
            hub.dispatcher.retry()
        self._recorder.close()
        hub.close()
        hub.step_table.disk.trash.close()

    def _listen(self) -> list[str]:
        """Takes the same ports as last time, since remote nodes and viewers know those."""
        settings, ring = self._config.settings, KeyRing(self._home.keys)
        ports: list[int] | None = (
            list(range(settings.ports[0], settings.ports[1] + 1)) if settings.ports else None
        )
        if data := read_file(self._home.contact):
            last = CONTACT_FORMAT.loads(data, self._home.contact)
            known = [int(each.rpartition(":")[2]) for each in (last.control, last.ingest, last.feed)]
            if ports is None or set(known) <= set(ports):
                ports = known + (ports or [0, 0, 0])
        ring.owner()
        contact = self._hub.listen(settings.listen, ports, ring.server(), ring.identify)
        if data != CONTACT_FORMAT.dumps(contact):
            replace_file(self._home.contact, CONTACT_FORMAT.dumps(contact))
        return [contact.control, contact.ingest, contact.feed]

    def _stop(self) -> None:
        self._running = False

    def _keep_file(self, job: int, name: str, data: bytes) -> None:
        if os.path.isdir(folder := f"{self._home.jobs}/{job}"):  # or retention has removed the job
            replace_file(f"{folder}/{name}", data)

    def _released(self, step: HubStep) -> None:
        self._retention.add_step(step.key, step.live.writer.size_bytes)
        self._compressor.add(step.key)

    def _active_bytes(self) -> list[int]:
        return [step.live.writer.size_bytes for step in self._hub.step_table.steps.values()]

    def _tick(self, seconds: float, now: float) -> None:
        for job in self._table.tick(now):
            self._retention.add_job(job)
        self._share_quota()
        self._watch_own_folders(seconds)
        if self._endpoints and self._running:
            with suppress(OSError, Malformed):  # a file server's hiccup
                if self._hub.server.hang_up_on_others(KeyRing(self._home.keys).public_keys()):
                    self._agents_back_at = now + _RECONNECT_SECONDS
        busy = (
            self._table.active or self._hub.step_table.steps or self._hub.loggers.loggers or self._endpoints
        )
        self._idle_seconds = 0 if busy else self._idle_seconds + seconds
        if self._idle_seconds > self._config.settings.idle_exit_seconds:
            self._leave()
        if self._stop_by:
            self._hub.dispatcher.wake()
            if now > self._stop_by + _SHUTDOWN_GRACE_SECONDS:
                self._leave()

    def _share_quota(self) -> None:
        """Finished steps go first. If running ones alone are over the total, the largest give way."""
        sizes = self._active_bytes()
        for key, size_bytes in self._compressor.finished().items():
            self._retention.resize_step(key, size_bytes)
        with suppress(OSError):
            self._fit_room(sum(sizes) + self._retention.size_bytes)
        settings = self._retention.settings
        self._retention.enforce(sum(sizes), self._table.newest)
        share = fair_share(sizes, settings.total_quota_bytes)
        self._hub.step_table.collector.quota_bytes = min(settings.step_quota_bytes, share)

    def _fit_room(self, used_bytes: int) -> None:
        collector, settings = self._hub.step_table.collector, self._config.settings
        if any(os.strerror(errno.EDQUOT) in step.trouble for step in collector.steps.values()):
            self._refusal = self._gauge.refusal(used_bytes)
        share = self._gauge.measure(used_bytes, self._refusal).share(settings, used_bytes, time.time())
        self._retention.settings = within(settings, share)
        collector.narrow_segments(share)

    def _watch_own_folders(self, seconds: float) -> None:
        try:
            if os.path.samestat(self._home_status, os.stat(self._home.jobs)):
                self._untouched_seconds += seconds
                if self._untouched_seconds > _TOUCH_SECONDS:  # cleaners of /tmp go by age
                    self._untouched_seconds = 0
                    for name in os.listdir(self._home.runtime):
                        os.utime(f"{self._home.runtime}/{name}")
                return
        except FileNotFoundError:
            pass
        except OSError:
            return  # a file server's hiccup
        processes.log("the state folder is gone: stopping")
        self._leave()

    def _leave(self) -> None:
        remove_file(self._home.wanted)
        self._table.forget_ended()
        self._scheduler.nodes.stop_agents()
        self._running = False

    def _shutdown(self, call: Call, request: Shutdown) -> Done | Waiting:
        if self._stop_by is None:
            self._stop_by = time.monotonic() + _SHUTDOWN_SECONDS
            self._requests.accepting = False
            self._scheduler.grace_seconds = _SHUTDOWN_GRACE_SECONDS
            for stored in sorted(self._table.active.values(), key=lambda each: each.job.state != "PENDING"):
                self._scheduler.cancel(stored, why="STEPWIRE DOWN")
            for step in list(self._hub.step_table.steps.values()):
                self._hub.step_table.terminate(step, None, signal.SIGTERM, _SHUTDOWN_GRACE_SECONDS)
        busy = self._table.active or self._hub.loggers.loggers or time.monotonic() < self._agents_back_at
        if busy and time.monotonic() < self._stop_by:
            return Waiting()
        self._hub.loggers.kill_all()
        self._leave()
        return Done()

    def _steps(self) -> list[StepStatus]:
        host = self._hub.step_table
        return [step.status(host.collector.quota_bytes) for step in host.steps.values() if not step.outcome]

    def _list_jobs(self, call: Call, request: ListJobs) -> JobList:
        return JobList([stored.job for stored in self._table.jobs.values()], self._steps())

    def _status(self, call: Call, request: GetStatus) -> FabricStatus:
        table, used, here = self._scheduler.nodes, self._scheduler.used_cpus(), host_name()
        daemons, nodes = [DaemonStatus("controller", here, os.getpid())], []
        for name, node in table.nodes.items():
            report = node.report if table.is_up(name) else None
            hostname = report.hostname if report else ""
            nodes.append(
                NodeStatus(
                    name=name, cpus=node.cpus, used_cpus=used[name], up=bool(report), hostname=hostname
                )
            )
            if report:
                daemons.append(DaemonStatus("agent", name, report.pid))
        daemons += [each for step in self._hub.step_table.steps.values() for each in step.publishers()]
        daemons += [
            DaemonStatus("logger", here, each.pid) for each in self._hub.loggers.loggers.values() if each.pid
        ]
        journal_bytes = self._retention.size_bytes + sum(self._active_bytes())
        return FabricStatus(
            daemons, nodes, self._steps(), journal_bytes, self._hub.server.dropped, self._endpoints
        )
