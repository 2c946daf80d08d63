"""Reads source to tell what a statement calls, where its objects go, and what fills a container.

Nothing is run, so each answer is a guess from names.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from leakwatch.report import Frame

# Larger files are skipped. Parsing holds the GIL, for about a tenth of a second at this size.
MOST_CHARACTERS = 400_000
# A name is followed through this many assignments at most, which also ends a circular chain.
MOST_ASSIGNMENTS = 8

_ADDS = re.compile(r"(append|extend|add|update|setdefault|insert|put|push|write|dump)")
_ADDS_TO_ARGUMENT = re.compile(r"heappush$|insort")
_JOINS = re.compile(r"(concat\w*|cat|append|\w*stack|union|merge|join)$")
# Built-ins that iterate over their arguments and yield the same items.
_ITERATES = re.compile(r"(iter|next|enumerate|zip|reversed|sorted|list|tuple|set|dict|deque)$")
_CLASS = re.compile(r"\n[ \t]*class +(\w+)(?:\[.*?\])?(?:\(([^)]*))?")
_BACKSLASH = re.compile(r"""\\[\\'"]|\\(?![\nN])""")
_NOT_CODE = re.compile(r"""(?m)#.*|^[ \t]*(?:import|from) .*|("{3}|'{3})[\s\S]*?\1|(["']).*?\2""")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)

# What a name is bound to: an expression, a module's name, a parameter, or None if unknown.
_Value = ast.expr | str | ast.arg | None


@dataclass(eq=False)
class _Scope:
    """A module, a class or a function."""

    name: str = "<module>"
    parent: _Scope | None = None
    is_class: bool = False
    bindings: dict[str, list[tuple[int, _Value]]] = field(default_factory=dict)
    # The names that are declared `global` or `nonlocal`, with the scope that has them.
    borrowed: dict[str, _Scope] = field(default_factory=dict)

    def outwards(self) -> list[_Scope]:
        return [self, *self.parent.outwards()] if self.parent else [self]

    def home_of(self, name: str) -> _Scope:
        if name in self.bindings or not self.parent:
            return self
        outer = next(it for it in self.parent.outwards() if not it.is_class)
        return self.borrowed.get(name) or outer.home_of(name)

    def class_name(self) -> str | None:
        return next((it.name for it in self.outwards() if it.is_class), None)

    def bind(self, name: str, line: int, value: _Value) -> None:
        self.borrowed.get(name, self).bindings.setdefault(name, []).append((line, value))


