"""Shows what an operator would do: `render` with no cluster, and `plan` against a live one."""
