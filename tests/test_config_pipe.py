"""A config that can be read only once."""

import os

GRES = '[{name: gpu, type: a100, DeviceFileRegex: "/absent/nvidia[7]"}]'


def test_a_config_from_a_pipe_gives_run_both_its_hooks_and_its_gpus(site):
    site.hooks(Prolog="note $CRANE_JOB_DEVICES")
    site.configure(f"Nodes: [{{name: '{os.uname().nodename}', gres: {GRES}}}]")
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(site.config.read_bytes())
    with open(reader, "rb") as pipe:
        done = site.run("true", "-C", "/dev/stdin", "--gres", "gpu:1", stdin=pipe)
    assert (done.status, site.notes) == (0, ["/absent/nvidia7"])
