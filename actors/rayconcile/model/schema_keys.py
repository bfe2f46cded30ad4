"""Keys of a structural schema that several modules read."""

PRESERVE = "x-kubernetes-preserve-unknown-fields"
FACTORY = "x-factory"
"""On a field: a function that returns its `default_factory`."""
