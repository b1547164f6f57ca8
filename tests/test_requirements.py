"""The install that users get is the one that was tested."""

import tomllib

from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def listed(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line]  # which refuses an index's address


def test_every_dependency_has_an_upper_bound_and_an_exact_version_within_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    export = map(Requirement, project["optional-dependencies"]["export"])
    pins = listed("constraints.txt")
    assert not any(pin.url for pin in pins)
    for each in *listed("requirements.txt"), *export:
        assert "<" in {bound.operator for bound in each.specifier}, each
        versions = [
            exact.version
            for pin in pins
            for exact in pin.specifier
            if pin.name == canonicalize_name(each.name)
        ]
        assert versions and all(version in each.specifier for version in versions), each
