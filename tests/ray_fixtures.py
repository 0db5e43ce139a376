"""A shared Ray cluster for the tests, and what keeps Ray from reaching outside.

Every head gets a scratch home and Ray's switches for loopback and no reports. Where privileges
allow, each test that uses Ray also runs in a network namespace that has no way out. A namespace
belongs to a thread and what it starts, so other tests in the same process are not affected.
"""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import warnings

import psutil
import pytest

import coordinator

os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_AUTH_MODE="token",  # The default only from Ray 2.61.
    RAY_AUTH_TOKEN=secrets.token_hex(16),  # So that Ray writes none into the real home.
)

CLUSTER_CPUS = 32
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    """A network namespace with only loopback. `why_not` says why there is none, if so."""

    def __init__(self):
        self.fd = self.why_not = None
        try:
            with self._returning():
                _check(_libc.unshare(_CLONE_NEWNET))
                subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
                self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        except (OSError, subprocess.CalledProcessError) as error:
            self.why_not = f"needs network namespaces (root and iproute2): {error}"

    @contextlib.contextmanager
    def _returning(self):
        with open("/proc/thread-self/ns/net") as home:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))  # Never leave without a way back.
            try:
                yield
            finally:
                _check(_libc.setns(home.fileno(), _CLONE_NEWNET))

    @contextlib.contextmanager
    def entered(self):
        if self.fd is None:
            yield
            return
        with self._returning():
            _check(_libc.setns(self.fd, _CLONE_NEWNET))
            yield

    def close(self):
        if self.fd is not None:
            os.close(self.fd)


def connect(address):
    """Connect as a user would, then take back the SIGTERM handler that Ray installs."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
        ray.init(address, log_to_driver=False, logging_level="error")
    signal.signal(signal.SIGTERM, handler)


class Tenant:
    """A user's actor."""

    def __init__(self):
        self.pid = os.getpid()

    def ping(self):
        return self.pid


def _import_rank_runtime(actor):
    """Loading this function imports this module, and so pytest, as the tests' own will need."""
    import coordinator.rank.hosting.hosted  # noqa: F401

    return actor.pid


class SharedCluster:
    """One node, started on first use. Tests that need Ray unconnected call `disconnect`."""

    def __init__(self, **options):
        self._options = options
        self._head = self._address = None
        self._connected = None

    @property
    def address(self):
        from coordinator.launchers.ray.embedded import EmbeddedCluster

        if self._head is None:
            self._head = EmbeddedCluster(
                num_cpus=CLUSTER_CPUS,
                num_gpus=0,
                # Ray would start, and keep, an idle worker for each of those CPUs.
                _system_config={"enable_worker_prestart": False, "num_workers_soft_limit": 2},
                **self._options,
            )
            self._address = self._head.wait_until_up(lambda: None)
        return self._address

    @property
    def pid(self):
        """Every process of the cluster descends from this one."""
        return self._head._process.pid

    def connect(self):
        import ray

        if self._connected is None:
            connect(self.address)
            self._connected = contextlib.ExitStack()
            self._connected.callback(ray.shutdown)
            self.launcher = self._connected.enter_context(coordinator.Ray(preload=("pytest",)))
            self._for_actors = self._connected.enter_context(coordinator.RayActors([]))
            self._pool, self._coming = [], []

    def disconnect(self):
        if self._connected is not None:
            connected, self._connected = self._connected, None
            self._pool, self._coming = [], []
            connected.close()

    def close(self):
        self.disconnect()
        if self._head is not None:
            self._head.stop()

    def actors(self, count):
        """Live actors that have imported torch. Those that tests left healthy are reused."""
        import ray

        sound = [entry for entry in self._pool if self._is_sound(*entry)]
        missing = max(count - len(sound), 0)
        # A test that killed one is usually followed by another, so a spare warms up meanwhile.
        spare = int(len(sound) < len(self._pool))
        for _ in range(missing + spare - len(self._coming)):
            actor = ray.remote(Tenant).remote()
            self._coming.append((actor, actor.__ray_call__.remote(_import_rank_runtime)))
        ready, self._coming = self._coming[:missing], self._coming[missing:]
        self._pool = sound + [(actor, psutil.Process(ray.get(pid))) for actor, pid in ready]
        return [actor for actor, _ in self._pool[:count]]

    def _is_sound(self, actor, process):
        import ray

        with contextlib.suppress(psutil.Error, ray.exceptions.RayError):
            if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                return ray.get(actor.ping.remote(), timeout=2)
        with contextlib.suppress(psutil.Error):
            process.kill()
        return False

    def on_actors(self, handles, *, kill=False):
        """A `RayActors` that shares the warm agents of all the others."""
        launcher = coordinator.RayActors(handles, kill=kill)
        launcher._pool = self._for_actors._agents()
        launcher._close_idle = lambda: None
        return launcher


def _uses_shared_cluster(item):
    kind = item.callspec.params.get("launcher_kind") if hasattr(item, "callspec") else None
    return kind in ("ray", "actors") or bool({"ray_cluster", "ray_unconnected"} & _fixtures(item))


def _fixtures(item):
    return set(getattr(item, "fixturenames", ()))


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """One xdist worker gets all tests of the shared cluster, so that it is started once.

    Tests that disconnect come last, since the warm agents and actors go with the connection.
    """
    for item in filter(_uses_shared_cluster, items):
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("ray"))
    items.sort(key=lambda item: bool({"ray_unconnected", "make_cluster"} & _fixtures(item)))


@pytest.fixture(scope="session")
def ray_namespace():
    with contextlib.closing(Network()) as network:
        yield network


@pytest.fixture(scope="session")
def ray_shared(ray_namespace):
    cluster = SharedCluster()
    yield cluster
    with ray_namespace.entered():
        cluster.close()


@pytest.fixture
def ray_network(ray_namespace):
    """Request this in any test that starts Ray, in this process or in a child."""
    with ray_namespace.entered():
        yield ray_namespace


@pytest.fixture
def ray_cluster(ray_network, ray_shared):
    """This process is connected to the shared cluster."""
    ray_shared.connect()
    return ray_shared


@pytest.fixture
def ray_unconnected(ray_network, ray_shared):
    """This process is not connected to Ray, before the test and after it."""
    ray_shared.disconnect()
    yield ray_shared
    if ray := sys.modules.get("ray"):
        ray.shutdown()


@pytest.fixture
def ray_launcher(ray_cluster):
    return ray_cluster.launcher


@pytest.fixture
def ray_actors(ray_cluster):
    """Makes a launcher on `count` pooled actors. With `kill=True`, an abort costs new actors."""

    def make(count, *, kill=False):
        return ray_cluster.on_actors(ray_cluster.actors(count), kill=kill)

    return make
