"""The monitoring endpoints: /health, /metrics and /stats."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from overspill.server.generation_service import GenerationService
from overspill.server.json_response import make_json_response

HEALTH_PATH = "/health"


def build_monitoring_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter()
    engine = service.engine

    @router.get(HEALTH_PATH)
    async def get_health() -> Response:
        """Return 200, or 503 if the engine has failed. This endpoint needs no API key, so it omits the cause."""
        if engine.failure:
            return make_json_response({"status": "failed"}, status_code=503)
        return make_json_response({"status": "ok"})

    @router.get("/metrics")
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(service.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/stats")
    async def get_stats() -> Response:
        """Return the engine's statistics, and the cache tier and use count of each expert."""
        details = {"model": service.model_name, "failure": engine.failure, "layers": engine.expert_layers()}
        return make_json_response(engine.stats() | details)

    return router
