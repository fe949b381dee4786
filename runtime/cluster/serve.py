"""The HTTP API as a Ray Serve deployment, with one model in each replica.

serve run s1rt.runtime.cluster.serve:build bundle=BUNDLE backend=tensorrt replicas=2
"""

import socket
from typing import Annotated

import msgspec
from fastapi import FastAPI
from ray import serve

from s1rt.runtime.backends.names import BackendName
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.reference import absolute
from s1rt.runtime.cluster.actors import Actors
from s1rt.runtime.errors import BackendError, S1rtError
from s1rt.runtime.execution.scheduler import MAX_QUEUE
from s1rt.runtime.families.registry import FAMILIES, family_named
from s1rt.runtime.http.app import create_app
from s1rt.runtime.http.keys import ApiKeys
from s1rt.runtime.loading import load

_Count = Annotated[int, msgspec.Meta(ge=1)]
_HEALTH_SECONDS = 2
_SPARE_REQUESTS = 16
"""Ray lets these in beyond a full queue, so that the app answers them: probes with 200, others with 429."""


class DeploymentSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bundle: str
    backend: BackendName
    """Not "auto": GPUs are set aside before any replica can look for one."""
    replicas: _Count = 1
    threads: _Count = 1
    max_queue: _Count = MAX_QUEUE
    name: str | None = None
    precision: Precision | None = None
    no_auth: bool = False


_FAMILY_OPTIONS = {name: kind for family in FAMILIES for name, kind in family.options.types().items()}
"""Those of every family, since the bundle may lie only on the nodes. `load` refuses another family's."""
_Arguments = msgspec.defstruct(
    "Arguments",
    [(name, kind | None, None) for name, kind in _FAMILY_OPTIONS.items()],
    bases=(DeploymentSettings,),
)


class Replica:
    def __init__(self, bundle: str, settings: DeploymentSettings, **options: object) -> None:
        try:
            self._model = load(
                bundle,
                settings.backend,
                max_queue=settings.max_queue,
                precision=settings.precision,
                device=0,
                threads=settings.threads,
                **options,
            )
        except S1rtError as error:  # Ray shows it in `serve status`, but not where it happened
            raise BackendError(f"On the Ray node {socket.gethostname()}: {error}") from None
        self._name, self._no_auth = settings.name, settings.no_auth

    def __serve_build_asgi_app__(self) -> FastAPI:
        if not self._no_auth:
            # Ray 2.61 has no public way to tell where its proxies listen.
            client = serve.context._get_global_client()
            assert client
            api = family_named(self._model.family).make_api(self._model.planner, self._name)
            ApiKeys((), None, [api.api_key]).require_beyond_loopback(client.http_config.host or "127.0.0.1")
        return create_app(self._model, name=self._name)

    def check_health(self) -> None:
        """Fail once the device is lost, so that Ray replaces the replica: only a new process can use it."""
        if not self._model.healthy:
            raise BackendError("The model has lost its device.")


def build(arguments: dict[str, object]) -> serve.Application:
    """Build the application for `serve.run`.

    `arguments` are the fields of `DeploymentSettings` and the family's options.
    Numbers and booleans may be strings.
    """
    try:
        given = msgspec.structs.asdict(msgspec.convert(arguments, _Arguments, strict=False))
    except msgspec.ValidationError as error:
        raise S1rtError(
            f"{error}. The arguments are {', '.join(_Arguments.__struct_fields__)}; "
            "bundle and backend (tensorrt, cuda or cpu) are required."
        ) from error
    options = {name: value for name in _FAMILY_OPTIONS if (value := given.pop(name)) is not None}
    settings = DeploymentSettings(**given)
    actors = Actors(settings.replicas, settings.backend, settings.threads)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="s1rt",
        num_replicas=actors.count,
        ray_actor_options=dict(actors.options()),
        max_ongoing_requests=settings.max_queue + _SPARE_REQUESTS,
        max_queued_requests=settings.max_queue,
        health_check_period_s=_HEALTH_SECONDS,
    )
    application: serve.Application = deployment.bind(absolute(settings.bundle), settings, **options)
    return application
