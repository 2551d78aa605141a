"""Read options from YAML in RL Zoo's format. Nothing in a preset is evaluated."""

import ast
import re
from pathlib import Path
from typing import Any

import yaml

from safepg_gym import checks

Options = dict[str, Any]

BUDGETS = ("n_timesteps", "n_episodes")
_NESTED = ("policy_kwargs", "meta_optimizer_kwargs", "env_kwargs")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return node


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


# PyYAML follows YAML 1.1, to which 010 is eight, and 1e-2 and -.5 are text.
_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9]*)?)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)


def entries(path: Path) -> dict[str, Any]:
    """Everything in a preset file, by env id."""
    content = _parse(path.read_bytes(), str(path))
    if not isinstance(content, dict) or not content:
        raise ValueError(
            f"{path} holds no preset. Write an env id and a colon, with its options indented below."
        )
    return content


def read(path: Path, env_id: str) -> Options:
    """The file's options for this env, or else its ``default`` entry."""
    content, bare_id = entries(path), env_id.rpartition(":")[2]
    name = next((each for each in (env_id, bare_id, "default") if each in content), None)
    if name is None:
        raise ValueError(
            f"{path} has no entry for {bare_id}, only for {', '.join(map(str, content))}. "
            "Add one, or one named default."
        )
    for key, value in content.items():
        if not isinstance(value, dict) and (value is not None or key == name):
            raise ValueError(f"{path}: {key!r} has no options below it. Indent each option under its env id.")
    return _unpacked(content[name])


def from_assignment(text: str) -> Options:
    """``a.b=1`` as ``{"a": {"b": 1}}``."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set needs KEY=VALUE, got {text!r}. For example: --set env_kwargs.horizon=30.")
    outer, dot, inner = key.strip().partition(".")
    parsed = _parse(value, f"--set {key}")
    return _unpacked({outer: {inner: parsed} if dot else parsed})


def merged(*layers: Options) -> Options:
    """Later layers override earlier ones: dicts of keywords key by key, and a budget as a whole."""
    result: Options = {}
    for layer in layers:
        if any(key in layer for key in BUDGETS):
            result = {key: value for key, value in result.items() if key not in BUDGETS}
        result |= layer | {key: result[key] | layer[key] for key in _NESTED if key in layer and key in result}
    return result


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None
        cause = ", ".join(filter(None, (error.context, error.problem)))
        # Such a space cannot be seen, and the parser trips on it only a line later.
        is_pasted = "\N{NO-BREAK SPACE}" in (mark.buffer or "")
        remedy = "Replace the no-break spaces with plain ones" if is_pasted else "Correct the YAML there"
        raise ValueError(f"{source}, line {mark.line + 1}: {cause}. {remedy}.") from error
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{source} is not plain text ({error.reason}). Save it as UTF-8.") from error


def _unpacked(options: Options) -> Options:
    """The Zoo writes dicts of keywords as Python, ``"dict(std=0.5)"``; make them dicts."""
    nested = {key: options[key] for key in _NESTED if key in options}
    for key, value in nested.items():
        if isinstance(value, str):
            try:
                nested[key] = _literal(ast.parse(value.strip(), mode="eval").body)
            except (SyntaxError, ValueError, TypeError) as error:
                raise ValueError(
                    f"{key} may hold only plain values, got {value!r}. Write it like dict(std=0.5)."
                ) from error
    return options | {key: checks.mapping(key, value) for key, value in nested.items()}


def _literal(node: ast.expr) -> Any:
    """Python's literals, ``dict(key=...)``, and a name such as ``nn.ReLU``, which stays text."""
    match node:
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            if len({each.arg for each in keywords}) < len(keywords):
                raise ValueError("a keyword is given twice")
            return {each.arg: _literal(each.value) for each in keywords}
        case ast.Dict(keys, values):
            return {
                ast.literal_eval(key or ""): _literal(value) for key, value in zip(keys, values, strict=True)
            }
        case ast.Attribute(ast.Name("nn") | ast.Attribute(_, "nn"), name):
            return f"nn.{name}"
    return ast.literal_eval(node)
