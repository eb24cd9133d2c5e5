"""ASGI middleware, one check per module. `overspill.server.app` lists them in the order in which they run."""
