"""A node's GPUs in the config, and what a job's hooks are told of its own."""

import pytest

from csupervisor.config.document import Document, parse
from csupervisor.config.gres import Device, devices
from csupervisor.rules.devices import device_files, gpu_numbers
from csupervisor.rules.errors import Problem

NODES = """
Nodes:
  - name: "cn[01-32]"
  - name: "login, r[1-2]g[08-10,12]"
    gres:
      - {name: npu, type: x, DeviceFileRegex: "/dev/davinci7"}
      - {name: gpu, type: a100, EnvInjector: hip, DeviceFileRegex: "/dev/nvidia[9-10]"}
      - name: gpu
        type: other
        DeviceFileList: ["/dev/accel0,/dev/accel0_ctl", "/dev/accel[1-2]"]
"""


def read(text, host):
    return devices(Document("config.yaml", parse("config.yaml", text)), host)


@pytest.mark.parametrize("host", ["login", "r1g08", "r2g12", "r2g10.lab.example"])
def test_a_node_has_the_devices_of_the_entry_that_names_it(host):
    assert read(NODES, host) == [
        Device("npu", "x", ("/dev/davinci7",), ()),
        Device("gpu", "a100", ("/dev/nvidia9",), ("HIP_VISIBLE_DEVICES",)),
        Device("gpu", "a100", ("/dev/nvidia10",), ("HIP_VISIBLE_DEVICES",)),
        Device("gpu", "other", ("/dev/accel0", "/dev/accel0_ctl"), ()),
        Device("gpu", "other", ("/dev/accel1", "/dev/accel2"), ()),
    ]


@pytest.mark.parametrize("host", ["cn01", "r1g8", "r1g11", "r3g08"])
def test_any_other_node_has_none(host):
    assert read(NODES, host) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cn[1-", "not a list"),
        ("cn[1", "not a list"),
        ("cn[a]", "not a list"),
        ("[0-999999999]" * 9, "limit"),
    ],
)
def test_a_bad_list_of_names_is_refused_with_its_line(name, cause):
    with pytest.raises(Problem, match=f"config.yaml:3: .*{cause}"):
        read(NODES.replace("cn[01-32]", name), "login")


def test_devices_are_in_natural_order_and_only_gpus_have_numbers():
    held = {"gpu": ["/dev/nvidia10", "/dev/nvidia2", "/dev/kfd"], "npu": ["/dev/davinci1"]}
    assert device_files(held) == "/dev/davinci1,/dev/kfd,/dev/nvidia2,/dev/nvidia10"
    assert gpu_numbers(held) == "2,10"
