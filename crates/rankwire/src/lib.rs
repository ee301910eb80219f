//! Finds the ranks of a job, swaps their connection details, and names the cause when it cannot.
