"""Traverses everything that an object's behavior can depend on, and reduces it to a comparable key.

That is its attributes and items, its class's attributes, and its functions' closures, defaults and globals.
"""

import array as stdlib_array
import collections
import contextlib
import dis
import enum
import functools
import marshal
import sys
import sysconfig
import types
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

STDLIB_MODULES = sys.stdlib_module_names - {"__main__"}
FRAMEWORKS = STDLIB_MODULES | {"jax", "jaxlib", "numpy", "flax", "ml_dtypes", "popjax", "popjax_envs"}
"""Packages whose classes and globals are treated as constants."""
OPAQUE_PACKAGES = FRAMEWORKS - {"flax", "popjax", "popjax_envs", "types", "argparse", "collections"}
"""Packages whose instances, such as loggers, locks and devices, are compared by identity."""
SITE_PACKAGES = sysconfig.get_path("purelib")
SCALAR_TYPES = bool, int, float, complex, str, bytes, type(None), np.generic
METHOD_TYPES = types.FunctionType, type(jax.jit(abs)), property, staticmethod, classmethod
CODE_TYPES = type, *METHOD_TYPES
MAX_HASHED_ARRAY_SIZE = 2**14
"""A larger JAX array is compared by identity, which is safe because it is immutable."""
MAX_COPIED_ARRAY_BYTES = 2**26
"""A copy shares a larger NumPy array, such as a data set that many environments refer to."""


