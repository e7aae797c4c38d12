"""`instep report`: one page about runs, from their folders alone."""
