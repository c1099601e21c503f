"""The request bodies, as pydantic models. They parse each request and make the OpenAPI document."""
