"""The OpenAPI document, with the bodies that routes read for themselves."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from secateur.spec.service import DatasetUpload, JobRequest, ModelUpload, Named, Problem
from secateur_app import downloads, examples, problems

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (ModelUpload, DatasetUpload, JobRequest, Named, Problem)
_EXAMPLES: dict[type[BaseModel], dict[str, Any]] = {
    ModelUpload: examples.MODELS,
    DatasetUpload: examples.DATASETS,
    JobRequest: examples.JOBS,
    Named: {"name": {"value": {"name": "week 12"}}},
}
_BINARY = {"type": "string", "format": "binary"}
_FILE = {"content": {downloads.MEDIA_TYPE: {"schema": _BINARY}}}

PATH_ID = {
    "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
}
DOWNLOAD: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: _FILE, 206: _FILE, 304: {}},
}
EVENT_STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"text/event-stream": {}}}},
}


def _schema(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": _schema(model), "examples": _EXAMPLES[model]}}
    return {"requestBody": {"required": True, "content": content}}


def upload_body(options: type[BaseModel]) -> dict[str, Any]:
    form = {
        "schema": {"type": "object", "properties": {"file": _BINARY, "options": _schema(options)}},
        "encoding": {"options": {"contentType": "application/json"}},
    }
    body = json_body(options)["requestBody"]
    return {"requestBody": {**body, "content": {"multipart/form-data": form, **body["content"]}}}


def _problem_examples() -> dict[str, Any]:
    listed = {}
    for code, (status, detail) in examples.PROBLEMS.items():
        body = Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)
        listed[code] = {"summary": f"{status} {code}", "value": body.model_dump()}
    return listed


def document(app: FastAPI) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    _, bodies = models_json_schema([(m, "validation") for m in _BODIES], ref_template=_REFERENCE)
    schemas = spec["components"]["schemas"]
    schemas.update(bodies["$defs"])
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    content = {"schema": _schema(Problem), "examples": _problem_examples()}
    spec["components"]["responses"] = {
        "Problem": {"description": "A problem", "content": {problems.MEDIA_TYPE: content}}
    }
    # Put in here, since FastAPI drops every null that it is given.
    submit = spec["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    submit["examples"] = examples.JOBS
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"$ref": "#/components/responses/Problem"}
            if path.startswith("/v1/"):
                operation["security"] = [{"key": []}, {}]
    return spec
