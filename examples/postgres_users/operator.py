"""Keeps a PostgreSQL role for each DatabaseUser, with its password in a Secret, and rotates it.

Needs `pip install asyncpg`. The Secret is written first, and the database is then made to match
it, so a run that is cut short between the two is completed by the next one.
"""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import asyncpg
from prometheus_client import Counter
from pydantic import BaseModel, Field

from rayconcile import Context, Operator, Requeue, Resource, TerminalError, Watch

operator = Operator("postgres-users")
rotations = Counter("password_rotations", "Passwords that were replaced.")

LONGEST_ROLE = 63


class UserSpec(BaseModel):
    admin_secret: str = Field(description="A Secret whose `dsn` may create roles.", frozen=True)
    connection_limit: int = Field(10, ge=1, le=10_000)
    rotate_after_seconds: int = Field(30 * 24 * 3600, ge=1)


class UserStatus(BaseModel):
    role: str = ""
    secret: str = ""


class DatabaseUser(
    Resource,
    group="demo.example.com",
    version="v1",
    columns={"Role": ".status.role", "Secret": ".status.secret"},
):
    spec: UserSpec
    status: UserStatus | None = None


class Pools:
    """One pool for each admin Secret, replaced when that Secret changes."""

    def __init__(self) -> None:
        self._pools: dict[str, tuple[str, asyncpg.Pool]] = {}
        self._lock = asyncio.Lock()

    async def get(self, secret: str, dsn: str) -> asyncpg.Pool:
        async with self._lock:
            old_dsn, old = self._pools.get(secret, (None, None))
            if old_dsn != dsn:
                pool = await asyncpg.create_pool(dsn, min_size=0, max_size=4, command_timeout=10)
                self._pools[secret] = (dsn, pool)
                if old is not None:
                    old.terminate()
            return self._pools[secret][1]

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for _, pool in self._pools.values()))


@operator.lifespan
async def pools() -> AsyncIterator[dict[str, Pools]]:
    opened = Pools()
    try:
        yield {"pools": opened}
    finally:
        await opened.close()


@operator.controller(
    DatabaseUser,
    owns=["v1/Secret"],
    watches=[Watch("v1/Secret", referenced_by=lambda user: [user.spec.admin_secret])],
    timeout=60,
)
async def user(obj: DatabaseUser, ctx: Context) -> Requeue:
    role, name = role_of(obj), f"{obj.name}-database"
    if len(role) > LONGEST_ROLE:
        raise TerminalError(f"the role {role} would pass {LONGEST_ROLE} bytes; use a shorter name")
    pool = await admin_pool(obj, ctx)

    old = decoded(await ctx.get("v1/Secret", name))
    password, made_at = old.get("password"), float(old.get("made-at", 0))
    if not password or time.time() >= made_at + obj.spec.rotate_after_seconds:
        password, made_at = secrets.token_urlsafe(24), time.time()
    data = {"username": role, "password": password, "made-at": str(made_at)}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    await ctx.apply(secret | {"data": encoded(data)}, adopt=True)
    if old.get("password", password) != password:
        rotations.inc()

    exists = await pool.fetchval("SELECT true FROM pg_roles WHERE rolname = $1", role)
    statement = f"{'ALTER' if exists else 'CREATE'} ROLE %I LOGIN PASSWORD %L CONNECTION LIMIT %s"
    await execute(ctx, pool, statement, role, password, str(obj.spec.connection_limit))
    ctx.set_status(role=role, secret=name)
    return Requeue(after=max(0, made_at + obj.spec.rotate_after_seconds - time.time()))


@user.finalizer
async def drop(obj: DatabaseUser, ctx: Context) -> None:
    # PostgreSQL would cut a longer name short, and it might then be another user's.
    if len(role_of(obj)) <= LONGEST_ROLE:
        await execute(ctx, await admin_pool(obj, ctx), "DROP ROLE IF EXISTS %I", role_of(obj))


def role_of(obj: DatabaseUser) -> str:
    """A namespace has no dot, so no user can name the role of another namespace, or `postgres`."""
    return f"{obj.namespace}.{obj.name}"


async def admin_pool(obj: DatabaseUser, ctx: Context) -> asyncpg.Pool:
    name = obj.spec.admin_secret
    dsn = decoded(await ctx.cache.get("v1/Secret", name)).get("dsn")
    if dsn is None:
        # The watch runs this user again when the Secret appears.
        raise TerminalError(f"there is no Secret {name} with the key dsn; create it")
    return await ctx.state["pools"].get(f"{obj.namespace}/{name}", dsn)


async def execute(ctx: Context, pool: asyncpg.Pool, template: str, *values: str) -> None:
    """A statement about a role takes no parameters, so the server is asked to quote them."""
    async with pool.acquire() as connection:
        quoting = "SELECT format($1, VARIADIC $2::text[])"
        statement = await connection.fetchval(quoting, template, values)
        # Only writes through `ctx` are fenced, or tried without effect by `rayconcile plan`.
        ctx.check()
        if not ctx.dry_run:
            await connection.execute(statement)


def decoded(secret: dict[str, Any] | None) -> dict[str, str]:
    data = (secret or {}).get("data") or {}
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def encoded(data: dict[str, str]) -> dict[str, str]:
    return {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
