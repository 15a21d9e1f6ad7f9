"""The front door for one machine: the roles of cranectld, craned and crun."""
