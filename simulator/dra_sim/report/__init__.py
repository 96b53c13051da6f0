"""`dra report`: one HTML page from history or a simulation."""
