"""Memory budgets: the planners divide them into a `MemoryPlan`, and the `MemoryController` enforces that plan."""
