"""What an author touches. Import these names from `rayconcile`; the modules are private."""

import sys

from rayconcile.model import durations, metadata, resource, rule, wire

# Pickles made by earlier releases look for these modules here.
for _module in (durations, metadata, resource, rule, wire):
    sys.modules[_module.__name__.replace(".model.", ".api.")] = _module
