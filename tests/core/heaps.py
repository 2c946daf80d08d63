"""Made-up heaps, as the plain data that the C copy gives."""

from array import array
from dataclasses import dataclass, field

from leakwatch.analysis.heap.holders import find_holders
from leakwatch.analysis.heap.path_nodes import build_nodes, look_again
from leakwatch.analysis.heap.survey import survey
from leakwatch.model.heap import HeapCopy, Hit, Link, LiveObject, ObjectType, Root, RootKind
from leakwatch.model.readings import Line, Moment, Sample

LINE = Line("train.py", 7)
LOCALS, TEMPORARIES = ObjectType("locals"), ObjectType("temporaries")
LIST = ObjectType("list", ("builtins.list",), "container")
DICT = ObjectType("dict", ("builtins.dict",), "container")
BYTES = ObjectType("bytes", ("builtins.bytes",), "value")
ENV = ObjectType("Env", ("__main__.Env",), owner="user")
MAIN = Root(RootKind.MODULE, "__main__")


@dataclass(eq=False)
class Node:
    type: ObjectType
    children: dict = field(default_factory=dict)  # by name, key or index
    bytes: int = 0
    flags: int = 0
    is_sampled: bool = False
    outside_references: int = 0  # from native code, or lost
    capacity: int | None = None

    @property
    def address(self):
        return id(self)


def block(**more):
    return Node(BYTES, bytes=1000, is_sampled=True, **more)


def list_of(items, **more):
    return Node(LIST, dict(enumerate(items)), **more)


def blocks(count=20, **more):
    return list_of([block() for _ in range(count)], **more)


def namespace(kind=DICT, **names):
    return Node(kind, names)


class Heap:
    def __init__(self, roots, unreached=(), is_whole=True):
        self.nodes = list(dict.fromkeys([*roots.values(), *unreached]))
        number = {node: at for at, node in enumerate(self.nodes)}
        for node in self.nodes:
            for child in node.children.values():
                if number.setdefault(child, len(number)) == len(self.nodes):
                    self.nodes.append(child)
        types = list(dict.fromkeys([LOCALS, TEMPORARIES, *(node.type for node in self.nodes)]))
        references = [node.outside_references for node in self.nodes]
        first_edges, targets, positions = [0], [], []
        for node in self.nodes:
            for position, child in enumerate(node.children.values()):
                targets.append(number[child])
                positions.append(position)
                references[number[child]] += node.type is not TEMPORARIES
            first_edges.append(len(targets))
        sampled = [node for node in self.nodes if node.is_sampled]
        self.samples = {
            node.address: Sample(LINE, node.bytes, node.bytes, True) for node in sampled
        }

        def column(values, code="I"):
            return memoryview(array(code, values))

        copy = HeapCopy(
            addresses=column([node.address for node in self.nodes], "Q"),
            types=column(types.index(node.type) for node in self.nodes),
            references=column(references),
            lengths=column(_length(node) or 0 for node in self.nodes),
            flags=column(node.flags for node in self.nodes),
            sizes=column([node.bytes for node in self.nodes], "f"),
            first_edges=column(first_edges),
            targets=column(targets),
            positions=column(positions),
            object_types=types,
            roots=[(number[node], root) for root, node in roots.items()],
            hits=[Hit(node.address, number[node], True) for node in sampled],
            is_whole=is_whole,
        )
        self.survey = survey(copy)
        self._roots = roots
        self._nodes = build_nodes(self.survey.paths, self.survey.contents, self._follow())

    def _follow(self):
        paths, look = self.survey.paths, []
        nodes = [self._roots[root] for root in paths.roots]
        for step in paths.steps:
            parent = nodes[step.parent]
            label, node = list(parent.children.items())[step.position]
            links = {LIST: Link.INDEX, DICT: Link.KEY, TEMPORARIES: Link.UNNAMED}
            link = links.get(parent.type, Link.ATTRIBUTE)
            nodes.append(node)
            look.append(LiveObject(node.address, link, label, _length(node), node.capacity))
        return look

    def holders(self):
        """After a look at the nodes as they are now, two seconds and ten steps after the copy."""
        look = self._follow()
        for node in self._nodes:
            look_again(node, look)
        found = find_holders(self._nodes, self.samples, Moment(2, 10), True)
        return [each for each in found if each.shares]


def _length(node):
    return len(node.children) if node.type in (LIST, DICT) else None
