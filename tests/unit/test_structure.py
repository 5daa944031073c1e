"""The rules of the source tree that import-linter cannot state."""

import ast
import graphlib
import pkgutil
import tomllib
from pathlib import Path

import pytest

import anychip
from anychip.targets import registry

ROOT = Path(anychip.__file__).parent
BACKENDS = {module.name for module in pkgutil.iter_modules([ROOT / "targets"]) if module.ispkg}


@pytest.fixture(scope="module")
def trees():
    """By module."""
    paths = {".".join(("anychip", *path.relative_to(ROOT).with_suffix("").parts)): path for path in ROOT.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_text()) for name, path in paths.items()}


def is_name(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.split(":")[0] in BACKENDS


def is_host(node):
    return getattr(node, "id", getattr(node, "attr", None)) == "HOST"


def for_torch(node):
    """The arguments of a call that name PyTorch's devices, which are spelt like ours."""
    if not isinstance(node, ast.Call):
        return []
    callee = ast.unparse(node.func)
    return [*node.args, *(word.value for word in node.keywords)] * (callee.startswith("torch.") or callee[-3:] == ".to")


def compared_by(node):
    """The expressions that a node compares with, or looks up by."""
    match node:
        case ast.Compare():
            sides = [node.left, *node.comparators]
        case ast.MatchValue():
            sides = [node.value]
        case ast.Dict():
            sides = node.keys
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
            sides = node.args
        case _:
            sides = []
    return [item for side in sides for item in getattr(side, "elts", [side])]


def name_tests(tree):
    """The lines that spell a backend's name at all, since a constant may be tested elsewhere, or that test `HOST`."""
    nodes = list(ast.walk(tree))
    excused = {argument for node in nodes for argument in for_torch(node)}
    spelt = [node for node in nodes if is_name(node) and node not in excused]
    return sorted(node.lineno for node in (*spelt, *(x for node in nodes for x in compared_by(node) if is_host(x))))


def test_no_backend_is_named_outside_targets(trees):
    outside = {name: tree for name, tree in trees.items() if name.split(".")[1:2] != ["targets"]}
    assert {name: lines for name, tree in outside.items() if (lines := name_tests(tree))} == {}


@pytest.mark.parametrize(
    "code",
    [
        "device.backend == 'cuda'",
        "name in ('vulkan', other)",
        "target.startswith('rocm:')",
        "target != 'cuda:sm_90'",
        "{'metal': 1}.get(backend)",
        "GPU = 'cuda'",
        "match backend:\n case 'cpu': pass",
        "module.backend == HOST",
        "name.startswith(targets.HOST)",
        "match backend:\n case targets.HOST: pass",
    ],
)
def test_each_way_to_test_a_name_is_found(code):
    assert name_tests(ast.parse(code))


def test_a_default_target_a_help_text_and_torchs_devices_are_allowed():
    code = "names or [HOST]; add(help='cpu, cuda or vulkan'); x.to('cpu'); torch.empty(1, device='cuda')"
    assert not name_tests(ast.parse(code))


def imported(tree, modules=()):
    """The modules that a module imports when it runs, in its functions too."""
    found, pending = set(), [tree]
    while pending:
        match node := pending.pop():
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                pending += node.orelse
            case ast.Import():
                found |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                assert not node.level, "imports are absolute"
                found |= {full if (full := f"{node.module}.{x.name}") in modules else node.module for x in node.names}
            case _:
                pending += ast.iter_child_nodes(node)
    return found


def cycle(trees, depth=None):
    """An import cycle among modules, or among the packages whose names have `depth` parts."""
    graph = {}
    for name, tree in trees.items():
        ours, *theirs = (".".join(x.split(".")[:depth]) for x in (name, *imported(tree, trees) & trees.keys()))
        graph.setdefault(ours, set()).update(other for other in theirs if other != ours)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_there_is_no_import_cycle(trees, depth):
    assert cycle(trees, depth) is None


def test_a_cycle_is_found_inside_a_function_and_between_packages():
    sources = {"p.a.x": "def f():\n from p.b import y", "p.b.y": "import p.a.z", "p.a.z": ""}
    trees = {name: ast.parse(source) for name, source in sources.items()}
    assert cycle(trees) is None and {*cycle(trees, 2)} == {"p.a", "p.b"}
    assert cycle(trees | {"p.a.z": ast.parse("from p.a.x import f")})


def test_at_most_six_modules_lie_loose():
    assert len(loose := sorted(path.name for path in ROOT.glob("*.py"))) <= 6, loose


def test_one_module_imports_irees_runtime(trees):
    def uses_it(tree):
        return any(name.startswith("iree.runtime") for name in imported(tree, ["iree.runtime"]))

    assert [name for name, tree in trees.items() if uses_it(tree)] == ["anychip.runtime.iree.api"]


def test_each_folder_of_targets_is_a_declared_backend():
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    kinds = {name: type(registry.backend(name)) for name in BACKENDS}
    assert project["entry-points"][registry.GROUP] == {n: f"{k.__module__}:{k.__name__}" for n, k in kinds.items()}