class ObjectGraph:
    """The objects that are reachable from `root`.

    The traversal is breadth first, so a chain of objects can be longer than the recursion limit.

    Attributes:
        key: Equal for two graphs with equal data and the same code. Valid while the graph is referenced.
        instances: The instances that a copy of `root` replaces, by id.
        opaque_objects: The objects that a copy shares with `root`. They include each instance that code
            refers to, such as a global constant, as that code may compare it by identity.
        has_user_code: Whether a function is defined outside the frameworks and the installed packages.
        variables: The user's class attributes and globals, by owner (a class or a module's name) and name.
    """

    def __init__(self, root: Any, hash_all_arrays: bool = False) -> None:
        self.instances: dict[int, Any] = {}
        self.opaque_objects: list[Any] = []
        self.has_user_code = False
        self.variables: dict[tuple[type | str, str], Any] = {}
        self._hash_all_arrays = hash_all_arrays
        self._data: list[Hashable] = []
        self._structure: list[Hashable] = []
        self._visited: dict[int, tuple[int, Any]] = {}
        self._data_queue: collections.deque[Any] = collections.deque()
        self._code_queue: collections.deque[Any] = collections.deque()
        self._is_in_code = False
        self._visit(root)
        self._root_ids = set(self._visited)
        while queue := self._data_queue or self._code_queue:
            self._is_in_code |= queue is self._code_queue
            self._visit_contents(queue.popleft())
        self.key = tuple(self._structure), tuple(self._data)

    @property
    def data_checksum(self) -> int:
        """The CRC-32 of the scalars and arrays alone, which is the same in every process."""
        return zlib.crc32(repr(self._data).encode())

    def _visit(self, value: Any) -> None:
        cls = type(value)
        self._structure.append(id(cls))
        if isinstance(value, SCALAR_TYPES):
            self._data.append(value if cls in (str, bytes) else repr(value))  # NaN does not equal itself.
        elif isinstance(value, tuple | frozenset) and cls.__module__ == "builtins":
            self._visit_items(value)
        elif id(value) in self._visited:
            self._structure.append(self._visited[id(value)][0])
            if self._is_in_code and id(value) in self.instances and id(value) not in self._root_ids:
                self.opaque_objects.append(self.instances.pop(id(value)))
        else:
            self._visited[id(value)] = len(self._visited), value
            self._structure.append(-1)
            (self._code_queue if isinstance(value, CODE_TYPES) else self._data_queue).append(value)

    def _visit_items(self, values: Iterable[Any]) -> None:
        values = list(values)
        if {bool, int, float, str}.issuperset(map(type, values)):
            self._data += [marshal.dumps(values, 2)] if values else []  # much faster for a long list
            self._structure.append(len(values))
        else:
            for value in values:
                self._visit(value)
        self._structure.append(None)

    def _visit_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._structure.append(tuple(attributes))
        self._visit_items(attributes.values())

    def _visit_opaque(self, value: Any) -> None:
        self.opaque_objects.append(value)
        self._structure.append(id(value))

    def _visit_contents(self, value: Any) -> None:
        if isinstance(value, np.ndarray | jax.Array):
            self._visit_array(value)
        elif isinstance(value, bytearray | stdlib_array.array):
            self._visit(bytes(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._visit_items((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self._visit_items((value.func, value.args, value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            self.opaque_objects.append(value)
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, dict | types.MappingProxyType | list | tuple | set | collections.deque):
            self._visit_container(value)
        elif isinstance(value, jax.tree_util.PyTreeDef | np.dtype | range):
            self.opaque_objects.append(value)
            self._structure.append(value)
        elif isinstance(value, enum.Enum | types.ModuleType) or get_package(type(value)) in OPAQUE_PACKAGES:
            self._visit_opaque(value)
            if callable(value):  # such as the result of `jax.jit` or `jax.custom_vjp`
                self._visit(getattr(value, "__wrapped__", None))
        elif hasattr(type(value), "__array__") and get_package(type(value)) not in FRAMEWORKS:
            self._visit_opaque(value)  # such as a DataFrame, whose values are not among its attributes
            with contextlib.suppress(TypeError, RuntimeError):
                self._visit_array(np.asarray(value))
        else:
            self._visit_instance(value)

    def _visit_container(self, container: Any) -> None:
        if isinstance(container, Mapping):
            self._visit_items(container.keys())
            self._visit_items(container.values())
        else:
            self._visit_items(sorted(container, key=repr) if isinstance(container, set) else container)
        is_subclass = get_package(type(container)) not in FRAMEWORKS
        is_named_tuple = hasattr(type(container), "_fields")
        if isinstance(container, types.MappingProxyType) or (is_subclass and not is_named_tuple):
            self._visit_opaque(container)  # `copy.deepcopy` fails on many of these
        if is_subclass:
            self._visit_items((type(container), get_attributes(container)))

    def _visit_instance(self, instance: Any) -> None:
        cls, attributes = type(instance), get_attributes(instance)
        if "flax.linen" in sys.modules and isinstance(instance, sys.modules["flax.linen"].Module):
            attributes.pop("_id", None)  # a serial number, which differs between equal modules
        self._visit(cls)
        self._visit_attributes(attributes)
        if not _is_copyable(cls):
            self._visit_opaque(instance)
        elif not self._is_in_code:
            self.instances[id(instance)] = instance

    def _visit_array(self, array: Any) -> None:
        if isinstance(array, jax.Array):
            is_large = array.size > MAX_HASHED_ARRAY_SIZE and not self._hash_all_arrays
            self.opaque_objects.append(array)
            if is_large or isinstance(array, jax.core.Tracer) or array.is_deleted():
                self._structure.append(id(array))
                return
            if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                with jax.ensure_compile_time_eval():
                    array = jax.random.key_data(array)
        elif array.nbytes > MAX_COPIED_ARRAY_BYTES:
            self.opaque_objects.append(array)
        if array.dtype.hasobject:
            self._visit_items((array.shape, array.tolist()))
        else:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self._data.append((array.shape, array.dtype.str, zlib.crc32(content)))  # type: ignore[arg-type]

    def _visit_class(self, cls: type) -> None:
        """A library's methods are compared by identity alone, which is much faster."""
        self._visit_opaque(cls)
        if get_package(cls) in FRAMEWORKS or issubclass(cls, enum.Enum):
            return
        attributes = {name: value for name, value in vars(cls).items() if _is_tracked_attribute(name, value)}
        if _is_library(getattr(sys.modules.get(cls.__module__), "__dict__", {})):
            method_names = [name for name, value in attributes.items() if type(value) in METHOD_TYPES]
            methods = list(map(attributes.pop, method_names))
            self.opaque_objects += methods
            self._structure.append(tuple(map(id, methods)))
        else:
            self.variables |= {(cls, name): value for name, value in attributes.items()}
        self._visit_attributes(attributes)
        self._visit_items(cls.__bases__)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._visit_opaque(function)
        self.has_user_code |= not _is_library(function.__globals__)
        self._visit_opaque(code := function.__code__)
        self._visit_items(filter(None, (function.__defaults__, function.__kwdefaults__)))
        values = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        self._visit_items(values)
        global_names, all_names = _get_referenced_names(code)
        values += self._visit_globals(function.__globals__, global_names)
        for module in values:
            if isinstance(module, types.ModuleType):
                self._visit_globals(vars(module), all_names)

    def _visit_globals(self, namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        if _is_library(namespace):
            return []
        values = {name: namespace[name] for name in names if name in namespace}
        self.variables |= {(str(namespace.get("__name__")), name): value for name, value in values.items()}
        self._visit_attributes(values)
        return list(values.values())


def get_attributes(instance: Any) -> dict[str, Any]:
    """Returns the instance's `__dict__` entries and slots, without calling its own pickling methods."""
    try:
        state: Any = object.__getstate__(instance)
    except TypeError:  # an extension type
        state = getattr(instance, "__dict__", None)
    dictionary, slots = state if isinstance(state, tuple) else (state, None)
    return {**(dictionary or {}), **(slots or {})}


def allocate_instance(cls: type) -> Any:
    """Returns an instance without attributes. Raises TypeError if `cls` has native state."""
    base_class: Any = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
    return base_class.__new__(cls)


def _is_copyable(cls: type) -> bool:
    """Whether the attributes are an instance's whole state, and a copy would run no second destructor."""
    with contextlib.suppress(TypeError):
        return not hasattr(cls, "__del__") and allocate_instance(cls) is not None
    return False


def _is_tracked_attribute(name: str, value: Any) -> bool:
    return not name.startswith("__") or isinstance(value, types.FunctionType)


def get_package(value: Any) -> str:
    """Returns the top-level package that defines `value`. Some extension types have no `__module__`."""
    return str(getattr(value, "__module__", "builtins")).partition(".")[0]


def _is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals belong to a framework or an installed package."""
    name = str(namespace.get("__name__")).partition(".")[0]
    return name in FRAMEWORKS or str(namespace.get("__file__")).startswith(SITE_PACKAGES)


@functools.lru_cache(maxsize=4096)
def _get_referenced_names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the globals that `code` and its nested functions load, and all the names that they use."""
    global_names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    all_names = list(code.co_names)
    nested_code = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    for nested_global_names, nested_names in map(_get_referenced_names, nested_code):
        global_names += nested_global_names
        all_names += nested_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))
