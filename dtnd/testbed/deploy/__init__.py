"""Generates Docker Compose and Ansible deployments of a scenario, and collects their results."""
