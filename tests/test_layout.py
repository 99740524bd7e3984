"""The shape of the package."""

import graphlib

import grimp

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks.config import build
from tests.kit import ROOT


def test_no_file_is_in_an_import_circle():
    graph = grimp.build_graph("lightning_ckpt_hooks", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_the_bridge_is_under_a_fifth_of_the_package():
    def lines(folder):
        return sum(len(path.read_text().splitlines()) for path in (ROOT / folder).rglob("*.py"))

    assert 5 * lines("lightning_ckpt_hooks/bridge") < lines("lightning_ckpt_hooks")


def test_configs_know_every_callback():
    assert sorted(each.__name__ for each in build._OURS) == [name for name in hooks.__all__ if name[0].isupper()]
