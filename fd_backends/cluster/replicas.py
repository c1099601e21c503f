"""Replicas of an ASGI app behind Ray Serve's proxy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Final

from fd_backends.cluster.placement import Placement, last_line
from fd_backends.contract import ConfigError, EngineError
from fd_backends.engine import Engine

_NAME: Final = "fd-backends"
_LOOPBACKS: Final = {"127.0.0.1": "127.0.0.1", "::1": "[::1]"}


def _keep_grpc_on_loopback() -> None:
    """On a node that is on the loopback, make this process's gRPC servers listen only there.

    Serve opens one in each replica, after the replica's constructor. It asks for every interface,
    and has no setting for that.
    """
    import ray
    from grpc.aio._server import Server

    if (host := _LOOPBACKS.get(ray.util.get_node_ip_address())) is None:
        return

    def on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
        return lambda server, address, *args, **options: add_port(
            server, f"{host}:{address.rpartition(':')[2]}", *args, **options
        )

    for name in ("add_insecure_port", "add_secure_port"):
        setattr(Server, name, on_loopback(getattr(Server, name)))


class _Replica:
    """The Ray Serve deployment, which starts one engine and serves its app."""

    def __init__(self, placement: Placement, create_app: Callable[[Engine], Any]) -> None:
        _keep_grpc_on_loopback()
        self._served = create_app(placement.start_engine())

    def __serve_build_asgi_app__(self) -> Any:
        return self._served

    def check_health(self) -> None:
        """Raise if the engine has failed. Ray then replaces the replica."""
        self._served.state.check_health()


@contextlib.contextmanager
def replicated(
    placement: Placement,
    create_app: Callable[[Engine], Any],
    address: tuple[str, int],
    *,
    max_requests: int,
    drain_seconds: float,
    access_log: bool,
) -> Iterator[None]:
    """Serve one replica of the app for each worker while the `with` block runs.

    At the end of the block, the replicas finish their running requests and stop.
    """
    from ray import serve

    deployment = serve.deployment(
        serve.ingress()(_Replica),
        num_replicas=placement.count,
        ray_actor_options=placement.request(),
        max_ongoing_requests=2 * max_requests,  # So a full replica answers 429, and /health.
        max_queued_requests=max_requests,
        graceful_shutdown_timeout_s=drain_seconds,
        graceful_shutdown_wait_loop_s=0.5,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": access_log},
    )
    serve.start(http_options={"host": address[0], "port": address[1]})
    proxy = serve.context._get_global_client().http_config  # One that runs already keeps its own.
    if (proxy.host, proxy.port) != address:
        raise ConfigError(
            f"this cluster's Serve listens at --host {proxy.host} --port {proxy.port}; give those, "
            "or end it with `serve shutdown`"
        )
    if _NAME in serve.status().applications:
        raise ConfigError(f"this cluster already serves the application {_NAME!r}")
    try:
        try:
            serve.run(deployment.bind(placement, create_app), name=_NAME)
        except RuntimeError as error:
            states = serve.status().applications[_NAME].deployments.values()
            cause = last_line("".join(state.message for state in states) or str(error))
            raise EngineError(f"a replica did not start: {cause}") from error
        yield
    finally:
        serve.delete(_NAME)  # Other applications on the cluster go on.
