"""Reading what a user's function or factory asks for."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from headrace._checks import check_callable
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._message import Message
from headrace._values import members_of

Parameter = inspect.Parameter
Scope = Literal["call", "router"]

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# Their markers stand for a value, as `Depends` does, and only their own frameworks fill them.
_OTHER_FRAMEWORKS = ("fastapi.", "fast_depends.", "taskiq_dependencies.")


@dataclass(frozen=True, slots=True)
class Dependency:
    """What `Depends` was given."""

    factory: Callable[..., Any]
    scope: Scope


Needs = dict[str, Dependency | None]
"""What to pass by keyword. None stands for the message."""


def Depends(factory: Callable[..., Any], *, scope: Scope = "call") -> Any:  # noqa: N802
    """Fills a parameter with what `factory` gives. Put it in `Annotated`, or as the default.

    Args:
        factory: A function or a generator, plain or async. It may ask for the `Message`, and for
            other dependencies. A generator sees the call's exception, and cannot swallow it.
        scope: "call" makes one for each call, and ends it when the function returns. "router"
            makes one, which lives as long as the router.
    """
    check_callable("a dependency's factory", factory)
    if not isinstance(factory, Hashable):
        raise ArgumentTypeError("a dependency's factory must be hashable: pass its __call__ method")
    if scope not in ("call", "router"):
        raise ArgumentError(f"scope must be 'call' or 'router', not {scope!r}")
    return Dependency(factory, scope)


class Signature:
    """A callable's parameters, whose annotations are resolved only when they are asked for.

    Attributes:
        target: The function that runs when it is called.
        inner: The same, without its decorators.
        parameters: Those of `inner`, or None for a built-in that has none to read.
    """

    def __init__(self, func: Callable[..., Any]) -> None:
        self._func = func
        self._bound: set[str] = set()
        while isinstance(func, partial):
            self._bound.update(func.keywords)
            func = func.func
        if isinstance(origin := get_origin(func), type):  # `Repository[int]` hides its signature.
            given: Any = self._func
            is_bound = isinstance(given, partial)
            self._func = partial(origin, *given.args, **given.keywords) if is_bound else origin
            func = origin
        self._class = func if isinstance(func, type) else None
        is_plain = inspect.isroutine(func) or inspect.iscoroutinefunction(func)
        runs = "__init__" if isinstance(func, type) else "__call__"
        self.target: Any = func if is_plain else getattr(func, runs)
        self.inner: Any = inspect.unwrap(self.target)
        self.name: str = getattr(self.target, "__qualname__", repr(self.target))
        self.parameters: list[Parameter] | None = None
        self._outer: inspect.Signature | None = None  # a decorator's own
        try:
            self.parameters = list(inspect.signature(self._func).parameters.values())
            if self.inner is not self.target and not hasattr(func, "__signature__"):
                self._outer = inspect.signature(self._func, follow_wrapped=False)
        except ValueError:
            return
        if self.parameters and self._outer is not None:
            # A decorator may supply the first arguments, and name the one that it is to be given.
            names, given = [each.name for each in self.parameters], [*self._outer.parameters, ""][0]
            self.parameters = self.parameters[names.index(given) if given in names else 0 :]

    def annotation(self, parameter: Parameter) -> Any:
        """The parameter's annotation, or `Parameter.empty`."""
        try:
            return self._resolve(parameter.annotation)
        except Exception as error:
            if parameter.annotation == "Message":
                return Message
            is_needed = "Depends(" in str(parameter.annotation) or self._must_fill(parameter)
            if not is_needed:
                return parameter.empty
            raise ArgumentTypeError(
                f"the annotation of {parameter.name!r} in {self.name} cannot be resolved "
                f"({error}): define or import that type at the top of its module"
            ) from None

    def returns(self) -> Any:
        """The return annotation, or `Any` if there is none that can be resolved."""
        try:
            annotation = inspect.signature(self._func).return_annotation
            return Any if annotation is inspect.Signature.empty else self._resolve(annotation)
        except Exception:
            return Any

    def accepts(self, *args: object, **kwargs: object) -> bool:
        """Whether its decorator, if it has one, would take these arguments."""
        try:
            return self._outer is None or self._outer.bind_partial(*args, **kwargs) is not None
        except TypeError:
            return False

    def needs(self, parameters: Iterable[Parameter], advice: str = "") -> Needs:
        """What these parameters ask for. One that nothing fills is an error."""
        needs: Needs = {}
        for parameter in parameters:
            if parameter.kind in VARIADIC and not self.dependency_of(parameter):
                continue
            annotation, name = self.annotation(parameter), parameter.name
            by_keyword = parameter.kind in _BY_KEYWORD and self.accepts(**{name: 0})
            if (dependency := self.dependency_of(parameter)) and by_keyword:
                needs[name] = dependency
            elif annotation is Message and parameter.default is parameter.empty and by_keyword:
                needs[name] = None
            elif dependency or (self._must_fill(parameter) and not self._may_supply(name)):
                raise ArgumentTypeError(
                    f"{self.name} has a parameter {name!r} that the router cannot fill: give it "
                    f"headrace's Depends or a default, or bind it with functools.partial{advice}"
                )
        return needs

    def _must_fill(self, parameter: Parameter) -> bool:
        is_first = self.parameters is not None and parameter is self.parameters[0]
        return parameter.default is parameter.empty and (
            is_first or self._outer is None or (parameter.name in self._outer.parameters)
        )

    def _may_supply(self, name: str) -> bool:
        return self._outer is not None and name not in self._outer.parameters

    def dependency_of(self, parameter: Parameter) -> Dependency | None:
        """What the parameter's `Depends` was given, if it has one."""
        annotation, where = self.annotation(parameter), f"{parameter.name!r} in {self.name}"
        marks = [parameter.default, *_marks_of(annotation)]
        if dependency := next((mark for mark in marks if isinstance(mark, Dependency)), None):
            return dependency
        is_supplied = parameter.name in self._bound or self._may_supply(parameter.name)
        for mark in () if is_supplied else marks:
            # A marker such as `Body`, on the payload's parameter, only describes it.
            is_for_a_value = parameter.default is not parameter.empty or hasattr(mark, "dependency")
            if is_for_a_value and type(mark).__module__.startswith(_OTHER_FRAMEWORKS):
                raise ArgumentTypeError(
                    f"{where} has {type(mark).__module__.partition('.')[0]}'s "
                    f"{type(mark).__name__}, which fills nothing here: use headrace.Depends"
                )
        if any(mark is Depends for mark in marks) or _has_dependency_inside(annotation):
            raise ArgumentTypeError(
                f"{where} has a Depends that cannot fill it: write Annotated[T, Depends(factory)] "
                "around its whole type"
            )
        return None

    def _resolve(self, annotation: object) -> Any:
        # One at a time: the function's other annotations may exist only for type checkers.
        holder = SimpleNamespace(__annotations__={"it": annotation})
        namespace = getattr(self.inner, "__globals__", {})
        if self._class is not None:  # Its `__init__` may have been generated.
            namespace = vars(sys.modules.get(self._class.__module__, sys)) | namespace
        return get_type_hints(holder, namespace, include_extras=True)["it"]


def _marks_of(annotation: Any) -> Iterator[object]:
    """What `Annotated` says of the type, or of a member of its union. The outermost is first."""
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    if get_origin(annotation) is Annotated:
        inner, *marks = get_args(annotation)
        yield from (*reversed(marks), *_marks_of(inner))
    elif len(members := members_of(annotation)) > 1:
        for member in members:
            yield from _marks_of(member)


def _has_dependency_inside(annotation: Any, *around: Any) -> bool:
    if any(annotation is outer for outer in around):  # A `type` statement may refer to itself.
        return False
    return isinstance(annotation, Dependency) or any(
        _has_dependency_inside(part, annotation, *around)
        for part in get_args(getattr(annotation, "__value__", annotation))
    )
