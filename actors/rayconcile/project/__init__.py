"""What `rayconcile init` writes: a project that can be tested, run and shipped at once."""
