"""Typed objects: their wire format, their CRD schemas, and durations and quantities."""
