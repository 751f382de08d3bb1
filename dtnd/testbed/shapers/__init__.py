"""Shapers apply the link model to real packets, with netem, a TUN device or a loopback relay."""
