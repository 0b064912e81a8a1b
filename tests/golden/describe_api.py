"""Describes `provision.api` as JSON. It runs as a script under the release's Python, and in the tests."""

import inspect
import json
import sys
import typing

import msgspec

from provision import api


def describe_api():
    return {name: describe_object(getattr(api, name)) for name in api.__all__}


def describe_object(value):
    if inspect.isfunction(value):
        namespace = {name: getattr(api, name) for name in api.__all__}
        annotation = inspect.signature(value).return_annotation
        result_type = eval(annotation, value.__globals__, namespace) if isinstance(annotation, str) else annotation
        return {"parameters": describe_parameters(value), "fields": describe_fields(result_type)}
    if inspect.isclass(value):
        bases = [name for name in api.__all__ if getattr(api, name) in value.__mro__[1:]]
        description = {"bases": dict.fromkeys(bases, True), "fields": describe_fields(value)}
        return description | ({"exit_status": value.exit_status} if issubclass(value, Exception) else {})
    return {}


def describe_parameters(function):
    parameters = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        description = parameters[parameter.name] = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            description["position"] = index
        if parameter.default is not parameter.empty:
            description["default"] = "callable" if callable(parameter.default) else repr(parameter.default)
    return parameters


def describe_fields(annotation):
    """Return the nested attribute names of the structs in `annotation`. Class names are not part of the API."""
    if inspect.isclass(annotation) and issubclass(annotation, msgspec.Struct):
        return {field.name: describe_fields(field.type) for field in msgspec.structs.fields(annotation)}
    return {name: fields for item in typing.get_args(annotation) for name, fields in describe_fields(item).items()}


if __name__ == "__main__":
    json.dump(describe_api(), sys.stdout)
