"""MPI ranks as a kind of task: PMIx and PMI on each node, and the exchange between nodes."""
