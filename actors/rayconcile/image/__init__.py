"""The step of a project's Dockerfile that installs its packages."""
