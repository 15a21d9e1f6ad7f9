"""Finding a node's name from its host's."""

import pytest

from csupervisor.config.hosts import node_of


@pytest.mark.parametrize(
    ("host", "node"), [("h1", "cn1"), ("h2.example.org", "cn2"), ("h1.gpu", "gpu1"), ("other", "other")]
)
def test_a_host_is_known_by_its_full_name_or_else_its_short_one(tmp_path, host, node):
    config = tmp_path / "config.yaml"
    config.write_text(
        "Nodes: [{name: 'cn[1-2]', NodeHostname: 'h[1-2]'}, {name: gpu1, NodeHostname: h1.gpu}]"
    )
    assert node_of(host, {"CSUPERVISOR_CONFIG": str(config)}) == node
