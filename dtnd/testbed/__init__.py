"""Link shapers, and the backends and deployments that run real daemons on shaped links."""