class _File:
    """A file's statements in order, and what it assigns to each name and attribute."""

    def __init__(self, tree: ast.Module) -> None:
        self.statements: list[tuple[ast.stmt, _Scope]] = []
        self._imports: set[str] = set()
        self._attributes: dict[str, list[tuple[ast.expr, _Scope]]] = {}
        self._add_block(tree, _Scope())

    def at(self, line: int) -> Iterator[tuple[ast.stmt, _Scope]]:
        for statement, scope in self.statements:
            if statement.lineno <= line <= (statement.end_lineno or 0):
                _, *header = _header(statement)
                ends = (getattr(node, "end_lineno", 0) for node in header)
                is_simple = not hasattr(statement, "body") and not isinstance(statement, ast.Match)
                if is_simple or line <= max(ends, default=0):
                    yield statement, scope

    def module_of(self, node: _Value, scope: _Scope, depth: int = 0) -> str | None:
        """The imported module that an expression's value comes from."""
        if node is None or isinstance(node, str) or depth > MOST_ASSIGNMENTS:
            return node if isinstance(node, str) else None
        match node:
            case ast.Call(ast.Name(name), [first, *_]) if _ITERATES.match(name):
                return self.module_of(first, scope, depth)
            case ast.Call(inner) | ast.Subscript(inner) | ast.Await(inner):
                return self.module_of(inner, scope, depth)
            case ast.IfExp(_, first, second):  # known only if both are of one package
                one, other = (self.module_of(it, scope, depth) for it in (first, second))
                if one == other:
                    return one
                packages = {it and it.partition(".")[0] for it in (one, other)}
                return packages.pop() if len(packages) == 1 else None
            case ast.arg():
                return self.module_of(node.annotation, scope.parent or scope, depth + 1)
            case ast.Name(name):
                home = scope.home_of(name)
                values = [it for it in home.bindings.get(name, ()) if not _is_none(it[1])]
                earlier = [it for it in values if it[0] < node.lineno] or values[:1]
                return self.module_of(earlier[-1][1], home, depth + 1) if earlier else None
            case ast.Attribute(inner, name):
                if module := self.module_of(inner, scope, depth):
                    return f"{module}.{name}" if self._is_below(module, name) else module
                return self._module_of_attribute(node, scope, depth)
        return None

    def _is_below(self, module: str, name: str) -> bool:
        return any(f"{it}.".startswith(f"{module}.{name}.") for it in self._imports)

    def _module_of_attribute(self, node: ast.Attribute, scope: _Scope, depth: int) -> str | None:
        values = self._attributes.get(node.attr, [])
        own = [it for it in values if it[1].class_name() == scope.class_name()]
        values = own if own and _is_self(node.value) else values
        # When nested, follow only the first value: each `self.x = self.x.f()` leads back to them all.
        modules = (self.module_of(*it, depth + 1) for it in (values[:1] if depth else values))
        return next(filter(None, modules), None)

    def _add_block(self, block: ast.AST, scope: _Scope) -> None:
        for node in ast.iter_child_nodes(block):
            if isinstance(node, ast.stmt):
                self.statements.append((node, scope))
                self._add_bindings(node, scope)
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                scope.bind(node.name, node.lineno, None)
                self._add_block(node, _Scope(node.name, scope, isinstance(node, ast.ClassDef)))
            elif isinstance(node, ast.arguments):
                for each in (*node.posonlyargs, *node.args, *node.kwonlyargs):
                    scope.bind(each.arg, 0, each)
            elif isinstance(node, _BLOCKS):
                self._add_block(node, scope)

    def _add_bindings(self, statement: ast.stmt, scope: _Scope) -> None:
        line = statement.lineno
        match statement:
            case ast.Import(aliases):
                for alias in aliases:
                    self._imports.add(alias.name)
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope.bind(alias.asname or module, line, module)
            case ast.ImportFrom(origin, aliases, level):
                for alias in aliases:
                    scope.bind(alias.asname or alias.name, line, None if level else origin)
            case ast.Global(names):
                scope.borrowed.update(dict.fromkeys(names, scope.outwards()[-1]))
            case ast.Nonlocal(names):
                scope.borrowed.update({name: scope.home_of(name) for name in names})
        for target, value in _assignments(statement):
            if isinstance(target, ast.Name):
                scope.bind(target.id, value.end_lineno or line, value)
            if (isinstance(target, ast.Attribute) or scope.is_class) and not _is_none(value):
                self._attributes.setdefault(_last_name(target), []).append((value, scope))


def modules_called(file: str, line: int) -> list[str]:
    """The modules whose objects a statement calls, subscripts or iterates over, outermost first."""
    source = _read(file)
    modules = (
        source.module_of(used, scope)
        for statement, scope in source.at(line)
        for node in _header(statement)
        for used in _used_by(node)
    )
    return list(dict.fromkeys(filter(None, modules)))


def modules_handed(file: str, line: int) -> list[tuple[int, str]]:
    """The line and the module of each call that is given what a statement makes."""
    source = _read(file)
    calls = (
        (call.lineno, source.module_of(call.func, scope))
        for statement, scope in source.at(line)
        for call in _calls_handed(statement, scope, source)
    )
    return list(dict.fromkeys((at, module) for at, module in calls if module))


def lines_assigning(name: str, owner: str | None, texts: Mapping[str, str]) -> list[Frame]:
    """The statements that give a variable or an attribute a value. `owner` is as in `lines_storing`,
    and `texts` are the files to search."""
    bases: dict[str, set[str]] = {}
    for text in texts.values():
        _note_bases(text, bases)
    owner = owner and owner.rpartition(".")[2]
    frames = (
        Frame(file, statement.lineno, scope.name)
        for file in texts
        for statement, scope in _read(file).statements
        for target, value in _assignments(statement)
        if _last_name(target) == name and not _is_none(value)
        if _is_variable_of(target, scope, owner, bases)
    )
    return list(dict.fromkeys(frames))


def _is_variable_of(
    target: ast.expr, scope: _Scope, owner: str | None, bases: dict[str, set[str]]
) -> bool:
    if isinstance(target, ast.Attribute):
        return _is_self(target.value) and scope.class_name() in _ancestry(owner or "", bases)
    home = scope.home_of(_last_name(target))
    return (home.name if home.parent else None) == owner


def _note_bases(text: str, bases: dict[str, set[str]]) -> None:
    for match in _CLASS.finditer(f"\n{text}"):
        bases.setdefault(match[1], set()).update(re.findall(r"\w+", match[2] or ""))


