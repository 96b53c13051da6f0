"""Generated CPU scenarios: one suite to report on, and one to develop on."""
