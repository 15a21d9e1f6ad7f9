from prometheus_client.parser import text_string_to_metric_families


def scrape(text):
    """A function that gives a sample's value from its labels, and its name without `csupervisor_`."""
    families = list(text_string_to_metric_families(text))
    assert {family.type for family in families} == {"counter", "gauge", "histogram"}
    samples = [sample for family in families for sample in family.samples]
    values = {(sample.name, frozenset(sample.labels.items())): sample.value for sample in samples}
    assert len(values) == len(samples)
    return lambda name, **labels: values[f"csupervisor_{name}", frozenset(labels.items())]