def lines_storing(name: str, owner: str | None, files: Iterable[str]) -> list[Frame]:
    """The statements that add to a container. `owner` is its class or function, None for a
    global, and empty if it is not known."""
    bases: dict[str, set[str]] = {}
    mentioning = []
    for file in dict.fromkeys(files):
        was_cached = file in linecache.cache
        text = "".join(linecache.getlines(file))
        _note_bases(text, bases)
        if name in text and re.search(rf"\b{re.escape(name)}\b", text):
            mentioning.append(file)
        elif not was_cached:
            linecache.cache.pop(file, None)
    owner = owner and owner.rpartition(".")[2]
    frames = (
        Frame(file, statement.lineno, scope.name)
        for file in mentioning
        for statement, scope in _read(file).statements
        for container, _ in _additions(statement)
        if _last_name(container) == name and _may_belong(container, scope, owner, bases)
    )
    return list(dict.fromkeys(frames))


def lines_matching(patterns: Iterable[str], file: str) -> list[tuple[str, int]]:
    """Each pattern that a file has outside its comments, strings and imports, with the first such line."""
    was_cached = file in linecache.cache
    text = _NOT_CODE.sub(lambda it: "\n" * it[0].count("\n"), "".join(linecache.getlines(file)))
    if not was_cached:
        linecache.cache.pop(file, None)
    found = ((pattern, re.search(pattern, text)) for pattern in patterns)
    return [(pattern, text.count("\n", 0, it.start()) + 1) for pattern, it in found if it]


@lru_cache(maxsize=4096)
def extends_itself(file: str, line: int) -> bool:
    """Whether the statement replaces a value with a longer one, as `rows = concat([rows, more])` does."""
    return any(
        isinstance(statement, ast.AugAssign)
        or any(_is_extended(*each) for each in _assignments(statement))
        for statement, _ in _read(file).at(line)
    )


def parse(file: str) -> ast.Module:
    """A file's syntax tree, empty if it does not parse. Escapes in its strings are not preserved."""
    # Remove backslashes, or an invalid escape would print a warning as if from the program.
    text = _BACKSLASH.sub("_", "".join(linecache.getlines(file)))
    try:
        return ast.parse(text if len(text) <= MOST_CHARACTERS else "")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


@lru_cache(maxsize=2)
def _read(file: str) -> _File:
    try:
        return _File(parse(file))
    except RecursionError:
        return _File(ast.Module([], []))


def _header(statement: ast.stmt) -> Iterator[ast.AST]:
    """A statement and its expressions, outermost first, without its body or annotations."""
    nodes: list[ast.AST] = [statement]
    for node in nodes:
        yield node
        skipped = getattr(node, "annotation", None) or getattr(node, "returns", None)
        children = ast.iter_child_nodes(node)
        nodes.extend(it for it in children if it is not skipped and not isinstance(it, _BLOCKS))


def _used_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Name(name), arguments) if _ITERATES.match(name):
            return arguments
        case ast.Call(used) | ast.Subscript(used) | ast.Starred(used) | ast.YieldFrom(used):
            return [used]
        case ast.For(iter=used) | ast.AsyncFor(iter=used) | ast.comprehension(iter=used):
            return [used]
    return []


def _assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each assignment target, with the expression that its value comes from."""
    match statement:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpacked(target, value)
        case ast.AnnAssign(target, _, ast.expr() as value):
            yield target, value
        case ast.For(target, value) | ast.AsyncFor(target, value):
            yield from _unpacked(target, value)
        case ast.With(items) | ast.AsyncWith(items):
            for item in items:
                if item.optional_vars:
                    yield from _unpacked(item.optional_vars, item.context_expr)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield target, value
        return
    values = value.elts if isinstance(value, ast.Tuple) else []
    for index, each in enumerate(target.elts):
        yield from _unpacked(each, values[index] if len(values) == len(target.elts) else value)


def _additions(statement: ast.stmt) -> Iterator[tuple[ast.expr, list[ast.expr]]]:
    """Each container that a statement adds to, with what it adds."""
    if isinstance(statement, ast.AugAssign) and isinstance(statement.op, (ast.Add, ast.BitOr)):
        yield _container(statement.target), [statement.value]
    for target, value in _assignments(statement):
        is_entry = isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Slice)
        if is_entry or _is_extended(target, value):
            yield _container(target), [value]
    for node in _header(statement):
        match node:
            case ast.Call(function, [first, *rest]) if _ADDS_TO_ARGUMENT.match(
                _last_name(function)
            ):
                yield _container(first), rest
            case ast.Call(ast.Attribute(receiver, method)) if _ADDS.match(method):
                yield _container(receiver), _arguments(node)


def _is_extended(target: ast.expr, value: ast.expr) -> bool:
    return bool(_dotted(target)) and _dotted(target) in map(_dotted, _joined(value))


def _joined(node: ast.expr) -> list[ast.expr]:
    """The parts of a concatenation."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.BitOr(), right):
            parts = [left, right]
        case ast.Call(function, arguments) if _JOINS.match(_last_name(function)):
            parts = [each for it in arguments for each in getattr(it, "elts", [it])]
            parts += [function.value] if isinstance(function, ast.Attribute) else []
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) if len(items) > 1:
            parts = [it.value for it in items if isinstance(it, ast.Starred)]
        case ast.Dict(keys, values) if len(keys) > 1:
            parts = [value for key, value in zip(keys, values, strict=True) if key is None]
        case ast.IfExp(_, first, second):
            return _joined(first) + _joined(second)
        case _:
            return []
    return parts + [inner for part in parts for inner in _joined(part)]


