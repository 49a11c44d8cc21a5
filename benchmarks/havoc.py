"""The faults of `benchmarks.chaos`. Those that last a while go on beside the ones that follow."""

import random
import signal
import threading
import time
from contextlib import suppress

import psutil

from calibrant.errors import CalibrantError
from tests.support.fleet import SmallDisk
from tests.support.servers import free_port

WEIGHTS = {
    **{"kill_worker": 3, "kill_child": 3, "stop_worker": 1, "pause_worker": 1},
    **{"fill_disk": 2, "stale_keys": 1, "wrong_store": 1},
    **{"kill_api": 2, "kill_redis": 2, "failover": 4},
    **{"kill_minio": 1, "s3_errors": 2, "s3_stall": 1, "s3_denial": 1},
}


class Havoc:
    def __init__(self, fleet, pair, proxy, seed, workers):
        self._fleet, self._pair, self._proxy = fleet, pair, proxy
        self._chance, self._port = random.Random(seed), free_port()
        self._lease = fleet.settings.lease_seconds
        self._timers, self._workers = [], []
        self.lossy_spells = []  # Between these times, Redis's writes were lost.
        self.can_fill_disks = SmallDisk(fleet.folder / "trial-disk", "1m").works
        self.server = fleet.start_server(self._port)
        for _ in range(workers):
            self._add_worker()

    def subside(self):
        for timer in self._timers:
            timer.join()

    def kill_worker(self, number=signal.SIGKILL):
        victim = self._victim()
        victim.send_signal(number)
        self._workers.remove(victim)
        self._add_worker()

    def stop_worker(self):
        self.kill_worker(signal.SIGTERM)

    def kill_child(self):
        while True:
            with suppress(psutil.Error, IndexError):
                return psutil.Process(self._victim().pid).children()[0].kill()
            time.sleep(0.1)

    def pause_worker(self):
        """Stop a worker but not its child, which goes on writing, for longer than its lease."""
        victim = self._victim()
        victim.send_signal(signal.SIGSTOP)
        self._later(2 * self._lease, victim.send_signal, signal.SIGCONT)

    def fill_disk(self):
        victim = self._victim()
        self._later(2 * self._lease, victim.disk.fill(victim).unlink, True)

    def stale_keys(self):
        self._later(
            3 * self._lease, self._fleet.start("worker", environment={"AWS_SECRET_ACCESS_KEY": "old"}).kill
        )

    def wrong_store(self):
        typo = f"{self._fleet.settings.store_url}/typo"
        self._later(3 * self._lease, self._fleet.start("worker", store_url=typo).kill)

    def kill_api(self):
        self.server.kill()
        self.server.wait()
        self.server = self._fleet.start_server(self._port)

    def kill_redis(self):
        self._restart(self._pair.primary)

    def failover(self):
        started = time.time()
        self._pair.cut()
        time.sleep(self._chance.uniform(0.2, 2))
        self._pair.fail_over()
        self.lossy_spells.append((started, time.time()))

    def kill_minio(self):
        self._restart(self._fleet.minio)

    def s3_errors(self):
        dice = random.Random(self._chance.random())
        self._spoil_s3(lambda left: dice.choice([503, 503, "drop", "no answer", None, None]))

    def s3_stall(self):
        self._spoil_s3(time.sleep, 1.5 * self._lease)

    def s3_denial(self):
        self._spoil_s3(lambda left: 403)

    def _spoil_s3(self, fault, seconds=3):
        end = time.monotonic() + seconds
        self._proxy.fault = lambda *_: fault(left) if (left := end - time.monotonic()) > 0 else None
        self._later(seconds, bool)

    def _restart(self, server):
        server.kill()
        time.sleep(self._chance.uniform(0, 2))
        server.start()

    def _add_worker(self):
        disk = SmallDisk(self._fleet.folder / f"disk-{len(self._fleet.processes)}", "64m")
        worker = self._fleet.start("worker", **disk.options if disk.works else {})
        worker.disk = disk
        self._workers.append(worker)

    def _victim(self):
        """A busy worker, if there is one."""
        busy = set()
        with suppress(CalibrantError):
            busy = {worker.pid for worker in self._fleet.ledger.workers() if worker.job}
        return self._chance.choice([each for each in self._workers if each.pid in busy] or self._workers)

    def _later(self, seconds, call, *arguments):
        self._timers.append(threading.Timer(seconds, call, arguments))
        self._timers[-1].start()
