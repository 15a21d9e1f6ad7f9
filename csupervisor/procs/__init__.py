"""Processes: spawning, the one reaper, bounded capture and containment."""
