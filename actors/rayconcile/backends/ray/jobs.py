"""Ray's Jobs API, with errors that say what to do. Ray's client finds and sends the token."""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from rayconcile.backends.ray import internals
from rayconcile.backends.ray.versions import require_supported, token_mode
from rayconcile.errors import ConfigError, RayconcileError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_OPERATOR = "rayconcile.io/operator"
_POLL = 0.25
_PATIENCE = 10


@dataclass(frozen=True)
class Job:
    id: str
    operator: str | None
    status: str
    ended: bool
    failure: str | None


class Jobs:
    def __init__(self, address: str | None) -> None:
        """With no address, the one that `ray job` would use if that is a URL, else this machine."""
        shared = os.environ.get("RAY_ADDRESS", "")
        address = address or os.environ.get("RAY_API_SERVER_ADDRESS")
        if not address and shared not in ("", "auto") and not shared.startswith("http"):
            raise ConfigError(
                f"RAY_ADDRESS is {shared}, which is not the URL of Ray's dashboard; "
                f"pass --address, as in {DEFAULT_ADDRESS}"
            )
        self.address = address or (shared if shared.startswith("http") else DEFAULT_ADDRESS)
        self._reach()
        # Ray's client would prefer the environment to the address that it is given.
        os.environ["RAY_API_SERVER_ADDRESS"] = self.address
        os.environ.update(token_mode())
        internals.reread_environment()
        from ray.job_submission import JobSubmissionClient

        internals.quiet_job_client()
        with self._explaining():
            self._client: Any = JobSubmissionClient(self.address)

    def submit(self, operator: str, entrypoint: str, runtime_env: Mapping[str, Any]) -> str:
        """Nothing is uploaded to a cluster whose versions are not supported."""
        with self._explaining():
            ray, python = internals.cluster_versions(self._client, _PATIENCE)
        require_supported(self.address, ray, python)
        job_id = f"{operator}-{secrets.token_hex(4)}"
        with self._explaining():
            self._client.submit_job(
                entrypoint=entrypoint,
                submission_id=job_id,
                runtime_env=dict(runtime_env),
                metadata={_OPERATOR: operator},
            )
        return job_id

    def find(self, name: str) -> list[Job]:
        """The job with this id, or else the live jobs of the operator with this name."""
        with self._explaining():
            jobs = [_job(details) for details in self._client.list_jobs() if details.submission_id]
        live = [job for job in jobs if not job.ended]
        found = [job for job in jobs if job.id == name]
        if found := found or [job for job in live if job.operator == name]:
            return found
        others = f"these run: {', '.join(job.id for job in live)}" if live else "nothing runs there"
        raise RayconcileError(f"{self.address} has no job or running operator {name}; {others}")

    def stop(self, job_id: str) -> None:
        with self._explaining():
            self._client.stop_job(job_id)

    def wait(self, job_id: str, *, started: bool = False) -> Job:
        """Until the job has ended, or only until it has `started`."""
        while True:
            with self._explaining():
                job = _job(self._client.get_job_info(job_id))
            if job.ended or (started and job.status != "PENDING"):
                return job
            time.sleep(_POLL)

    def follow(self, job_id: str, write: Callable[[str], None]) -> Job:
        """Pass on the job's output until it ends."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            seen = 0
            # Each connection starts from the first line.
            async for text in self._client.tail_job_logs(job_id):
                seen += len(text)
                if seen > shown:
                    write(text[shown - seen :])
                    shown = seen

        while not (job := self.wait(job_id, started=True)).ended or not shown:
            # A proxy may close an idle stream. If Ray itself is gone, `wait` says so.
            with contextlib.suppress(RuntimeError, aiohttp.ClientError):
                asyncio.run(tail())
            if job.ended:
                break
            time.sleep(_POLL)
        return job

    def _reach(self) -> None:
        """Ray's client has no timeout."""
        try:
            parts = urlsplit(self.address)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError(self.address)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            # Behind a proxy, only the proxy can be reached directly.
            if parts.scheme not in getproxies() or proxy_bypass(parts.hostname):
                socket.create_connection((parts.hostname, port), _PATIENCE).close()
        except ValueError:
            raise ConfigError(
                f"{self.address!r} is not the URL of Ray's dashboard; "
                f"write one such as {DEFAULT_ADDRESS}"
            ) from None
        except OSError as error:
            raise self._unreachable(error.strerror or str(error)) from None

    def _unreachable(self, cause: str) -> RayconcileError:
        return RayconcileError(
            f"cannot reach Ray's dashboard at {self.address}: {cause}; start a cluster, forward "
            "its port 8265, or pass --address"
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise RayconcileError(
                f"Ray at {self.address} refused this machine's token, or there is none; set "
                "RAY_AUTH_TOKEN_PATH to a file holding what `ray get-auth-token` prints on the "
                "head, and RAY_AUTH_MODE as the cluster has it"
            ) from None
        except OSError as error:
            raise self._unreachable(
                f"no answer from the Jobs API ({type(error).__name__})"
            ) from None
        except (RuntimeError, ValueError) as error:
            raise RayconcileError(f"Ray at {self.address} refused: {error}") from None


def _job(details: Any) -> Job:
    status = details.status
    failure = None
    if status.value == "FAILED":
        # The message of a driver that exited only repeats its output.
        code = details.driver_exit_code
        failure = f"it exited with code {code}" if code is not None else details.message
    operator = (details.metadata or {}).get(_OPERATOR)
    return Job(details.submission_id, operator, status.value, status.is_terminal(), failure)
