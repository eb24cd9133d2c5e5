"""Disaggregated prefill on Ray: prefill workers stream the KV of long prompts to decode workers.

In the server's process, `WorkerSupervisor` starts and restarts the `Worker` actors, and `ClusterClient` routes requests
to them.

Ray must not be imported before `ray_init.init_ray` has run. That also applies to the modules that import it:
`cluster_client`, `kv_receiver`, `placement`, `supervisor` and `worker`.
"""
