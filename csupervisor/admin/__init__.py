"""The door for administrators: commands that look at a node, or mend it."""