def _container(node: ast.expr) -> ast.expr:
    """`a.b` for `a.b[k]` and for `a.b.get(k)`."""
    match node:
        case ast.Subscript(inner) | ast.Call(ast.Attribute(inner, "get" | "setdefault")):
            return _container(inner)
    return node


def _calls_handed(origin: ast.stmt, scope: _Scope, source: _File) -> Iterator[ast.Call]:
    for call in _calls(origin):
        if any(isinstance(it, ast.Call) for each in _arguments(call) for it in ast.walk(each)):
            yield call
    names = {_dotted(target) for target, _ in (*_assignments(origin), *_additions(origin))}
    names.discard("")
    statements = [statement for statement, where in source.statements if where is scope]
    for statement in statements[statements.index(origin) + 1 :]:
        for call in _calls(statement):
            if any(_holds(argument, names) for argument in _arguments(call)):
                yield call
        given = [(target, [value]) for target, value in _assignments(statement)]
        holders = {
            _dotted(target)
            for target, values in (*given, *_additions(statement))
            if any(_holds(part, names) for it in values for part in (it, *_joined(it)))
        }
        # An assignment in a deeper block may not run.
        if statement.col_offset <= origin.col_offset:
            names -= {_dotted(target) for target, _ in given}
        names |= holders - {""}


def _holds(node: ast.AST, names: set[str]) -> bool:
    """Whether a value is one of these variables, an item of one, or a container built from one."""
    match node:
        case ast.Name() | ast.Attribute():
            return _dotted(node) in names
        case ast.Subscript(inner):
            return _holds(inner, names)
        case ast.Call(function):
            name = _last_name(function)
            keeps = name[:1].isupper() or bool(_ITERATES.match(name))
            return keeps and any(_holds(argument, names) for argument in _arguments(node))
        case ast.Compare() | ast.JoinedStr():
            return False
    return any(_holds(child, names) for child in ast.iter_child_nodes(node))


def _may_belong(
    container: ast.expr, scope: _Scope, owner: str | None, bases: dict[str, set[str]]
) -> bool:
    if owner == "":
        return True
    if isinstance(container, ast.Attribute):
        holder = scope.class_name() if _is_self(container.value) else _last_name(container.value)
        if holder not in bases:
            return True
        return owner in _ancestry(holder, bases) or holder in _ancestry(owner, bases)
    name = _last_name(container)
    home = scope.home_of(name)
    # A parameter, or `name = x.name`, may be an alias for any owner's container.
    is_alias = any(
        isinstance(value, ast.arg) or (isinstance(value, ast.Attribute) and value.attr == name)
        for _, value in home.bindings.get(name, ())
    )
    return is_alias or (home.name if home.parent else None) == owner


def _ancestry(name: str | None, bases: dict[str, set[str]]) -> list[str | None]:
    found = [name]
    for each in found:
        found.extend(bases.get(each or "", set()).difference(found))
    return found


def _calls(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in _header(statement) if isinstance(node, ast.Call)]


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else _dotted(node)


def _dotted(node: ast.expr) -> str:
    """The text of a dotted name such as `a.b.c`, or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _is_self(node: ast.expr) -> bool:
    return _dotted(node) in ("self", "cls")


def _is_none(value: _Value) -> bool:
    return isinstance(value, ast.Constant) and value.value is None
