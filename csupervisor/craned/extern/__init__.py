"""The extern step, which owns its job on this node."""
