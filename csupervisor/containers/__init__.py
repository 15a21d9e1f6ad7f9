"""Pods and containers, run by a CRI runtime such as containerd."""
