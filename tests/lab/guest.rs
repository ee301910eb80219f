//! rankwire as a guest in a process: its descriptors, its memory, its stderr and its forks.
