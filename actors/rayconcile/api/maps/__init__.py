"""`ctx.map`: a bounded fan-out, whose results a checkpoint keeps for later runs."""
