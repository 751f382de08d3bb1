"""Protocol state machines and the model of a shaped link, without I/O. Time arrives as a parameter."""
