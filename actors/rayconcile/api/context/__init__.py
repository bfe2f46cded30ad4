"""What a handler is given beside its object. Pickles of earlier releases look for it here."""

from rayconcile.api.context.awaited import Cache, Context
from rayconcile.api.context.blocking import BlockingCache, BlockingContext
from rayconcile.api.context.buffer import RecordedEvent
from rayconcile.api.context.immediate import EventType

__all__ = ["BlockingCache", "BlockingContext", "Cache", "Context", "EventType", "RecordedEvent"]
