"""Children: what to write, skip, adopt and prune. A cluster and the recorder share these rules.

1. Remove only what is provably ours. In doubt, keep it and say so.
2. Whatever holds back a prune is reported.
3. Each decision is a pure function of the manifest and the child. `run` acts on them.
"""
