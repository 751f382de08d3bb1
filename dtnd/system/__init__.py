"""Operating system calls and process-wide facilities that several packages use."""
