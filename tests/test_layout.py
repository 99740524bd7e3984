"""The shape of the package."""

import ast
import graphlib

import grimp

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks.config import build
from tests.kit import ROOT

PACKAGE = ROOT / "lightning_ckpt_hooks"
CHANGES_A_CONTAINER = {"append", "add", "update", "extend", "pop", "clear", "discard", "setdefault", "insert", "set"}


def test_no_file_is_in_an_import_circle():
    graph = grimp.build_graph("lightning_ckpt_hooks", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) > {"lightning_ckpt_hooks.saving.driver"}


def fields_written_in(tree):
    """Each `owner.field` that is assigned, or is a container that is changed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            node = node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CHANGES_A_CONTAINER:
            node = node.func.value
        elif not isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Load):
            continue
        if isinstance(node, ast.Attribute):
            yield node


def test_no_object_of_ours_writes_the_fields_of_another():
    trees = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    written = [(name, each) for name, tree in trees.items() for each in fields_written_in(tree)]
    classes = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    ours = {each.attr for _, each in written if ast.unparse(each.value) == "self"}
    ours |= {line.target.id for each in classes for line in each.body if isinstance(line, ast.AnnAssign)}
    others = {ast.unparse(each) for name, each in written if each.attr in ours and not name.startswith("bridge/")}
    # What is left are objects of torch's or the user's, with a field that is named as one of ours is.
    assert {each.rpartition(".")[0] for each in others} == {
        *("self", "module", "holder", "tracker", "optimizer", "Optimizer", "loader"),
        *("generator", "generator.bit_generator", "first", "rest", "part", "attribute"),
        *("owner", "own", "tensor", "result"),  # Copies of modules, a weight and a state dict.
    }


def test_each_folder_is_in_the_manual():
    manual = (ROOT / "docs/architecture.md").read_text()
    folders = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert "saving" in folders
    assert [name for name in folders if f"`{name}/`" not in manual] == []


def test_configs_know_every_callback():
    assert sorted(each.__name__ for each in build._OURS) == [name for name in hooks.__all__ if name[0].isupper()]
