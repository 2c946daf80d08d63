"""Files and modules are traced to their distributions, in environments that the tests lay out."""

import importlib.metadata
import json
import sys
from types import ModuleType

import numpy as np
import pytest

from leakwatch.probes import code, packages
from leakwatch.report import Frame, Package


def install(folder, name, version, *files):
    metadata = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "RECORD").write_text("".join(f"{file},sha256=x,1\r\n" for file in files))
    return metadata


def load(monkeypatch, name, file, kind=ModuleType):
    module = kind(name)
    module.__file__ = str(file)
    monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site-packages"
    install(folder, "wire", "4.1", "corp/wire/__init__.py", "corp/_fast/_message.abi3.so")
    install(folder, "corp-auth", "2.0", "corp/auth/__init__.py")
    install(folder, "Picture-Kit", "9.0", "PK/Image.py", "PK/_c.so", "kit.libs/libz-1f.so.1.3")
    install(folder, "tiny", "1.0", "tiny.py", "_tiny.cpython-311-x86_64-linux-gnu.so")
    return folder


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("corp/wire/__init__.py", Package("wire", "4.1")),
        ("corp/_fast/_message.abi3.so", Package("wire", "4.1")),
        ("corp/auth/__init__.py", Package("corp-auth", "2.0")),
        ("corp/unlisted.py", None),
        ("PK/Image.py", Package("Picture-Kit", "9.0")),
        ("PK/../kit.libs/libz-1f.so.1.3", Package("Picture-Kit", "9.0")),
        ("tiny.py", Package("tiny", "1.0")),
        ("_tiny.cpython-311-x86_64-linux-gnu.so", Package("tiny", "1.0")),
    ],
)
def test_a_file_belongs_to_the_distribution_that_lists_it(site, file, expected):
    assert packages.of_file(f"{site}/{file}") == expected


def test_each_copy_of_a_package_has_its_own_version(site, tmp_path):
    install(tmp_path / "other", "tiny", "2.0", "tiny.py")
    assert packages.of_file(f"{site}/tiny.py").version == "1.0"
    assert packages.of_file(f"{tmp_path}/other/tiny.py").version == "2.0"


def test_a_real_package_is_found_by_file_and_by_module():
    numpy = Package("numpy", importlib.metadata.version("numpy"))
    assert packages.of_file(np.__file__) == numpy
    assert packages.of_module(type(np.random.default_rng()).__module__) == numpy
    assert packages.of_file("numpy/random/mtrand.pyx") == numpy


@pytest.mark.parametrize("file", [json.__file__, __file__, code.__file__, "<string>", "", "a\0"])
def test_other_code_has_no_package(file):
    assert packages.of_file(file) is None


def test_an_editable_install_has_no_package(tmp_path):
    metadata = install(tmp_path, "mine", "0.1", "mine/_built.so")
    (metadata / "direct_url.json").write_text(json.dumps({"dir_info": {"editable": True}}))
    assert packages.of_file(f"{tmp_path}/mine/_built.so") is None


@pytest.mark.parametrize(
    ("egg", "expected"),
    [
        ("dist-packages/old.egg-info", Package("old", "0.3")),
        ("target/old-0.3-py3.10.egg-info", Package("old", "0.3")),
        ("checkout/old.egg-info", None),
    ],
)
def test_an_egg_info_counts_unless_it_is_in_a_source_tree(tmp_path, egg, expected):
    metadata = tmp_path / egg
    metadata.mkdir(parents=True)
    (metadata / "PKG-INFO").write_text("Name: old\nVersion: 0.3\n")
    (metadata / "top_level.txt").write_text("older\n")
    assert packages.of_file(f"{metadata.parent}/older/core.py") == expected


def test_a_cython_source_is_matched_with_the_loaded_extensions(site, monkeypatch):
    load(monkeypatch, "PK._c", site / "PK/_c.so")
    for source in ("PK/_c.pyx", "src/PK/_c.pyx", "_c.pyx", "python/PK/parts/table.pxi"):
        assert packages.of_file(source) == Package("Picture-Kit", "9.0")
    assert packages.of_file("table.pxi") is None
    load(monkeypatch, "mine._c", site.parent / "mine/_c.so")
    assert packages.of_file("_c.pyx") is None


def test_a_lazy_module_is_not_woken(site, monkeypatch):
    lookups = []

    class Lazy(ModuleType):
        def __getattribute__(self, name):
            lookups.append(name)
            return super().__getattribute__(name)

    load(monkeypatch, "corp.wire", site / "corp/wire/__init__.py", Lazy)
    lookups.clear()
    assert packages.of_module("corp.wire.not_loaded") == Package("wire", "4.1")
    assert packages.of_module("corp") is None
    assert not lookups


def test_a_target_folder_holds_both_packages_and_the_users_scripts(tmp_path):
    install(tmp_path, "sim", "1.0", "sim/world.py")
    install(tmp_path, "simlib", "1.0", "simlib/core.so")
    install(tmp_path, "tiny", "1.0", "tiny.py")
    world, script = f"{tmp_path}/sim/world.py", f"{tmp_path}/train.py"
    assert code.is_users(script)
    assert not code.is_users(world)
    stack = [Frame(file, 1, "f") for file in (json.__file__, world, script)]
    assert code.blamed(stack) == 2
    assert code.blamed(stack[:2]) == 1
    assert code.is_same_package(world, f"{tmp_path}/simlib/core.so")
    assert not code.is_same_package(world, f"{tmp_path}/tiny.py")
    assert not code.is_same_package(world, script)
